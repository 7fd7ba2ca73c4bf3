"""The debugging modes, `checked()` and `strict()`."""

import contextlib
import os
from collections.abc import Iterator

from shardwise.base import checks

# A check that makes the host wait for an accelerator is made in this many of a module's calls.
FIRST_CALLS = 3


class State:
    """Which modes are on. Per process, so that autograd's threads see them too."""

    __slots__ = ("checked", "compares", "strict")

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Goes back to what the environment asks for."""
        self.checked = _is_on("SHARDWISE_CHECKED", False)
        self.compares = _is_on("SHARDWISE_COMPARE", True)  # whether ranks compare their collectives and histories
        self.strict = False


def _is_on(variable: str, default: bool) -> bool:
    value = os.environ.get(variable, "").strip().lower()
    return value not in ("0", "false", "no", "off") if value else default


state = State()


def checked(enabled: bool = True) -> contextlib.AbstractContextManager[None]:
    """Verifies that ranks agree on every collective, and that replicas are equal. Enter it on all ranks.

    `SHARDWISE_CHECKED=1` turns it on for a whole job.
    """
    return _switched("checked", enabled)


def strict(enabled: bool = True) -> contextlib.AbstractContextManager[None]:
    """Refuses plain operands among DTensors, and communication that the program did not ask for."""
    return _switched("strict", enabled)


@contextlib.contextmanager
def _switched(mode: str, enabled: bool) -> Iterator[None]:
    checks.expect_flags(enabled=enabled)
    before = getattr(state, mode)
    setattr(state, mode, enabled)
    try:
        yield
    finally:
        setattr(state, mode, before)
