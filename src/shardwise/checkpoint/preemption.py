"""Turning a signal, which reaches each rank at another moment, into a decision that all take at the same step."""

from __future__ import annotations

import inspect
import itertools
import os
import signal
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from types import FrameType
from typing import Any

from shardwise.base.errors import ShardwiseRuntimeError, ShardwiseTypeError, ShardwiseValueError
from shardwise.checkpoint.coordinator import Coordinator

_LOADERS = "torch.utils.data."
_CATCHABLE = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}

_earlier_handlers: dict[int, Any] = {}  # of the signals that we listen for
_has_come = False


def should_stop(signals: Iterable[int] = (signal.SIGTERM, signal.SIGUSR1)) -> bool:
    """Whether one of `signals` has reached any rank. Every rank calls it between steps, and all get the same answer.

    From the first call on, these signals no longer end the process: the loop is to save and leave. Once true, it stays
    true. It costs one short message among the hosts, and never waits for an accelerator.
    """
    numbers = _parse(signals)
    for number in numbers:
        if signal.getsignal(number) is not _note:
            _listen(number)
    return any(has_come for _, has_come in Coordinator(purpose="for should_stop").distinct(_has_come))


def _parse(signals: Any) -> list[int]:
    numbers = list(signals) if isinstance(signals, Iterable) and not isinstance(signals, Mapping) else [signals]
    if not all(isinstance(number, int) and not isinstance(number, bool) for number in numbers):
        raise ShardwiseTypeError(f"should_stop takes signals, such as [signal.SIGTERM]. Got {signals!r}.")
    if not all(number in _CATCHABLE for number in numbers):
        raise ShardwiseValueError(f"No process can catch all of {signals!r}. Pass such signals as signal.SIGTERM.")
    return numbers


def _listen(number: int) -> None:
    if threading.current_thread() is not threading.main_thread():
        raise ShardwiseValueError(
            f"Python lets only the main thread listen for signals, and this is {threading.current_thread().name!r}. "
            "Call should_stop() there once, before this thread does."
        )
    earlier = signal.signal(number, _note)
    _earlier_handlers[number] = signal.SIG_DFL if earlier is None else earlier


def _note(number: int, frame: FrameType | None) -> None:
    global _has_come
    _has_come = True
    # The signal may have killed a DataLoader's workers too. PyTorch would raise that in the middle of the save.
    if getattr(signal.getsignal(signal.SIGCHLD), "__module__", "").startswith(_LOADERS):
        signal.signal(signal.SIGCHLD, lambda *_: None)
    earlier = _earlier_handlers.get(number)
    # The user's handler may have been set after ours, and call ours in turn.
    is_calling_us = any(caller.f_code is _note.__code__ for caller in _stack(sys._getframe(1)))
    if callable(earlier) and earlier is not signal.default_int_handler and not is_calling_us:
        earlier(number, frame)


def refuse_in_signal_handler() -> None:
    installed = {_code_of(signal.getsignal(number)) for number in signal.Signals}
    if handler := next((frame for frame in _stack(sys._getframe(1)) if _is_handler(frame, installed)), None):
        raise ShardwiseRuntimeError(
            f"Cannot save inside the signal handler {handler.f_code.co_name!r}: it interrupts each rank at another "
            "point, perhaps within a collective or an optimizer's step. Drop the handler, and end each step with "
            "`if shardwise.should_stop(): shardwise.save(state, path); break`."
        )


def _is_handler(frame: FrameType, installed: set[Any]) -> bool:
    """Python calls a handler with a signal's number and the frame that it interrupted, which is the one below."""
    code = frame.f_code
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + bool(code.co_flags & inspect.CO_VARARGS)]
    # Reading a frame's variables keeps them alive in it, so we do that only where a handler is likely.
    if code not in installed and not any("frame" in name for name in names):
        return False
    given = [frame.f_locals.get(name) for name in names]
    given += given[-1] if given and type(given[-1]) is tuple else ()
    return any(isinstance(a, int) and b is not None and b is frame.f_back for a, b in itertools.pairwise(given))


def _code_of(handler: Any) -> Any:
    """Of a function, a method, a `functools.partial` or an object that can be called."""
    handler = getattr(handler, "func", handler)
    return getattr(handler, "__code__", None) or getattr(getattr(handler, "__call__", None), "__code__", None)  # noqa: B004


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _after_fork() -> None:
    """A fork has no loop that asks, so it gets the earlier handlers back."""
    numbers = [number for number in _earlier_handlers if signal.getsignal(number) is _note]
    for number in numbers:
        signal.signal(number, _earlier_handlers[number])
    if numbers and hasattr(signal, "sigwaitinfo"):
        modules = (str(frame.f_globals.get("__name__")) for frame in _stack(sys._getframe()))
        if any(module.startswith(_LOADERS) for module in modules):
            signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
            threading.Thread(target=_obey_only, args=(os.getppid(), numbers), daemon=True).start()


def _obey_only(rank: int, numbers: list[int]) -> None:
    """torchrun and Slurm signal a DataLoader's workers too, and the rank may need one more batch of them."""
    while signal.sigwaitinfo(numbers).si_pid != rank:
        pass
    os._exit(0)


os.register_at_fork(after_in_child=_after_fork)
