import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwise
from shardwise import ColwiseParallel, RowwiseParallel
from shardwise.comm.job.faults import DisagreementError
from tests.models import zoo
from tests.models.compare import check_training, twins
from tests.oracle import check, kinds, same
from tests.overlap import at_any_size, events, spelled
from tests.ranks import on_accelerator, on_ranks

OVERLAPPED = "c c  c s0 c s1 c s2 c s3 w0 w1 w2 w3    c c  c c s4 c c w4"  # forward, and backward


class Gated(nn.Module):
    def __init__(self, width=6, inner=7):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(width, inner), nn.Linear(width, inner), nn.Linear(inner, width)

    def forward(self, x):
        x = x * 2
        return self.down(self.gate(x).tanh() * self.up(x))


def pair(mesh, *sizes):
    reference = Gated(*sizes).to(mesh.device)
    plan = {"gate": ColwiseParallel(), "up": ColwiseParallel(), "down": RowwiseParallel()}
    return shardwise.parallelize_module(copy.deepcopy(reference), mesh, plan), reference


def gradients(model, x, run=lambda model, x: model(x), **options):
    x = x.clone().requires_grad_()
    result, wanted = run(model, x), [x, *(each for each in model.parameters() if each.requires_grad)]
    return result, torch.autograd.grad(result.float().square().sum(), wanted, **options)


def order_and_values(mesh, shape, *sizes):
    (model, reference), x = pair(mesh, *sizes), torch.randn(shape).to(mesh.device)
    with events("mm", "addmm") as order:
        got = gradients(model, x)
    same(got, gradients(reference, x), atol=1e-3)
    return order


@on_ranks(2, transport=("shm", "gloo"))
def test_only_large_sums_over_a_wire_run_beside_the_products(mesh, transport):
    assert set(order_and_values(mesh, (3, 5, 6))) == {"compute"}
    expected = OVERLAPPED if transport == "gloo" else "c " * 9
    assert order_and_values(mesh, (2, 257, 256), 256, 7) == spelled(expected)


@on_accelerator(2)
def test_sums_run_on_a_side_stream(mesh):
    with at_any_size():
        assert order_and_values(mesh, (3, 5, 6)) == spelled(OVERLAPPED)


def twice(model, x):
    first = gradients(model, x, create_graph=True)[1]
    return torch.autograd.grad(sum(each.square().sum() for each in first), list(model.parameters()))


def recomputed(model, x):
    return gradients(model, x, lambda model, x: checkpoint(model, x, use_reentrant=False))


def reentrant(model, x):
    checkpoint(model, x.clone().requires_grad_(), use_reentrant=True).square().sum().backward()
    return [each.grad for each in model.parameters()]


def transformed(model, x):
    return torch.func.vmap(torch.func.grad(lambda x: model(x).square().sum()))(x), torch.func.jvp(model, (x,), (x,))


def compiled(model, x):
    return gradients(model, x, lambda model, x: torch.compile(model, backend="aot_eager", fullgraph=True)(x))


def frozen(model, x):
    model.gate.weight.requires_grad_(False), model.down.weight.requires_grad_(False)
    return gradients(model, x)


def without_a_graph(model, x):
    with torch.inference_mode():
        return model(x)


def written(model, x):
    """A hook changes the pending sum after its chunks have left."""
    model.down.register_forward_hook(lambda module, args, out: out.mul_(3), prepend=True)
    return gradients(model, x, lambda model, x: model(x).relu_())


def fewer_rows_than_chunks(model, x):
    return gradients(model, x[:1, :3])


def under_checked(model, x):
    with shardwise.checked():
        return gradients(model, x)


@pytest.mark.parametrize(
    "use",
    [
        twice,
        recomputed,
        reentrant,
        transformed,
        compiled,
        frozen,
        without_a_graph,
        written,
        fewer_rows_than_chunks,
        under_checked,
    ],
)
@on_ranks(2, transport="gloo")
def test_results_are_those_of_one_process(mesh, use):
    (model, reference), x = pair(mesh), torch.randn(3, 5, 6)
    with at_any_size():
        same(use(model, x), use(reference, x), atol=1e-3)


@on_ranks(2, transport="gloo")
def test_one_compilation_still_serves_all_sizes(mesh):
    (model, reference), graphs = pair(mesh), []
    torch.compiler.reset()
    run = torch.compile(
        model, backend=lambda graph, inputs: graphs.append(graph) or graph, fullgraph=True, dynamic=True
    )
    with at_any_size():
        for x in (torch.randn(3, 5, 6), torch.randn(4, 9, 6)):
            same(gradients(model, x, lambda model, x: run(x)), gradients(reference, x), atol=1e-3)
    assert len(graphs) == 1


@on_ranks(2, transport="gloo")
def test_autocast_keeps_the_dtypes(mesh):
    (model, reference), x = pair(mesh), torch.randn(3, 5, 6)
    run = torch.autocast("cpu")(lambda model, x: model(x))
    with at_any_size():
        got = gradients(model, x, run)
    same(got, gradients(reference, x, run), rtol=0.05, atol=0.1)


@on_ranks(2, transport="gloo")
def test_any_layouts_and_empty_shards(mesh):
    with at_any_size():
        for out in (1, 5):
            operands = [torch.randn(shape, requires_grad=True) for shape in ((2, 3, 4), (out, 4), (out,))]
            check(mesh, lambda x, weight, bias: F.linear(x * 2, weight, bias), *operands, most=20)


@on_ranks(2, transport="gloo")
def test_recomputation_skips_the_last_product_and_its_sum(mesh):
    (model, _), x = pair(mesh), torch.randn(3, 5, 6, requires_grad=True)
    with at_any_size(), shardwise.trace():
        loss = checkpoint(model, x, use_reentrant=False).sum()
        with shardwise.trace() as record:
            loss.backward()
    assert kinds(record) == ["all_reduce"]
    assert (record.collectives[0].module, record.collectives[0].backward) == ("gate", True)


@pytest.mark.parametrize("options", [{"activation_checkpointing": "selective"}, {"sequence_parallel": True}])
@on_ranks(2, names=("tp",), transport="gloo")
def test_a_llama_trains(mesh, options):
    with at_any_size():
        check_training(*twins(zoo.build("llama"), mesh, **options), [zoo.batch("llama") for _ in range(2)])


@on_ranks(2, transport="gloo")
def test_ranks_that_diverge_are_found_in_the_chunks(mesh):
    model, _ = pair(mesh)
    with at_any_size(), pytest.raises(DisagreementError):
        model(torch.full((3, 5, 6), float(mesh.rank)))


@pytest.mark.parametrize("inference", [False, True])
@on_ranks(2, transport="gloo")
def test_a_write_to_the_product_outdates_its_started_sum(mesh, inference):
    def steer(module, args, out):
        (out if inference else out.data).mul_(2)

    reference, x = Gated(), torch.randn(3, 5, 6)
    reference.down.register_forward_hook(steer)
    plan = {"gate": ColwiseParallel(), "up": ColwiseParallel(), "down": RowwiseParallel()}
    with at_any_size():
        model = shardwise.parallelize_module(copy.deepcopy(reference), mesh, plan)
        with torch.inference_mode(inference):
            same(model(x), reference(x))


@on_ranks(2, transport="gloo")
def test_one_rank_alone_may_have_hooks_from_before_the_styles(mesh):
    reference, x, shapes = Gated(), torch.randn(3, 5, 6), []
    model, plan = copy.deepcopy(reference), {"gate": ColwiseParallel(), "up": ColwiseParallel()}
    for layer in model.children() if mesh.rank == 0 else ():
        layer.register_forward_hook(lambda module, args, out: shapes.append(out.shape))
    with at_any_size():
        shardwise.parallelize_module(model, mesh, plan | {"down": RowwiseParallel()})
        same(gradients(model, x), gradients(reference, x))
    assert len(shapes) == (3 if mesh.rank == 0 else 0)
