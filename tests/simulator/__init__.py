"""A simulated accelerator, as strict as a GPU, so that device code is tested without one.

Its tensors keep their bytes on the host, out of sight, and its kernels run at once. What a GPU would do later, and in
any order that streams allow, is checked instead: a program fails here if any such order could go wrong there.

| File | Simulates |
|---|---|
| `streams.py` | streams and events, with vector clocks, and the rules of a graph's capture |
| `graphs.py` | graphs that can be replayed |
| `memory.py` | a caching allocator for each stream, races on memory, and pinned memory |
| `kernels.py` | operators and copies |
| `autocast.py` | CUDA's autocast |
| `attention.py` | the flash and the memory-efficient kernel, and what each accepts |
| `process_group.py` | a backend with NCCL's rules |
| `counters.py` | host syncs, blocking copies, kernels and collectives |

Installing it changes the process for good, so only ranks do that: see `on_accelerator` in `tests/ranks.py`. A process
has one such device. For several device indices, use `tests/fake_cuda.py`.
"""

import contextlib
import functools

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from tests.simulator import attention, autocast, graphs, kernels, memory, process_group, streams
from tests.simulator.counters import counting
from tests.simulator.graphs import Graph
from tests.simulator.memory import NAME, Race, on_host
from tests.simulator.process_group import BACKEND
from tests.simulator.streams import capturing

__all__ = ["BACKEND", "NAME", "Graph", "Race", "capturing", "counting", "install", "on_host"]


def _check_index(device):
    if getattr(device, "index", device) != 0:
        raise RuntimeError(f"invalid device ordinal {device}")


class Module:
    """`torch.simulated`, as `torch.cuda` is."""

    Stream, Event = streams.Stream, streams.Event
    default_generators = (kernels.generator,)
    _initialized = True  # or activation checkpointing would not restore the generator
    current_stream, default_stream = staticmethod(streams.current), staticmethod(lambda device=None: streams.DEFAULT)
    stream, synchronize = staticmethod(lambda stream: stream), staticmethod(streams.synchronize)
    set_stream = staticmethod(streams.set_current)
    is_current_stream_capturing = staticmethod(streams.is_capturing)
    memory_allocated = staticmethod(lambda device=None: memory.usage.live)
    max_memory_allocated = staticmethod(lambda device=None: memory.usage.peak)

    def reset_peak_memory_stats(self, device=None):
        memory.usage.peak = memory.usage.live

    def is_available(self):
        return True

    is_initialized = is_available

    def _is_in_bad_fork(self):
        return False

    def device(self, device):
        _check_index(device)
        return contextlib.nullcontext()

    def device_count(self):
        return 1

    def current_device(self):
        return 0

    def set_device(self, device):
        _check_index(device)

    def manual_seed(self, seed):
        kernels.generator.manual_seed(seed + 1)  # other numbers than the host's, as on a GPU

    manual_seed_all = manual_seed

    def get_rng_state(self, device=None):
        return kernels.generator.get_state()

    def set_rng_state(self, state, device=None):
        kernels.generator.set_state(state)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


@functools.cache
def install():
    """Makes `torch.device(NAME)` work. Returns the registrations, which the cache keeps alive."""
    _setup_privateuseone_for_python_backend(NAME, Module())
    torch.accelerator.empty_cache = lambda: None  # it would ask for an allocator in C++
    memory.install()
    process_group.install()
    graphs.install()
    return kernels.install(), autocast.install(), attention.install()
