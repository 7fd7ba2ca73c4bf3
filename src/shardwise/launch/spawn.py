"""`spawn`: run a function on several ranks, from a script, the REPL or a notebook."""

import signal
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from shardwise.base.errors import ShardwiseTypeError
from shardwise.comm.collectives import ledger

T = TypeVar("T")

# Slow to import and safe to fork. If the caller has needed one, the ranks will too, so the fork server imports it once.
_WORTH_PRELOADING = ("torch._dynamo",)
_EXIT_SECONDS = 10.0  # for the ranks' exit handlers


def spawn(fn: Callable[..., T], ranks: int, *args: Any) -> list[T]:
    """Calls `fn(*args)` in `ranks` new processes on this host, and returns the results in order of rank.

    The processes get the variables that torchrun sets, and an equal share of the cores. `fn`, the arguments and the
    results travel by cloudpickle. If a rank raises or dies, the others are stopped, and a `ShardwiseError` shows that
    rank's traceback. SIGTERM is passed on to the ranks, and ends the caller once they have ended.

    The ranks get the caller's environment, directory, `sys.path` and standard streams, and each has its own random
    seed. Only the first call pays for importing torch: later ones fork from a server that has it loaded.

    After a rank has failed, the others get 1.5 s to notice and are then killed. Signals other than Ctrl-C are passed
    on, unless the caller has its own handler or is not on the main thread. After SIGTERM or SIGHUP the ranks have 600 s
    to finish.
    """
    from shardwise.launch import forkserver, signals  # only launchers pay for these imports
    from shardwise.launch.job import Job, RankError
    from shardwise.launch.pickling import by_value_unless_importable

    if not callable(fn):
        raise ShardwiseTypeError(f"spawn(fn, ranks, *args) takes the function first. Got {fn!r}.")
    with Job(ranks, preload=[module for module in _WORTH_PRELOADING if module in sys.modules]) as job:
        with by_value_unless_importable(fn, *args):
            job.send(_run, fn, *args)
        job.send_no_more()
        relay = signals.Relay(job, signals.GRACE_SECONDS, set(forkserver.PASSED_ON) - {signal.SIGINT})
        try:
            with relay:
                results = job.results()
                job.wait_for_exits(_EXIT_SECONDS)
                signals.kill(job, f"still running {_EXIT_SECONDS:g} s after the function returned. Join its threads.")
        except RankError as error:
            if relay.received is not None:
                signals.say(str(error))
            raise
        finally:
            if relay.received is not None:
                signal.raise_signal(relay.received)  # the caller ends, as it would have
        return results


def _run(fn: Callable[..., T], *args: Any) -> T:
    result = fn(*args)
    ledger.settle()  # accelerators may not have compared their last collectives yet
    return result
