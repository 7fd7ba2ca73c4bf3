import functools
import multiprocessing
import os
import signal
import sys
import time

import pytest
import torch

import shardwise
from shardwise import ShardwiseError
from tests import simulator
from tests.ranks import on_new_ranks


@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_all_ranks_hear_of_one_ranks_signal_at_the_same_step(transport):
    def main():
        heard, answers = [], []
        signal.signal(signal.SIGUSR1, lambda number, _: heard.append(number))
        for step in range(5):
            if step == 3 and os.environ["RANK"] == "1":
                signal.raise_signal(signal.SIGUSR1)
                signal.raise_signal(signal.SIGTERM)
            answers.append(shardwise.should_stop())
        return answers, heard

    answers = [False] * 3 + [True] * 2
    results = on_new_ranks(main, 3, SHARDWISE_TRANSPORT=transport)
    assert results == [(answers, []), (answers, [signal.SIGUSR1]), (answers, [])]


@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_it_does_not_pair_up_with_a_save_on_one_rank(transport, tmp_path):
    def main():
        with pytest.raises(ShardwiseError, match="disagree") as caught:
            if os.environ["RANK"] == "0":
                shardwise.save({"step": 1}, tmp_path / "saved")
            shardwise.should_stop()
        return str(caught.value)

    for message in on_new_ranks(main, 2, SHARDWISE_TRANSPORT=transport):
        assert "for should_stop" in message and "for saving a checkpoint" in message


def test_it_does_not_touch_the_accelerator():
    def main():
        simulator.install()
        mesh = shardwise.init_device_mesh(simulator.NAME, (2,))
        shardwise.ones(4, device_mesh=mesh, placements=[shardwise.Shard(0)]).sum().sqrt()
        with simulator.counting() as counts:
            assert not shardwise.should_stop()
        return counts.syncs + counts.kernels + counts.copies

    assert not any(on_new_ranks(main, 2))


def test_a_loaders_workers_outlive_a_signal_to_the_whole_group_and_obey_their_rank():
    def main():
        shardwise.should_stop()
        batches = iter(torch.utils.data.DataLoader(range(20), num_workers=1))
        next(batches)
        if not (scheduler := os.fork()):
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            os.killpg(0, signal.SIGTERM)  # the rank leads a group of its own
            os._exit(0)
        os.waitpid(scheduler, 0)
        assert [next(batches).item() for _ in range(9)] == list(range(1, 10)) and shardwise.should_stop()
        other = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
        other.start()
        while children := multiprocessing.active_children():
            for child in children:
                child.terminate()
                child.join(0.1)

    on_new_ranks(main, 1)


def test_the_death_of_an_older_worker_does_not_break_into_the_save():
    def main():
        batches = iter(torch.utils.data.DataLoader(range(20), num_workers=1))
        next(batches), shardwise.should_stop()
        signal.raise_signal(signal.SIGTERM)
        (worker,) = multiprocessing.active_children()
        worker.kill()
        os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)
        time.sleep(0.05)
        return shardwise.should_stop()

    assert on_new_ranks(main, 1) == [True]


class Saver:
    def __init__(self, folder):
        self.save = functools.partial(shardwise.save, {}, folder)

    def __call__(self, *arguments):
        self.save()

    def only_once(self, signum, frame):
        signal.signal(signum, signal.SIG_DFL)
        self.save()


@pytest.mark.parametrize("kind", ["function", "object", "method", "partial"])
def test_a_save_in_a_signal_handler_is_refused(tmp_path, kind):
    saver = Saver(tmp_path / "w")
    handler = {
        "function": lambda a, b: saver.save(),
        "object": saver,
        "method": saver.only_once,
        "partial": functools.partial(lambda own, a, b: own.save(), saver),
    }[kind]
    before = signal.signal(signal.SIGUSR2, handler)
    try:
        with pytest.raises(ShardwiseError, match=r"signal handler.*shardwise\.should_stop\(\)"):
            signal.raise_signal(signal.SIGUSR2)
        assert not os.listdir(tmp_path)
        handler(signal.SIGUSR2, sys._getframe(1))  # called by the program itself, it is a function like any other
    finally:
        signal.signal(signal.SIGUSR2, before)
    assert os.listdir(tmp_path) == ["w"]
