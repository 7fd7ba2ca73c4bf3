import functools
import importlib.util
import os
import signal
import sys
import threading
import time

import psutil
import pytest
import torch
import torch.utils.serialization

from shardwise import ShardwiseError, init_device_mesh, spawn


def total(value):
    mesh = init_device_mesh("cpu", (int(os.environ["WORLD_SIZE"]),))
    return mesh.rank, mesh.group((0,)).all_reduce(torch.tensor(value)).item()


def test_results_come_in_order_of_rank():
    offset = 2
    assert spawn(lambda value: total(value + offset), 3, 5) == [(0, 21), (1, 21), (2, 21)]


def test_ranks_start_from_the_callers_present_state(monkeypatch, tmp_path, capfd):
    spawn(int, 1)  # the fork server is older than what follows
    monkeypatch.setenv("GREETING", "hello")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.chdir(tmp_path)

    def main():
        print(os.environ["GREETING"])
        return os.getcwd(), torch.get_num_threads(), torch.rand(4).tolist()

    first, second = spawn(main, 2)
    assert first[:2] == second[:2] == (str(tmp_path), max(1, len(os.sched_getaffinity(0)) // 2))
    assert first[2] != second[2] and capfd.readouterr().out == "hello\n" * 2


def test_a_function_of_a_module_loaded_by_path_is_sent_whole(tmp_path, monkeypatch):
    (tmp_path / "loose.py").write_text("def helper():\n    return 7\ndef main():\n    return helper()\n")
    spec = importlib.util.spec_from_file_location("loose", tmp_path / "loose.py")
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "loose", module)
    spec.loader.exec_module(module)
    assert spawn(module.main, 1) == [7]


def test_a_function_may_mention_operators_and_modules_of_special_classes():
    aten, cudnn, settings = torch.ops.aten, torch.backends.cudnn, torch.utils.serialization.config
    packet, overload = aten.neg, aten.abs.default

    def main(given):
        x = torch.ops.aten.add(aten.mul(overload(packet(torch.tensor(2))), 3), 1)
        return given(x).item(), torch.backends.mkldnn.enabled, cudnn.enabled, settings.load.mmap, overload

    assert spawn(main, 1, aten.neg.default) == [(-7, True, True, False, overload)]


def test_a_script_may_have_cached_functions():
    def square(x):
        return x * x

    square.__module__ = "__main__"
    cached = functools.lru_cache(3)(square)
    assert spawn(lambda: (cached(4), cached.cache_info().maxsize), 1) == [(16, 3)]


def test_the_caller_gets_the_first_traceback_and_the_others_stop(tmp_path):
    def main():
        rank, _ = total(0)
        (tmp_path / str(os.getpid())).touch()
        total(0)
        if rank == 1:
            raise KeyError("the cause")
        return time.sleep(600) if rank == 2 else total(1)

    with pytest.raises(ShardwiseError, match=r"(?s)Rank 1 of 3 raised.*test_spawn.py.*raise KeyError") as caught:
        spawn(main, 3)
    assert isinstance(caught.value.__cause__, KeyError)
    assert [psutil.pid_exists(int(path.name)) for path in tmp_path.iterdir()] == [False] * 3


def test_a_killed_rank_is_reported_with_its_signal():
    def main():
        if total(0)[0] == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        total(0)

    with pytest.raises(ShardwiseError, match="Rank 1 of 2 was killed by SIGKILL"):
        spawn(main, 2)


def test_two_jobs_at_once_do_not_meet():
    results = {}

    def job(value):
        results[value] = spawn(lambda: {total(value)[1] for _ in range(200)}, 2)

    threads = [threading.Thread(target=job, args=(value,)) for value in (1, 100)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {1: [{2}] * 2, 100: [{200}] * 2}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((int, 0), "at least 1. Got 0"),
        ((int, "2"), "must be an int"),
        ((2, int), "function first"),
        ((id, 1, threading.Lock()), "must be picklable"),
        ((threading.Lock, 1), "cannot pickle"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(ShardwiseError, match=message):
        spawn(*arguments)
