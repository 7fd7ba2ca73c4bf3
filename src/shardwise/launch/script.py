"""`shardwise run`: a script on several ranks of this host."""

import contextlib
import os
import runpy
import signal
import sys
from collections.abc import Iterator, Sequence

from shardwise.launch import rank
from shardwise.launch.job import GRACE_SECONDS, Job, describe_exit

_FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_STOP_SECONDS = 10.0  # for a rank that handles a signal, as by saving a checkpoint
_START = "from shardwise.launch.script import run_as_main; run_as_main()"


class _Signalled(Exception):
    pass


def run(ranks: int, command: Sequence[str]) -> int:
    """Runs `python *command`, which is a script or `-m` and a module, on each rank. Returns the exit code."""
    with Job(ranks) as job:
        try:
            with _signals_raise():
                job.send(_become_interpreter, list(command))
                return _wait(job)
        except _Signalled as signalled:
            _stop(job, signalled.args[0])
            return 128 + signalled.args[0]


def _wait(job: Job) -> int:
    while (ended := job.next_exit()) is not None:
        if job.exit_codes[ended]:
            job.wait_for_exits(GRACE_SECONDS)
            for index, code in job.exit_codes.items():
                if code:
                    print(f"shardwise: rank {index} of {job.size} {describe_exit(code)}.", file=sys.stderr)
            code = job.exit_codes[ended]
            _stop(job, signal.SIGTERM)
            return code if code > 0 else 128 - code
    if len(job.exit_codes) < job.size:
        print("shardwise: the process that watches the ranks was killed, and they with it.", file=sys.stderr)
        return 1
    return 0


def _stop(job: Job, number: int) -> None:
    job.signal(number)
    with contextlib.suppress(KeyboardInterrupt):  # a second Ctrl-C does not wait
        job.wait_for_exits(_STOP_SECONDS)


@contextlib.contextmanager
def _signals_raise() -> Iterator[None]:
    def handle(number: int, frame: object) -> None:
        raise _Signalled(number)

    heeded = [number for number in _FORWARDED if signal.getsignal(number) != signal.SIG_IGN]  # nohup ignores one
    before = {number: signal.signal(number, handle) for number in heeded}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _become_interpreter(command: list[str]) -> None:
    """A script gets a Python of its own, as under torchrun, so that it starts and ends like any other."""
    os.execv(sys.executable, [sys.executable, "-u", "-P", "-c", _START, *command])


def run_as_main() -> None:
    """The start of that Python."""
    rank.meet_in_file()
    if sys.argv[1] == "-m":
        del sys.argv[:2]
        sys.path.insert(0, os.getcwd())
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        del sys.argv[0]
        sys.path.insert(0, os.path.dirname(os.path.realpath(sys.argv[0])))
        runpy.run_path(sys.argv[0], run_name="__main__")
