"""`batch_layout` and `whole_batches`."""

import copy
import gc

import pytest
import torch
from torch import nn

import shardwise
from shardwise import ColwiseParallel, DTensor, RowwiseParallel, fully_shard, parallelize_module
from shardwise.base.errors import ShardwiseError
from shardwise.models.data.batches import batch_layout, whole_batches
from tests.models import zoo
from tests.models.compare import check_generation
from tests.ranks import on_ranks


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(3, 4)
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4)) for _ in range(2))
        self.scale = nn.Parameter(torch.ones(4))

    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = x + layer(x)
        return (x * self.scale).square().mean()


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def styled(model, mesh, **options):
    plan = {"layers.*.0": ColwiseParallel(**options), "layers.*.2": RowwiseParallel()}
    return parallelize_module(model, mesh["tp"], plan)


def sharded(model, mesh, **options):
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def assert_same_gradients(model, reference):
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(whole(ours.grad), theirs.grad)


@pytest.mark.parametrize("kind", ["dp", "hybrid", "dp+tp", "tp", "parallelize"])
@on_ranks(2, 2)
def test_training_goes_on_across_the_block(mesh, kind):
    reference = Net()
    model = copy.deepcopy(reference)
    if kind == "parallelize":
        shardwise.parallelize(model, mesh, example_inputs=torch.ones(2, 3))
    if "tp" in kind:
        styled(model, mesh)
    if kind in ("dp", "hybrid", "dp+tp"):
        sharded(model, mesh if kind == "hybrid" else mesh["dp"])
    layout = batch_layout(nn.ModuleDict({"wrapped": model}))
    shape, axes = {"dp": ((2,), (0,)), "hybrid": ((2, 2), (0, 1)), "tp": ((2,), ())}.get(kind, ((2, 2), (0,)))
    assert (tuple(layout.mesh.shape), layout.axes, layout.dim) == (shape, axes, 0)
    optimizers = [torch.optim.Adam(m.parameters(), 0.01) for m in (model, reference)]

    def step(x, own):
        loss, expected = model(own), reference(x)
        loss.backward()
        expected.backward()
        assert_same_gradients(model, reference)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return whole(loss), expected

    before = [(p, p.to_local().data_ptr()) for p in model.parameters() if isinstance(p, DTensor)], set(vars(model))
    for rows in (5, 1):
        with whole_batches(model), whole_batches(model):
            x = torch.randn(rows, 3)
            torch.testing.assert_close(*step(x, x))
            assert batch_layout(model) == layout
        x = torch.randn(4, 3)
        parts = {"dp": 2, "dp+tp": 2, "hybrid": 4}.get(kind, 1)
        step(x, x.chunk(parts)[mesh.get_rank() * parts // 4])
    assert all(p.to_local().data_ptr() == address for p, address in before[0]) and set(vars(model)) == before[1]


@on_ranks(2)
def test_gradients_accumulate_across_the_block(mesh):
    reference, (x, y) = Net(), torch.randn(2, 4, 3)
    model = sharded(copy.deepcopy(reference), mesh)
    model.set_requires_gradient_sync(False)
    model(x.chunk(2)[mesh.get_rank()]).backward()
    model.set_requires_gradient_sync(True)
    with whole_batches(model):
        loss = model(y)
    loss.backward()
    (reference(x) + reference(y)).backward()
    assert_same_gradients(model, reference)


@on_ranks(2)
def test_a_block_that_is_never_left_with_ignored_parameters(mesh):
    reference, x = Net(), torch.randn(3, 3)
    model = copy.deepcopy(reference)
    sharded(model, mesh, ignored_params=[model.scale]).set_gradient_divide_factor(7)
    with whole_batches(model):
        whole_batches(model).__enter__()
    gc.collect()
    model(x).backward()
    reference(x).backward()
    assert_same_gradients(model, reference)


@on_ranks(2, names=("dp",))
def test_calls_inside_leave_the_comparisons_for_later(mesh):
    model = shardwise.parallelize(Net(), mesh)
    with whole_batches(model):
        for _ in range(4):
            model(torch.ones(2, 3))
    with pytest.raises(ShardwiseError, match=r"shardwise\.adapt.*distribute_loader"):
        model(torch.ones(2, 3) * mesh.get_rank())


@on_ranks(2, 2)
def test_local_outputs_are_refused(mesh):
    model = sharded(styled(Net(), mesh, use_local_output=True), mesh["dp"])
    with pytest.raises(ShardwiseError, match=r"layers\.0\.0.*use_local_output"), whole_batches(model):
        pass


def test_a_plain_model_has_no_layout():
    model = Net()
    with whole_batches(model):
        assert batch_layout(model) is None and "forward" not in vars(model)


@pytest.mark.parametrize("wrapper", ["peft", pytest.param("compile", marks=pytest.mark.slow), "class"])
@on_ranks(2)
def test_through_a_wrapper(mesh, wrapper):
    import peft

    def wrapped(model, distribute):
        if wrapper == "class":
            return shardwise.FullyShardedDataParallel(model, device_mesh=mesh) if distribute else model
        for part in (*model.model.layers, model) if distribute else ():
            fully_shard(part, mesh=mesh)
        if wrapper == "compile":
            return torch.compile(model, backend="eager") if distribute else model
        torch.manual_seed(1)
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], init_lora_weights=False)
        return peft.get_peft_model(model, config)

    plain, batch = zoo.build("llama", num_hidden_layers=1), zoo.batch("llama")
    model, reference = wrapped(copy.deepcopy(plain), True), wrapped(plain, False)
    assert batch_layout(model) == (mesh, (0,), 0)
    with whole_batches(model):
        model(**batch).loss.backward()
        check_generation(model, reference, {"input_ids": batch["input_ids"]})
    reference(**batch).loss.backward()
    assert_same_gradients(model, reference)
