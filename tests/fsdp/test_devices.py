"""Accelerators without a GPU: a device type written in Python, and streams that only record."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import shardwise
from shardwise import CPUOffloadPolicy, FullyShardedDataParallel
from shardwise.base import devices
from shardwise.comm.collectives import background
from shardwise.comm.collectives.group import Group
from tests import simulator
from tests.fsdp.common import energy, mlp, shard_layers
from tests.oracle import same
from tests.ranks import on_ranks

RANKS = 2


class ExplicitDevices(TorchDispatchMode):
    """A device without an index means the current one."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        device = (kwargs or {}).get("device")
        assert device is None or device.type in ("cpu", "meta") or device.index is not None, f"{op} on {device}"
        return op(*args, **(kwargs or {}))


@contextlib.contextmanager
def no_current_device(device_type):
    names = ("current_device", "current_device_index", "current_device_idx", "set_device", "set_device_index")
    with contextlib.ExitStack() as stack:
        for module in (torch.cuda, torch.accelerator, getattr(torch, device_type)):
            for name in names:
                refuse = AssertionError(f"{name} was called")
                stack.enter_context(mock.patch.object(module, name, side_effect=refuse, create=True))
        stack.enter_context(ExplicitDevices())
        yield


def train_on(device_type):
    if device_type == simulator.NAME:
        simulator.install()
    torch.manual_seed(0)
    rank = shardwise.init_device_mesh("cpu", (RANKS,)).get_rank()
    device = torch.device(device_type, 0 if device_type == simulator.NAME else rank)
    mesh, offload = shardwise.init_device_mesh(device, (RANKS,)), CPUOffloadPolicy(pin_memory=device_type == "cuda")
    reference, batches = mlp(), torch.randn(RANKS, 3, 5)
    reference.register_buffer("scale", torch.ones(2))
    ways = [
        (device, lambda model: shard_layers(model, mesh)),
        (device, lambda model: FullyShardedDataParallel(model, device_id=device, auto_wrap_policy={nn.Linear})),
        (torch.device("cpu"), lambda model: shard_layers(model, mesh, offload_policy=offload)),
    ]
    models = [copy.deepcopy(reference) for _ in ways]
    for _ in range(2):
        energy(reference, batches).backward()
    for model, (home, shard) in zip(models, ways):
        with no_current_device(device_type):
            runner = shard(model)
            for batch in (batches[rank].to(device), batches[rank]):  # the outermost unit moves its inputs
                energy(runner, batch).backward()
        assert model.scale.device == device
        for parameter, expected in zip(model.parameters(), reference.parameters()):
            assert parameter.to_local().device == parameter.grad.to_local().device == home
            same(parameter.grad.full_tensor().cpu(), expected.grad)

    offloaded = models[-1]
    nn.utils.clip_grad_norm_(offloaded.parameters(), 0.01), nn.utils.clip_grad_norm_(reference.parameters(), 0.01)
    torch.optim.SGD(offloaded.parameters(), lr=9).step(), torch.optim.SGD(reference.parameters(), lr=9).step()
    same(offloaded(batches[0].to(device)).cpu(), reference(batches[0]))
    same((batches[0].to(device) @ offloaded[0].weight.T).cpu(), batches[0] @ reference[0].weight.T)


def test_the_simulator():
    shardwise.spawn(train_on, RANKS, simulator.NAME)


@pytest.mark.skipif(torch.cuda.device_count() < RANKS, reason="needs a GPU for each rank")
def test_cuda():
    shardwise.spawn(train_on, RANKS, "cuda")


class Streams:
    """Stands for both streams, and logs what each is told to do."""

    def __init__(self, names):
        self.names, self.log, self.is_on_side = names, [], False

    def wait_stream(self, other):
        self.log.append("side waits")

    def __enter__(self):
        assert self.log.pop() == "side waits"  # or it could read shards and gradients that are not written yet
        self.is_on_side = True

    def __exit__(self, *_):
        self.is_on_side = False

    def record_event(self):
        return self.log[-1]

    def wait_event(self, event):
        self.log.append(f"wait for {event}")

    def logging(self, verb, method):
        def logged(group, *args, tag):
            assert self.is_on_side
            self.log.append(f"{verb} {self.names[tag]}")
            return method(group, *args, tag=tag)

        return logged


@on_ranks(RANKS, transport="gloo")
def test_the_order_of_work_on_streams(mesh):
    model = shard_layers(nn.Sequential(*(nn.Linear(5, 5) for _ in range(3))), mesh)
    energy(model, torch.randn(3, 5)).backward()  # the first forward learns the order
    streams = Streams({layer._unit.reduction.tag: name for layer, name in zip(model, "abc")})

    def log_computation(name):
        def hook(layer, inputs, output):
            streams.log.append(f"forward {name}")
            output.register_hook(lambda _: streams.log.append(f"backward {name}"))

        return hook

    for layer, name in zip(model, "abc"):
        layer.register_forward_hook(log_computation(name))
    with (
        mock.patch.object(background, "start", background._OnStream),
        mock.patch.object(background, "_side_stream", lambda device: streams),
        mock.patch.object(devices, "current_stream", lambda device: streams),
        mock.patch.object(devices, "on_stream", lambda stream, device: stream),
        mock.patch.object(Group, "all_gather_many", streams.logging("gather", Group.all_gather_many)),
        mock.patch.object(Group, "reduce_scatter_many", streams.logging("reduce", Group.reduce_scatter_many)),
    ):
        energy(model, torch.randn(3, 5)).backward()
    assert streams.log == [
        *("gather a", "wait for gather a", "gather b", "forward a"),
        *("wait for gather b", "gather c", "forward b"),
        *("wait for gather c", "forward c"),
        *("gather c", "wait for gather c", "gather b", "backward c", "reduce c"),
        *("wait for gather b", "gather a", "backward b", "reduce b", "wait for reduce c"),
        *("wait for gather a", "backward a", "reduce a", "wait for reduce b", "wait for reduce a"),
    ]
