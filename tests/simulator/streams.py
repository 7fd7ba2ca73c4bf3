"""Streams and events. A vector clock says, for each stream, how many of its operations are known to be done."""

import contextlib
import threading

from tests.simulator import counters

host = {}  # the host's clock: what it has waited for
on_host_wait = []  # called after each such wait
on_poll = []  # called with the clock of an event that a polling thread sees done
hung = threading.Event()  # a collective will never complete, and so no wait of the host will
_all = []
_captures = []  # the one under way, if any


def _merge(clock, other):
    for stream, count in list(other.items()):  # another thread may add to it
        clock[stream] = max(clock.get(stream, 0), count)


def host_waits(clock, cause):
    counters.note("syncs", cause)
    if _captures and threading.current_thread() is _captures[0].thread:
        raise RuntimeError(f"The host cannot wait during a capture, here for {cause}")
    if hung.is_set():
        threading.Event().wait()
    _merge(host, clock)
    for callback in on_host_wait:
        callback()


class Stream:
    def __init__(self, device=None, priority=0):
        self.clock, self.name = {self: 0}, f"stream {len(_all)}"
        _all.append(self)

    def launch(self):
        """Queues an operation. It comes after all that the host has waited for."""
        if _captures and not _is_captured(self.clock):
            raise RuntimeError(f"{self} has not joined the capture, so a replay would leave out its work")
        _merge(self.clock, host)
        self.clock[self] += 1

    def is_after(self, stream, count):
        return max(self.clock.get(stream, 0), host.get(stream, 0)) >= count

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def wait_event(self, event):
        if event.clock and _is_captured(self.clock) and not _is_captured(event.clock):
            raise RuntimeError(f"{self} is capturing, and waits for work that is not captured")
        _merge(self.clock, event.clock)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self):
        host_waits(self.clock, "Stream.synchronize")

    def __enter__(self):
        _entered.streams.append(self)
        return self

    def __exit__(self, *_):
        _entered.streams.pop()

    def __repr__(self):
        return self.name


class Event:
    def __init__(self, **_):
        self.clock = {}

    def record(self, stream=None):
        self.clock = dict((stream or current()).clock)

    def wait(self, stream=None):
        (stream or current()).wait_event(self)

    def query(self):
        """The device is as slow as it may be: nothing is done until the host waits for it.

        A thread that polls sees it done, as it would in time. The program learns nothing from that.
        """
        if threading.current_thread().name == "shardwise-auditor":
            for callback in on_poll:
                callback(self.clock)
            return True
        return all(host.get(stream, 0) >= count for stream, count in self.clock.items())

    def synchronize(self):
        host_waits(self.clock, "Event.synchronize")


DEFAULT = Stream()


class _Entered(threading.local):
    def __init__(self):
        self.streams = [DEFAULT]


_entered = _Entered()


def current(device=None):
    return _entered.streams[-1]


def set_current(stream):
    _entered.streams[-1] = stream


class _Capture:
    def __init__(self):
        self.stream, self.thread = current(), threading.current_thread()
        self.stream.launch()
        self.start = self.stream.clock[self.stream]
        self.steps = None  # a list, for a graph that will be replayed


def _is_captured(clock):
    """A stream joins a capture by waiting for one that has."""
    return any(clock.get(capture.stream, 0) >= capture.start for capture in _captures)


def keep_for_replay(step):
    if _captures and _captures[0].steps is not None and threading.current_thread() is _captures[0].thread:
        _captures[0].steps.append(step)


def is_capturing():
    return _is_captured(current().clock)


@contextlib.contextmanager
def capturing():
    """Holds the block to the rules of a CUDA graph's capture. Its kernels still run. `graphs.py` can replay them."""
    synchronize()
    _captures.append(capture := _Capture())
    try:
        yield capture
        for stream in _all:
            if _is_captured(stream.clock) and not capture.stream.is_after(stream, stream.clock[stream]):
                raise RuntimeError(f"The capture ends before {capture.stream} has waited for {stream}")
    finally:
        _captures.clear()


def synchronize(device=None):
    host_waits({stream: stream.clock[stream] for stream in _all}, "synchronize")
