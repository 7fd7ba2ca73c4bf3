"""CUDA tensors without data or a GPU. They have real device indices, and CUDA's own autocast applies to them.

Collectives on them do nothing but give a result of the right shape, so the mesh may be of any size.
"""

import contextlib
from unittest import mock

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore


@contextlib.contextmanager
def job(size, rank=0):
    """This process as one rank of a job whose others do not exist."""
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
    try:
        yield
    finally:
        dist.destroy_process_group()


def devices(count=8):
    return mock.patch.object(torch.cuda, "device_count", lambda: count)


def tensors():
    return FakeTensorMode(allow_non_fake_inputs=True)


@contextlib.contextmanager
def autocast(dtype=torch.bfloat16):
    """`torch.autocast("cuda")` would turn itself off, for want of a GPU."""
    before = torch.get_autocast_dtype("cuda")
    torch.set_autocast_enabled("cuda", True), torch.set_autocast_dtype("cuda", dtype)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cuda", False), torch.set_autocast_dtype("cuda", before)
        torch.clear_autocast_cache()
