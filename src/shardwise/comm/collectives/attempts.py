"""Every rank attempts a step, and a failure on one raises on all. Else the others would wait for it in a collective."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from shardwise.base import errors
from shardwise.base.errors import ShardwiseError, ShardwiseRuntimeError
from shardwise.comm.collectives.agreement import Exchange

T = TypeVar("T")

_SUCCESS, _FAILURE = b"+", b"!"


def attempt(
    step: Callable[[], T],
    exchange: Exchange,
    ranks: Sequence[int],
    *,
    report: Callable[[T], bytes] = lambda _: b"",
    error_classes: Mapping[str, Any] = vars(errors),
    same_error: bool = False,
) -> tuple[T, list[bytes]]:
    """This rank's result of `step`, which must not communicate, and the `report` of each of `ranks` on its own.

    It costs one exchange, of one byte and the report. If the step fails, that rank raises its own error. The others
    raise the first failed rank's, as the class of that name in `error_classes`, after "On rank N: ". With
    `same_error`, for messages that already say where the fault is, all raise the first failed rank's word for word.
    """
    error: ShardwiseError | None = None
    try:
        result = step()
        own = _SUCCESS + report(result)
    except Exception as caught:
        error = _as_ours(caught)
        own = _FAILURE + json.dumps([type(error).__name__, str(error), getattr(error, "errno", None)]).encode()
    outcomes = exchange(own)
    for rank, outcome in zip(ranks, outcomes):
        if outcome[:1] == _FAILURE:
            if error is not None and (outcome == own or not same_error):
                raise error
            name, text, errno = json.loads(outcome[1:])
            remote = error_classes.get(name, ShardwiseRuntimeError)(text if same_error else f"On rank {rank}: {text}")
            if isinstance(remote, OSError):
                remote.errno = errno
            raise remote
    return result, [outcome[1:] for outcome in outcomes]


def _as_ours(error: Exception) -> ShardwiseError:
    if isinstance(error, ShardwiseError):
        return error
    ours = ShardwiseRuntimeError(f"{type(error).__name__}: {error}")
    ours.__cause__ = error
    return ours
