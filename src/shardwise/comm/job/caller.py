"""On whose behalf a thread communicates."""

import os
import site
import sys
import sysconfig
import threading
from types import FrameType
from typing import Any

import torch

from shardwise.base import modes, trace

_FRAMEWORKS = tuple(package.__path__[0] + os.sep for package in (sys.modules["shardwise"], torch))
_LIBRARIES = (
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
    *(folder + os.sep for folder in (*site.getsitepackages(), site.getusersitepackages())),
    "<frozen",
    "<eval_with_key>",
)


class _IsFramework(dict[str, bool]):
    """By file. Each collective asks for every frame of the stack."""

    def __missing__(self, file: str) -> bool:
        return self.setdefault(file, file.startswith(_FRAMEWORKS))


_is_framework = _IsFramework()


class Caller(threading.local):
    """The thread's own state, except on the background worker, which takes that of the thread that gave it work."""

    def __init__(self) -> None:
        thread = threading.current_thread()
        # Autograd's threads continue the main thread's program. Python lists such foreign threads as "Dummy-N".
        self.thread = "" if thread is threading.main_thread() or thread.name.startswith("Dummy-") else thread.name
        self.traces = trace.active
        self.modes = modes.state
        self.line: str | None = None
        self.site: trace.Site | None = None
        self.is_worker = False
        self.is_courier = False  # a link's worker, which waits ahead of the program


caller = Caller()


def current_site() -> trace.Site | None:
    """What is communicating now, if a trace wants to know."""
    return (caller.site or trace.find_site()) if caller.traces else None


def remember_site(ctx: Any) -> None:
    """For the forward of an autograd node that communicates in backward: lets a trace name the forward's line."""
    if trace.active:
        ctx.site = current_site()


def user_line() -> str:
    """The user's line that this thread communicates for."""
    return line_of(sys._getframe()) if caller.line is None else caller.line


def line_of(frame: FrameType | None) -> str:
    """The innermost "file:line" on the stack that is in no library, or else in neither Shardwise nor PyTorch."""
    fallback = None
    while frame is not None:
        file = frame.f_code.co_filename
        if not _is_framework[file]:
            if not file.startswith(_LIBRARIES):
                return f"{file}:{frame.f_lineno}"
            fallback = fallback or f"{file}:{frame.f_lineno}"
        frame = frame.f_back
    return fallback or ("a line in backward" if threading.main_thread().is_alive() else "the exit of the script")


def model_line() -> str:
    """The innermost "file:line" in neither Shardwise nor PyTorch. It may be in a library of models."""
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_FRAMEWORKS):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def is_named_by_model(names: frozenset[str]) -> bool:
    """Whether the code of `model_line`, or code outside the frameworks that has called it, has any of the names."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_filename.startswith(_FRAMEWORKS):
        frame = frame.f_back
    while frame is not None and not frame.f_code.co_filename.startswith(_FRAMEWORKS):
        if not names.isdisjoint(frame.f_code.co_names):
            return True
        frame = frame.f_back
    return False


def is_users(file: str) -> bool:
    return not file.startswith(_FRAMEWORKS + _LIBRARIES)


def is_users_module(name: Any) -> bool:
    """Its package's file decides, since a compiled or generated module may have none."""
    package = str(name).partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None) or getattr(sys.modules.get(name), "__file__", None)
    return is_users(file) if file else package not in sys.stdlib_module_names
