"""What a large job costs in sockets and in requests to the store, and a job without Gloo.

Small jobs stand in: every rank passes for a host of its own, and every group for a large one.
"""

import collections
import os
import signal
import socket
import warnings
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

from shardwise import ShardwiseError, checked, init_device_mesh
from shardwise.base.memory import HOST
from shardwise.comm.collectives.group import group_of
from shardwise.comm.collectives.transport.gloo import GlooTransport
from shardwise.comm.job import environment, gloo_setup, peers, world
from tests import simulator
from tests.comm.collectives.test_transports import check_collectives
from tests.ranks import on_new_ranks


def as_a_host_of_a_large_job():
    gloo_setup.MOST_FULLY_CONNECTED = 1
    peers._host = lambda: os.environ["RANK"]
    del os.environ["SHARDWISE_PIDS"]
    return int(os.environ["RANK"])


def connections():
    return sum(each.status == psutil.CONN_ESTABLISHED for each in psutil.Process().net_connections("tcp"))


def test_control_messages_take_two_sockets_for_each_power_of_two():
    def main():
        rank = as_a_host_of_a_large_job()
        group = init_device_mesh("cpu", (11,)).everyone
        at_start = connections()
        for lengths in ([1] * 11, [300 * other for other in range(11)], [0] * 10 + [10**5]):
            expected = [bytes([other]) * length for other, length in enumerate(lengths)]
            assert group.exchange(expected[rank]) == expected
        with checked():
            assert group.all_reduce(torch.tensor(rank)) == 55
        held = connections()
        group.exchange(b"")  # or a quicker rank would connect to one that still counts
        total = torch.tensor(rank)
        dist.all_reduce(total)  # the default group connects now
        group.barrier()
        return at_start, held, total.item()

    assert on_new_ranks(main, 11) == [(0, 8, 55)] * 11  # 1, 2, 4 and 8 places on and back, in place of 2 * 10


def test_on_1024_ranks_that_is_19_sockets():
    transport = object.__new__(GlooTransport)
    transport.index, transport.size, transport.group = 700, 1024, mock.Mock()
    transport._gather_by_doubling(torch.zeros(1024, 1))
    calls = transport.group.send.call_args_list + transport.group.recv.call_args_list
    assert len(calls) == 20 and len({call.args[1] for call in calls}) == 19


class OthersAreThere(dist.Store):
    """The store of a job whose other ranks have all come. It counts the keys that this rank touches."""

    def __init__(self, size):
        super().__init__()
        self.size, self.inner, self.keys = size, dist.HashStore(), collections.Counter()

    def add(self, key, amount):
        self.keys["add"] += 1
        return self.inner.add(key, amount) + (self.size - 1) * ("came/" in key)

    def set(self, key, value):
        self.keys["set"] += 1
        self.inner.set(key, value)

    append = set

    def get(self, key):
        self.keys["get"] += 1
        return self.inner.get(key)

    def check(self, keys):
        self.keys["check"] += len(keys)
        return self.inner.check(keys)


def test_a_ranks_start_asks_as_much_of_the_store_on_1024_ranks_as_on_32():
    def main():
        counts = []
        for size in (32, 1024):
            os.environ.update(RANK="5", WORLD_SIZE=str(size), LOCAL_WORLD_SIZE="8")
            store = OthersAreThere(size)
            with (
                mock.patch.object(environment, "open_store", return_value=store),
                mock.patch.object(GlooTransport, "_gather_by_doubling"),  # Gloo looks up one address for each socket
            ):
                assert init_device_mesh("cpu", (size,)).everyone.transport == "gloo"
            counts.append(store.keys.total())
            dist.destroy_process_group()
        return counts

    ((small, large),) = on_new_ranks(main, 1)
    assert small == large <= 12


@pytest.mark.parametrize("connected", [False, True])
def test_a_death_reaches_ranks_that_have_no_socket_to_the_dead_one(connected):
    def main():
        rank = as_a_host_of_a_large_job()
        group = init_device_mesh("cpu", (6,)).everyone
        if connected:
            group.barrier()
        else:  # then nothing ties it to another host, as for a small group
            os.environ["SHARDWISE_TIMEOUT"] = "1"
        if rank == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(ShardwiseError) as caught:
            group.barrier(), group.barrier()
        return str(caught.value)

    for message in on_new_ranks(main, 6, heard=[0, 1, 2, 4, 5]):
        assert ("A connection broke" if connected else "Not arrived: rank 3.") in message


@pytest.mark.parametrize("users_group", [False, True])
def test_a_job_runs_without_a_gloo_interface(users_group):
    def main():
        rank = as_a_host_of_a_large_job()
        simulator.install()
        if users_group:
            dist.init_process_group(f"{simulator.NAME}:{simulator.BACKEND}")
        working = os.environ["GLOO_SOCKET_IFNAME"]
        if rank or not users_group:  # one rank is enough
            os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
        group = init_device_mesh(simulator.NAME, (3,)).everyone
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            assert group.exchange(b"\0\xff" * rank) == [b"", b"\0\xff", b"\0\xff" * 2]
        assert len(said) == bool(rank or not users_group) and "cpu:" not in dist.get_backend_config()
        os.environ["GLOO_SOCKET_IFNAME"] = working  # for the simulator's own wire
        host = group_of(group.ranks, HOST)
        check_collectives(host)
        with checked():
            assert group.all_reduce(torch.ones(1, device=group.device)).item() == 3
            with pytest.raises(ShardwiseError, match="disagree"):
                host.all_reduce(torch.ones(1 + rank))
        return host.transport, world.failure() is not None

    assert on_new_ranks(main, 3) == [("store", True)] * 3


def test_gloo_takes_the_interface_of_nccl_and_knows_when_it_has_only_loopback(monkeypatch):
    for name in ("GLOO_SOCKET_IFNAME", "LOCAL_WORLD_SIZE", "MASTER_ADDR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(socket, "gethostname", lambda: "127.0.1.1")
    loopback = environment.LOOPBACK_INTERFACE
    for setting, expected in [("absent,l", loopback), (f"={loopback}", loopback), ("=l", None), ("^docker", None)]:
        monkeypatch.setenv("NCCL_SOCKET_IFNAME", setting)
        with gloo_setup.making_groups(2, lazy=False):
            assert os.environ.get("GLOO_SOCKET_IFNAME") == expected
        assert gloo_setup.can_cross_hosts(2) == (expected is not None)
