"""Dead, stuck and disagreeing ranks, on both transports. Each job is new, since a failure is for good."""

import datetime
import os
import re
import signal
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

from shardwise import ShardwiseError, checked, init_device_mesh
from shardwise.comm.collectives import background
from shardwise.comm.collectives.group import group_of
from tests.ranks import on_new_ranks

CPU = torch.device("cpu")
NOTICE_SECONDS = 5  # promised for a dead rank
on_both = pytest.mark.parametrize("transport", ["shm", "gloo"])


def everyone(connected=True):
    mesh = init_device_mesh("cpu", (int(os.environ["WORLD_SIZE"]),))
    if connected:
        mesh.group((0,)).barrier()
    return mesh.rank, mesh.group((0,))


def error_of(call, within=None):
    start = time.monotonic()
    with pytest.raises(ShardwiseError) as caught:
        call()
    assert within is None or time.monotonic() - start < within
    return str(caught.value)


def kill_self():
    os.kill(os.getpid(), signal.SIGKILL)


def raise_error():
    raise KeyError("boom")


def die_with_workers_alive():
    batches = iter(torch.utils.data.DataLoader(range(8), num_workers=1, multiprocessing_context="fork"))
    next(batches)
    if os.fork() == 0:  # a fork that outlives the rank for certain: the launcher would end it with the rank's group
        os.setsid()
        time.sleep(NOTICE_SECONDS + 1)
        os._exit(0)
    time.sleep(0.1)
    kill_self()


@on_both
@pytest.mark.parametrize("death", [kill_self, raise_error, sys.exit, lambda: None, die_with_workers_alive])
def test_a_dead_rank_is_named(transport, death):
    def main():
        rank, group = everyone()
        if rank == 1:
            return death()
        first = error_of(lambda: group.all_reduce(torch.ones(3)), NOTICE_SECONDS)
        return first, error_of(group_of((0, 2), CPU).barrier, NOTICE_SECONDS)

    cause = {raise_error: "KeyError('boom')", sys.exit: "SystemExit"}.get(death)
    for first, second in on_new_ranks(main, 3, heard=[0, 2], SHARDWISE_TRANSPORT=transport):
        assert ("Rank 1 failed" in first and cause in first) if cause else "Rank 1 ended" in first
        assert "all_reduce" in first and "test_faults.py:" in first
        assert "cannot communicate any more" in second and first in second


@on_both
@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_dies_before_its_first_collective_is_named(transport, victim):
    def main():
        del os.environ["SHARDWISE_RENDEZVOUS"], os.environ["SHARDWISE_PIDS"]  # as by hand: rank 0 hosts the store
        rank, group = everyone(connected=False)
        if rank == victim:
            time.sleep(0.3)
            kill_self()
        return error_of(group.barrier, NOTICE_SECONDS)

    (message,) = on_new_ranks(main, 2, heard=[1 - victim], SHARDWISE_TRANSPORT=transport)
    assert f"Rank {victim} ended" in message


def test_a_rank_that_never_joins_is_named():
    def main():
        return None if os.environ["RANK"] == "1" else error_of(everyone, NOTICE_SECONDS)

    assert "Rank 1 ended while rank 0 waited in the start of the job" in on_new_ranks(main, 2)[0]


@on_both
def test_a_failure_reaches_ranks_that_wait_for_a_waiting_rank(transport):
    def main():
        rank, _ = everyone()
        if rank == 2:
            kill_self()
        message = error_of(group_of((1, 2) if rank == 1 else (0, 1), CPU).barrier, NOTICE_SECONDS)
        time.sleep(60 * rank)  # rank 1 lives on
        return message

    (message,) = on_new_ranks(main, 3, heard=[0], SHARDWISE_TRANSPORT=transport)
    assert "Rank 1 failed" in message and "Rank 2 ended" in message


@on_both
def test_a_rank_that_has_done_its_part_may_leave(transport):
    def main():
        rank, group = everyone()
        time.sleep(0.8 * (rank == 3))
        value = torch.tensor(rank + 5)
        group.broadcast(value, 0)
        return value.item()

    assert on_new_ranks(main, 4, SHARDWISE_TRANSPORT=transport) == [5] * 4


def x(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype)


# What the last rank does, what the others do, and what the message must show of each.
DISAGREEMENTS = {
    "kind": (lambda g: g.broadcast(x(4), 0), lambda g: g.all_reduce(x(4)), "broadcast", "all_reduce"),
    "size": (lambda g: g.all_reduce(x(10**6)), lambda g: g.all_reduce(x(4)), "[1000000]", "[4]"),
    "dtype": (lambda g: g.all_reduce(x(4, dtype=torch.int32)), lambda g: g.all_reduce(x(4)), "int32", "float32"),
    "op": (lambda g: g.all_reduce(x(4), "max"), lambda g: g.all_reduce(x(4)), "(max)", "(sum)"),
    "tag": (lambda g: g.all_reduce(x(4), tag=7), lambda g: g.all_reduce(x(4), tag=8), "tag 7", "tag 8"),
    "source": (lambda g: g.broadcast(x(4), 1), lambda g: g.broadcast(x(4), 0), "from rank 1", "from rank 0"),
    "control": (lambda g: g.barrier(), lambda g: g.reduce_scatter(x(3, 2).unbind()), "barrier", "[2, 2, 2]"),
    "many": (
        lambda g: g.reduce_scatter_many([x(3, 1).unbind(), x(3, 2).unbind()]),
        lambda g: g.reduce_scatter_many([x(3, 3).unbind()]),
        "2 tensors",
        "1 tensors",
    ),
    "one pair": (
        lambda g: g.all_to_all([x(2), x(3), x(2)], list(x(3, 2))),
        lambda g: g.all_to_all(list(x(3, 2)), list(x(3, 2))),
        "3 torch.float32",
        "all_to_all",
    ),
}


@on_both
@pytest.mark.parametrize("case", DISAGREEMENTS)
def test_ranks_that_disagree_all_raise(transport, case):
    odd, usual, shown_of_odd, shown_of_usual = DISAGREEMENTS[case]

    def main():
        rank, group = everyone()
        with checked(transport == "gloo"):
            return error_of(lambda: (odd if rank == 2 else usual)(group))

    for message in on_new_ranks(main, 3, SHARDWISE_TRANSPORT=transport):
        assert re.search(rf"rank 2: .*{re.escape(shown_of_odd)}.*test_faults.py:\d+", message)
        assert re.search(rf"ranks 0, 1: .*{re.escape(shown_of_usual)}.*test_faults.py:\d+", message)


@on_both
def test_a_cycle_of_waits_over_several_groups_is_found(transport):
    def main():
        rank, _ = everyone()
        pairs = [group_of(ranks, CPU) for ranks in [(0, 1), (0, 2), (1, 2)] if rank in ranks]
        for pair in pairs:
            pair.barrier()
        return error_of(pairs[1 if rank == 1 else 0].barrier)

    for message in on_new_ranks(main, 3, SHARDWISE_TRANSPORT=transport):
        assert "disagree about the order" in message
        assert all(f"barrier among ranks {pair}" in message for pair in ("0, 1", "1, 2", "0, 2"))


@on_both
@pytest.mark.parametrize("stopped", [False, True])
def test_a_stuck_rank_is_named_at_the_timeout(transport, stopped):
    def main():
        rank, group = everyone()
        os.environ["SHARDWISE_TIMEOUT"] = "0.5"
        if rank == 1:
            return os.kill(os.getpid(), signal.SIGSTOP) if stopped else time.sleep(600)
        return error_of(lambda: group.all_reduce(x(3)))

    for message in on_new_ranks(main, 3, heard=[0, 2], SHARDWISE_TRANSPORT=transport):
        assert "Timed out after 0.5 s" in message and "Not arrived: rank 1." in message and "all_reduce" in message
        assert ("gives no sign" if stopped else "is alive") in message


def test_the_users_process_group_is_used_with_its_timeout():
    def main():
        dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=2))
        theirs = dist.group.WORLD
        rank, group = everyone()
        assert dist.group.WORLD is theirs and group.transport == "shm"
        return time.sleep(600) if rank else error_of(group.barrier)

    assert "Timed out after 2 s" in on_new_ranks(main, 2, heard=[0])[0]


@on_both
def test_waiting_for_a_slow_rank_is_no_fault_and_uses_no_cpu(transport):
    def main():
        rank, group = everyone()
        start = time.process_time()
        time.sleep(1.5 * rank)
        return group.all_reduce(x(1)).item(), time.process_time() - start

    for total, cpu_seconds in on_new_ranks(main, 2, SHARDWISE_TRANSPORT=transport):
        assert total == 2 and cpu_seconds < 0.3


@on_both
def test_an_interrupted_collective_fails_the_job(transport):
    def main():
        rank, group = everyone()
        if rank == 1:
            time.sleep(1)
            return error_of(lambda: [group.barrier() for _ in range(3)], NOTICE_SECONDS)
        threading.Timer(0.3, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            group.barrier()
        return error_of(group.barrier)

    assert all("KeyboardInterrupt" in message for message in on_new_ranks(main, 2, SHARDWISE_TRANSPORT=transport))


@on_both
def test_forked_workers_leave_the_transport_alone_and_may_not_use_it(transport):
    def main():
        _, group = everyone()
        options = {"num_workers": 1, "multiprocessing_context": "fork"}
        totals = [group.all_reduce(batch).item() for batch in torch.utils.data.DataLoader(range(3), **options)]
        (refusal,) = torch.utils.data.DataLoader([0], collate_fn=lambda _: error_of(group.barrier), **options)
        return totals, refusal, group.all_reduce(x(1)).item()

    for totals, refusal, later in on_new_ranks(main, 2, SHARDWISE_TRANSPORT=transport):
        assert totals == [0, 2, 4] and "is a fork of rank" in refusal and later == 2


def in_thread(name, call):
    results = []
    thread = threading.Thread(target=lambda: results.append(call()), name=name)
    thread.start()
    return lambda: thread.join() or results[0]


@on_both
def test_threads_that_take_turns_work_and_crossed_ones_are_refused(transport):
    def main():
        rank, group = everyone()
        with checked(transport == "gloo"):
            totals = [in_thread(name, lambda: group.all_reduce(x(1)).item())() for name in "ab"]
            return totals, in_thread("ab"[rank], lambda: error_of(lambda: group.all_reduce(x(1))))()

    for totals, message in on_new_ranks(main, 2, SHARDWISE_TRANSPORT=transport):
        assert totals == [2, 2] and "in thread 'a'" in message and "in thread 'b'" in message


@on_both
def test_two_threads_at_once_are_refused(transport):
    def main():
        rank, group = everyone()
        if rank == 1:
            return time.sleep(600)
        first = in_thread("first", lambda: error_of(group.barrier))
        time.sleep(0.3)
        return error_of(group.barrier), first()

    assert all("Two threads" in text for text in on_new_ranks(main, 2, heard=[0], SHARDWISE_TRANSPORT=transport)[0])


@on_both
def test_a_failure_in_the_background_shows_the_line_that_started_it(transport):
    def main():
        rank, group = everyone()
        return kill_self() if rank else error_of(background.start(group.barrier, CPU).wait, NOTICE_SECONDS)

    (message,) = on_new_ranks(main, 2, heard=[0], SHARDWISE_TRANSPORT=transport)
    assert "Rank 1 ended" in message and "test_faults.py:" in message
