"""The choice of transport, and what is particular to each."""

import functools
import os
import warnings
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from shardwise import ShardwiseError, checked, init_device_mesh
from shardwise.base.memory import HOST
from shardwise.comm.collectives.group import Group
from shardwise.comm.collectives.transport.accelerator import AcceleratorTransport
from shardwise.comm.collectives.transport.choice import transport_for
from shardwise.comm.collectives.transport.spans import blocks
from shardwise.comm.collectives.transport.staged import StagedTransport
from shardwise.comm.job import world
from shardwise.comm.job.process_groups import process_group
from tests.ranks import on_new_ranks, on_ranks


def sum_of_ranks():
    mesh = init_device_mesh("cpu", (int(os.environ["WORLD_SIZE"]),))
    return mesh.group((0,)).all_reduce(torch.tensor(mesh.rank)).item(), mesh.group((0,)).transport


@on_ranks(2, transport=("shm", "gloo"))
def test_the_variable_chooses_the_transport(transport):
    assert sum_of_ranks() == (1, transport)


def test_one_rank_that_wants_gloo_is_enough():
    def main():
        os.environ["SHARDWISE_TRANSPORT"] = ["shm", "gloo"][int(os.environ["RANK"])]
        return sum_of_ranks()

    assert on_new_ranks(main, 2) == [(1, "gloo")] * 2


def test_without_shared_memory_gloo_is_used_and_that_is_said_once():
    def main():
        with mock.patch("os.memfd_create", side_effect=OSError("denied")), warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            result, pair = sum_of_ranks(), init_device_mesh("cpu", (2,))
            assert pair.coordinate is None or pair.group((0,)).transport == "gloo"
        return result, [str(warning.message) for warning in said]

    results, said = zip(*on_new_ranks(main, 3, SHARDWISE_TRANSPORT="shm"))
    assert set(results) == {(3, "gloo")} and list(map(len, said)) == [1, 0, 0] and "(denied)" in said[0][0]


@pytest.mark.parametrize(
    ("variables", "shown"),
    [
        ({"SHARDWISE_TRANSPORT": "mpi"}, "Got 'mpi'"),
        ({"SHARDWISE_TIMEOUT": "soon"}, "Got 'soon'"),
        ({"RANK": "3", "WORLD_SIZE": "2"}, "RANK='3'"),
        ({"WORLD_SIZE": "2", "MASTER_PORT": ""}, "needs MASTER_ADDR and MASTER_PORT"),
    ],
)
def test_wrong_variables_are_named(variables, shown):
    def main():
        del os.environ["SHARDWISE_RENDEZVOUS"]
        os.environ.update(variables)
        with pytest.raises(ShardwiseError, match=shown):
            init_device_mesh("cpu", (1,))

    on_new_ranks(main, 1)


def test_with_no_launcher_there_is_one_rank():
    def main():
        for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "SHARDWISE_RENDEZVOUS"):
            del os.environ[name]
        return init_device_mesh("cpu", (1,)).group((0,)).all_reduce(torch.ones(1)).item(), dist.get_world_size()

    assert on_new_ranks(main, 1) == [(1, 1)]


@pytest.mark.parametrize("by_hand", [False, True])
def test_the_process_group_can_be_destroyed_and_made_again(by_hand):
    def main():
        if by_hand:
            del os.environ["SHARDWISE_RENDEZVOUS"]
        first = sum_of_ranks()
        dist.destroy_process_group()
        return first, sum_of_ranks()

    assert on_new_ranks(main, 2, SHARDWISE_TRANSPORT="shm") == [((1, "shm"),) * 2] * 2


@pytest.mark.parametrize("transport", ["shm", "gloo"])
@pytest.mark.parametrize("by_hand", [False, True])
def test_a_job_on_one_host_listens_on_loopback_only(transport, by_hand):
    def main():
        if by_hand:
            del os.environ["SHARDWISE_RENDEZVOUS"], os.environ["GLOO_SOCKET_IFNAME"], os.environ["LOCAL_WORLD_SIZE"]
        sum_of_ranks()
        sockets = psutil.Process().net_connections("inet")
        return {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}

    assert on_new_ranks(main, 2, SHARDWISE_TRANSPORT=transport) == [{"127.0.0.1"}] * 2


@on_ranks(2, transport="shm")
def test_segments_have_no_name_and_are_private(mesh):
    mesh.group((0,)).barrier()
    links = [entry.path for entry in os.scandir("/proc/self/fd") if "memfd:shardwise" in os.readlink(entry.path)]
    assert links and all(os.stat(link).st_mode & 0o077 == 0 and os.stat(link).st_nlink == 0 for link in links)


@pytest.mark.slow
@pytest.mark.skipif(psutil.virtual_memory().available < 6 * 2**30, reason="needs 6 GiB of free memory")
@on_ranks(2, transport="shm")
def test_more_than_two_to_the_31_bytes(mesh):
    length = 2**28 + 1001
    tensor = torch.empty(length, dtype=torch.int64) if mesh.rank else torch.arange(length)
    mesh.group((0,)).broadcast(tensor, 0)
    assert torch.equal(tensor[::4099], torch.arange(0, length, 4099)) and tensor[-1] == length - 1


@on_ranks(2, transport="shm")
def test_cached_views_do_not_depend_on_the_callers_modes(mesh):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            runs[-1].append(func)
            return func(*args, **kwargs or {})

    group, x, runs = mesh.group((0,)), torch.ones(7, 11).T, []
    for _ in range(2):  # once for each side of the slots
        with torch.inference_mode():
            group.all_reduce(x[1:])
    assert group.all_reduce(x[1:]).sum() == 140
    for _ in range(3):
        runs.append([])
        with Recorder():
            group.all_reduce(x)
    assert runs[0] == runs[2] != []


def test_blocks_cover_any_range_of_a_strided_tensor():
    tensor = torch.arange(24).view(4, 3, 2).permute(2, 0, 1)
    for start in range(24):
        for stop in range(start + 1, 25):
            parts = [block.flatten() for block in blocks(tensor, 8 * start, 8 * (stop - start))]
            assert torch.equal(torch.cat(parts), tensor.flatten()[start:stop])


def check_collectives(group):
    me, values = group.index, torch.arange(6.0)
    assert torch.equal(group.all_reduce(values), 3 * values)
    assert torch.equal(group.all_reduce(values * me, "max"), 2 * values)
    for sizes in ([2, 2, 2], [3, 1, 2], [6, 0, 0]):
        gathered = torch.zeros(6)
        group.all_gather(values.split(sizes)[me], gathered.split(sizes))
        assert torch.equal(gathered, values)
        result = group.reduce_scatter(values.view(6, 1).split(sizes))
        assert torch.equal(result, 3 * values.view(6, 1).split(sizes)[me]) and result._base is None
        shards, both = [values.split(sizes), values.double().split(2)], [torch.zeros(6), torch.zeros(6).double()]
        group.all_gather_many([each[me] for each in shards], [both[0].split(sizes), both[1].split(2)])
        assert both[0].tolist() == both[1].tolist() == values.tolist()
        sums = group.reduce_scatter_many([values.split(sizes), values.split(2)])
        assert all(map(torch.equal, sums, [3 * values.split(sizes)[me], 3 * values.split(2)[me]]))
    received = torch.zeros(6)
    group.all_to_all((values + 10 * me).split(2), received.split(2))
    assert received.tolist() == [10 * source + 2 * me + offset for source in range(3) for offset in range(2)]
    group.broadcast(received, 1)
    assert received.tolist() == [2, 3, 12, 13, 22, 23]


@pytest.mark.parametrize("kind", ["accelerator", "staged"])
@on_ranks(3)
def test_the_transports_of_other_devices_with_cpu_tensors_standing_in(kind):
    here, ranks = world.join(HOST), (0, 1, 2)
    host, group = functools.partial(transport_for, here, ranks, HOST), Group(here, ranks, HOST)
    if kind == "staged":
        group._data = StagedTransport(host())
    else:
        group._data = AcceleratorTransport(here, "fake accelerator", ranks, process_group(ranks, HOST), HOST, host)
    check_collectives(group)
    with checked():
        check_collectives(group)
        with pytest.raises(ShardwiseError, match="disagree"):
            group.all_reduce(torch.ones(1 + here.rank))
