"""Whether a graph of `torch.compile`, or one node of it, is being run through the ordinary dispatch."""

import contextlib
import threading
from collections.abc import Iterator


class _Phase(threading.local):
    lowering = False


phase = _Phase()


@contextlib.contextmanager
def lowering() -> Iterator[None]:
    outer, phase.lowering = phase.lowering, True
    try:
        yield
    finally:
        phase.lowering = outer
