"""POSIX semaphores in shared memory. Unlike plain flags they order memory on every CPU, and a waiter can sleep."""

import ctypes
import os
import time

BYTES = 64  # room for a `sem_t`, on a cache line of its own

_SPIN_SECONDS = 0.001

_quick = ctypes.PyDLL(None)  # keeps the GIL, which is cheaper for calls that never block
_blocking = ctypes.CDLL(None, use_errno=True)

post = _quick.sem_post
try_wait = _quick.sem_trywait  # returns 0 if it took the semaphore


class _Time(ctypes.Structure):
    _fields_ = (("seconds", ctypes.c_long), ("nanoseconds", ctypes.c_long))


def initialize(semaphore: ctypes.c_void_p) -> None:
    if _blocking.sem_init(semaphore, 1, 0):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def spin(semaphore: ctypes.c_void_p) -> bool:
    """Tries to take the semaphore for a moment. Sleeping and waking would cost more than a small collective."""
    deadline = time.perf_counter() + _SPIN_SECONDS
    while time.perf_counter() < deadline:
        for _ in range(50):
            if not try_wait(semaphore):
                return True
        os.sched_yield()  # the peer may be waiting for this very core
    return False


def wait(semaphore: ctypes.c_void_p, seconds: float) -> bool:
    """Sleeps until it can take the semaphore. Gives up after `seconds`, or at a signal."""
    deadline = _Time(*divmod(time.time_ns() + int(seconds * 1e9), 10**9))
    return not _blocking.sem_timedwait(semaphore, ctypes.byref(deadline))


def is_posted(semaphore: ctypes.c_void_p) -> bool:
    value = ctypes.c_int()
    _quick.sem_getvalue(semaphore, ctypes.byref(value))
    return value.value > 0
