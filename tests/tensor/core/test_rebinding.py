"""Reshapes in place, `detach_`, and assignments to `.data` and `.grad`."""

import copy
import gc
import itertools
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import shardwise
from shardwise import Partial, Replicate, Shard, ShardwiseError
from shardwise.tensor.core.ties import TieWarning
from tests.oracle import layouts, place, same
from tests.ranks import on_accelerator, on_ranks


def both(mesh, program, *tensors):
    """Runs `program` on plain tensors, and on distributed ones. Each tensor comes with its placement."""
    want = program(*(x.detach().clone().requires_grad_(x.requires_grad) for x, _ in tensors))
    same(program(*(place(x, mesh, placement) for x, placement in tensors)), want)


def reshaped_without_grad(w):
    y = w * 2
    y.retain_grad()
    with torch.no_grad():
        y.unsqueeze_(0)
    y.mul_(3)
    (y.square().sum() + w.sum()).backward()
    return y, y.grad, w.grad


def reshaped_before_it_has_a_graph(w):
    y = torch.ones_like(w)
    with torch.no_grad():
        y.t_()
    y.mul_(w.t()).square().sum().backward()
    return y, w.grad


def reshaped_leaf(w):
    w.square().sum().backward()
    with torch.no_grad():
        w.t_()
    kept = w.grad.clone()
    w.grad = None
    w.cumsum(0).square().sum().backward()
    return w, kept, w.grad


def detached_leaf(w):
    w.t().square().sum().backward()
    w.detach_()
    return w.grad, w.requires_grad


def detached_with_a_view(w):
    y = w * 2
    view = y.t()
    y.square().sum().backward()
    y.detach_().mul_(w)
    view.sum().backward()
    return w.grad


@pytest.mark.parametrize(
    "program",
    [reshaped_without_grad, reshaped_before_it_has_a_graph, reshaped_leaf, detached_leaf, detached_with_a_view],
)
@on_ranks(2)
def test_graphs_and_gradients_stay(mesh, program):
    for shape in [(4, 3), (1, 3), (2, 2)]:
        w = torch.randn(shape, requires_grad=True)
        for (placement,) in layouts(w, mesh):
            both(mesh, program, (w, placement))


@on_ranks(2)
def test_reshapes_in_place_that_would_spoil_a_gradient_raise(mesh):
    w = place(torch.randn(2, 2, requires_grad=True), mesh, Shard(0))
    with pytest.raises(ShardwiseError, match="leaf Variable"):
        w.t_()
    y = w * 2
    with torch.no_grad(), pytest.raises(ShardwiseError, match="behind the back"):
        y.t_()
    w.sum().backward()
    with torch.no_grad():
        w.unsqueeze_(0)
    with pytest.raises(ShardwiseError, match="reshaped in place"):
        y.sum().backward()
    with pytest.raises(ShardwiseError, match="grad to None"):
        w.sum().backward()
    same(w.grad, torch.ones(2, 2))


def flat_buffers(flat, gradients, a, b):
    for parameter, start in ((a, 0), (b, 12)):
        parameter.data = flat[start : start + parameter.numel()].view(parameter.shape)
        parameter.grad = gradients[start : start + parameter.numel()].view(parameter.shape)
    seen = []
    for _ in range(2):
        gradients.zero_()
        (a @ b).square().sum().backward()
        flat.sub_(gradients, alpha=0.01)
        with torch.no_grad():
            a.mul_(0.5)
            b.grad.neg_()
        seen += [x.detach().clone() for x in (a, b, flat, gradients)]
    return seen


@on_ranks(2)
def test_a_flat_buffer_shares_memory_with_its_parts(mesh):
    flat, a, b = torch.randn(16), torch.randn(3, 4, requires_grad=True), torch.randn(4, 1, requires_grad=True)
    for whole in (Shard(0), Replicate()):
        for part in (Shard(0), Shard(1), Replicate()):
            both(mesh, flat_buffers, (flat, whole), (flat, whole), (a, part), (b, part))


def assigned_whole(w, data, gradient):
    w.data, w.grad = data, gradient
    data.add_(1)
    before = gradient.sin()
    w.square().sum().backward()
    after = gradient.sin()
    w.grad.mul_(2)
    w.data.neg_()
    return w, w.grad, data, gradient, before, after


@on_ranks(2)
def test_a_value_in_another_layout_stays_tied(mesh):
    for rows in (1, 3):
        w, value = torch.randn(rows, 4, requires_grad=True), torch.randn(rows, 4)
        for placement in (Replicate(), Shard(1), Partial()):
            both(mesh, assigned_whole, (w, Shard(0)), (value, placement), (value, placement))


@on_ranks(2)
def test_an_assigned_temporary_costs_nothing_later(mesh):
    w = place(torch.randn(1, 4, requires_grad=True), mesh, Shard(0))
    w.data, w.grad = (place(torch.ones(1, 4), mesh, Replicate()) for _ in range(2))
    assert w.placements == w.grad.placements == (Shard(0),)
    with shardwise.trace() as trace:
        torch.optim.SGD([w], 0.5).step()
    assert not trace.collectives
    same([w, nn.utils.clip_grad_norm_(w, 10.0)], [torch.full((1, 4), 0.5), torch.tensor(2.0)])


def view_of_a_gradients_data(w):
    w.square().sum().backward()
    view = w.grad.data.view(3, 4)
    w.square().sum().backward()
    return view


@on_ranks(2)
def test_a_view_of_a_gradients_data_follows_backward(mesh):
    both(mesh, view_of_a_gradients_data, (torch.randn(12, requires_grad=True), Shard(0)))


@on_ranks(2)
def test_parts_of_a_flat_buffer_can_be_filled_together(mesh):
    layer = shardwise.distribute_module(nn.Linear(4, 3), mesh)
    flat = place(torch.zeros(15), mesh, Shard(0))
    nn.utils.vector_to_parameters(flat, layer.parameters())
    shardwise.transfer({"weight": torch.ones(3, 4), "bias": torch.full((3,), 2.0)}, layer.state_dict())
    same(flat, torch.tensor([1.0] * 12 + [2.0] * 3))


@on_ranks(2)
def test_fully_shard_gathers_what_a_flat_buffer_holds(mesh):
    layer, flat = shardwise.fully_shard(nn.Linear(4, 3), mesh=mesh), place(torch.ones(15), mesh, Shard(0))
    nn.utils.vector_to_parameters(flat, layer.parameters())
    flat.mul_(2)
    same(layer(torch.ones(1, 4)), torch.full((1, 3), 10.0))


def with_plain(mesh, program, *placements):
    """`program(w, a plain tensor)`, against one process."""
    warnings.simplefilter("ignore", TieWarning)
    w, plain = torch.randn(3, 4, requires_grad=True), torch.randn(3, 4)
    for placement in placements:
        got = program(place(w, mesh, placement), plain.to(mesh.device, copy=True))
        same([x.cpu() for x in got], list(program(w.detach().clone().requires_grad_(), plain.clone())))


def plain_data_and_gradient(w, plain):
    return assigned_whole(w, plain, plain * 2)


def written_and_dropped(w, plain):
    temporary = plain.clone()
    w.data = temporary
    row = w.detach()[2]
    temporary.data.mul_(3)  # which no version counter sees
    del temporary
    return row * 1, w


def parts_of_a_plain_buffer(w, plain):
    other, flat = w.detach().clone(), torch.cat([plain, plain * 2]).flatten()
    nn.utils.vector_to_parameters(flat, [w, other])
    flat.add_(1)
    with torch.no_grad():
        torch._foreach_mul_([w, other], 3)
        w[1:].neg_()
    return w, other, flat


def views_in_the_shape_of_a_dtensor(w, plain):
    flat, gradients = plain.flatten(), plain.flatten() * 2
    nn.utils.vector_to_parameters(flat, [w])
    w.grad = gradients.view_as(w)
    flat.data.add_(1)  # which no version counter sees
    gradients.data.neg_()
    w.square().sum().backward()
    return w, w.grad, gradients


def one_plain_tensor_twice(w, plain):
    other = w.detach().clone()
    w.data = other.data = plain.clone()
    other.add_(1)
    return w, other


PLAIN = [
    plain_data_and_gradient,
    written_and_dropped,
    parts_of_a_plain_buffer,
    views_in_the_shape_of_a_dtensor,
    one_plain_tensor_twice,
]


@pytest.mark.parametrize("program", PLAIN)
@on_ranks(2)
def test_a_plain_value_stays_tied(mesh, program):
    with_plain(mesh, program, Shard(0), Shard(1), Replicate(), Partial())


@on_accelerator(2)
def test_so_it_does_on_an_accelerator(mesh):
    for program in PLAIN:
        with_plain(mesh, program, Shard(0))


@on_ranks(2)
def test_a_tie_ends_with_the_plain_tensor(mesh):
    weights = [place(torch.ones(4, 2, requires_grad=True), mesh, Shard(0)) for _ in range(3)]
    storages = []
    for w in weights:
        w.data, w.grad = plain = torch.zeros(4, 2), torch.ones(4, 2)
        storages.append(weakref.ref(plain[0].untyped_storage()))
    assert storages[0]() is None
    del plain
    with shardwise.trace() as trace:
        nn.utils.clip_grad_value_(weights, 0.5)
        torch.optim.SGD(weights, 1.0, foreach=True).step()
    assert not trace.collectives and not any(storage() for storage in storages)
    same(weights, [torch.full((4, 2), -0.5)] * 3)


@on_ranks(2)
def test_a_dropped_vector_of_parameters_costs_nothing_later(mesh):
    weights = [place(torch.ones(4, 2, requires_grad=True), mesh, Shard(0)) for _ in range(2)]
    nn.utils.vector_to_parameters(torch.arange(16.0), weights)
    with shardwise.trace() as trace, torch.no_grad():
        for w in weights:
            w.neg_()
    assert not trace.collectives
    same(weights, list(-torch.arange(16.0).view(2, 4, 2)))


# Each takes an array of 4 x 2 floats.
BORROWERS = {
    "from_numpy": torch.from_numpy,
    "as_tensor": torch.as_tensor,
    "a view of a view": lambda array: torch.from_numpy(array.T[:]).t(),
    "frombuffer": lambda array: torch.frombuffer(array, dtype=torch.float32).view(4, 2),
    "a memoryview": lambda array: torch.from_numpy(np.frombuffer(array.data, np.float32).reshape(4, 2)),
    "there and back": lambda array: torch.from_numpy(torch.from_numpy(array).numpy()),
    "from_dlpack": torch.from_dlpack,
}


@on_ranks(2)
def test_an_array_that_the_program_holds_stays_tied(mesh):
    warnings.simplefilter("ignore", TieWarning)
    for name, borrow in BORROWERS.items():
        w, array = place(torch.zeros(4, 2), mesh, Shard(0)), np.ones((4, 2), np.float32)
        w.data = borrow(array)
        w.mul_(2)
        assert array.sum() == 16, name
        array[3] = 5
        assert w.sum().item() == 22, name
        array[0] = 0
        del array
        with shardwise.trace() as trace:
            w.neg_()
        assert w.sum().item() == -18 and bool(trace.collectives) == (name == "from_dlpack"), name


@on_ranks(2)
def test_two_tensors_on_one_array_stay_tied(mesh):
    warnings.simplefilter("ignore", TieWarning)
    (a, b), array = (place(torch.zeros(4), mesh, Shard(0)) for _ in range(2)), np.ones(6, np.float32)
    a.data, b.data = torch.from_numpy(array[:4]), torch.from_numpy(array[2:])
    del array
    a.add_(1)
    assert b.tolist() == [2, 2, 1, 1]


@on_ranks(2)
def test_what_a_loader_drops_is_freed_and_costs_nothing(mesh, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    path, values = tmp_path / f"{mesh.rank}.npy", torch.arange(8.0).view(4, 2)

    def columns():
        array = np.tile(values.numpy(), 3)
        return [torch.from_numpy(part) for part in np.split(array, 3, axis=1)]

    def own_file(name):
        return tmp_path / f"{name} {mesh.rank}"

    np.save(path, values.numpy())
    torch.save(values, own_file("pickle"))
    safetensors.save_file({"w": values}, own_file("safetensors"))
    loaders = [
        columns,
        lambda: [torch.from_numpy(np.load(path, mmap_mode=mode)) for mode in (None, "r")],
        lambda: [torch.load(own_file("pickle"), mmap=mmap) for mmap in (False, True)],
        lambda: [safetensors.load_file(own_file("safetensors"))["w"]],
        lambda: [safetensors.load(own_file("safetensors").read_bytes())["w"]],
    ]
    warnings.filterwarnings("ignore", ".*not writable")
    for index, load in enumerate(loaders):
        loaded = load()
        weights = [place(torch.zeros(4, 2), mesh, Shard(0)) for _ in loaded]
        storages = [weakref.ref(x.untyped_storage()) for x in loaded]
        for w in weights:
            w.data = loaded.pop()
        with shardwise.trace() as trace:
            torch._foreach_mul_(weights, 2)
        assert not trace.collectives and not any(storage() for storage in storages), index
        same(weights, [values * 2] * len(weights))


SHARDING = {
    "fully_shard": lambda model, mesh: shardwise.fully_shard(model, mesh=mesh),
    "parallelize_module": lambda model, mesh: shardwise.parallelize_module(
        model, mesh, {"0": shardwise.ColwiseParallel(), "2": shardwise.RowwiseParallel()}
    ),
    "distribute_module": shardwise.distribute_module,
}


@pytest.mark.parametrize("name", SHARDING)
@on_ranks(2)
def test_a_model_that_is_sharded_in_inference_mode_runs_and_trains(mesh, name):
    reference, x = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)), torch.randn(5, 3)
    model = copy.deepcopy(reference)
    with torch.inference_mode():
        same(SHARDING[name](model, mesh)(x), reference(x))
        same(SHARDING[name](copy.deepcopy(reference), mesh)(x), reference(x))  # whose weights are inference tensors
    for each in (model, reference):
        each(x).square().sum().backward()
        torch.optim.SGD(each.parameters(), 0.1).step()
    same(list(model.parameters()), list(reference.parameters()))


@on_ranks(2)
def test_one_rank_may_keep_the_plain_tensor_alone(mesh):
    w, plain = place(torch.ones(4), mesh, Shard(0)), torch.zeros(4)
    w.data = plain
    plain = None if mesh.rank else plain
    with pytest.warns(TieWarning, match="clone"):
        w.add_(2)
    assert mesh.rank or plain.tolist() == [2] * 4


@on_ranks(2)
def test_writes_that_one_plain_tensor_cannot_hold_raise(mesh):
    warnings.simplefilter("ignore", TieWarning)
    a, b = (place(torch.ones(4), mesh, Shard(0)) for _ in range(2))
    a.data = b.data = torch.ones(4)
    with pytest.raises(ShardwiseError, match="same plain tensor"):
        torch._foreach_mul_([a, b], 2)
    a.data = plain = torch.ones(1).expand(4)
    with pytest.raises(ShardwiseError, match="expanded"):
        a.add_(1)
    assert plain.tolist() == [1] * 4


@on_ranks(2)
def test_fully_shard_computes_with_what_a_plain_buffer_holds(mesh):
    layer, flat = shardwise.fully_shard(nn.Linear(4, 3), mesh=mesh, reshard_after_forward=False), torch.ones(15)
    nn.utils.vector_to_parameters(flat, layer.parameters())
    with torch.no_grad():
        for value in (5.0, 10.0):
            same(layer(torch.ones(1, 4)), torch.full((1, 3), value))
            flat[:].mul_(2)


@on_ranks(2)
def test_expanded_values_and_those_on_other_meshes_stay_tied(mesh):
    w, row = place(torch.zeros(2, 4), mesh, Shard(0)), place(torch.ones(4), mesh, Shard(0))
    w.data = row.expand(2, 4)
    row.mul_(2)
    same(w, torch.full((2, 4), 2.0))
    w = place(torch.zeros(2, 4), mesh, Shard(0))
    w.data = other = place(torch.ones(2, 4), shardwise.DeviceMesh("cpu", [1, 0]), Shard(1))
    other.mul_(torch.arange(4))
    w.add_(1)
    same([w, other], [torch.arange(1.0, 5).expand(2, 4)] * 2)


@on_ranks(2)
def test_a_value_on_other_ranks_refuses_writes_while_both_are_held(mesh):
    w = place(torch.zeros(4), mesh, Shard(0))
    other = place(torch.ones(4), shardwise.DeviceMesh("cpu", [1]), Shard(0))
    w.data = other.clone()
    same(w.add_(1), torch.full((4,), 2.0))
    w.data = other
    for written in (w, other):
        with pytest.raises(ShardwiseError, match="cannot reach"):
            written.add_(1)
    w.data = other.clone()
    other.add_(1)


@on_ranks(2)
def test_an_operator_with_nothing_to_do_returns_its_operand(mesh):
    x = place(torch.randn(3, 2, requires_grad=True), mesh, Shard(0))
    for _ in range(2):
        assert all(y is x for y in (+x, x.real, x.flatten(1), x.resolve_conj(), x.resolve_neg()))
    assert x.flatten() is not x
    z = torch.randn(3, dtype=torch.cfloat)
    for program in (lambda z: z.conj().resolve_conj().zero_(), lambda z: z.conj().imag.resolve_neg().add_(1)):
        both(mesh, lambda z, program=program: (program(z), z), (z, Shard(0)))


def twice_written(x, y, *others):
    y.add_(1)
    before = x.clone()
    x.mul_(2)
    return before, x, y, *others


SHARING = {
    "set_": lambda x, y: twice_written(x.set_(y.view(4, 3)), y),
    "set_ to another shape": lambda x, y: twice_written(x.set_(y.view(3, 4)), y),
    "resize_": lambda x, y: twice_written(y[2:9], y.resize_(3, 3)),
    "copy": lambda x, y: twice_written(copy.copy(y.view(3, 4)), y),
    "deepcopy": lambda x, y: twice_written(*copy.deepcopy([y.view(3, 4), y, y[1:], y.view(3, 4).t()[1]]), y),
    "deepcopy of a view alone": lambda x, y: twice_written(copy.deepcopy(y.view(3, 4)), y),
}


@pytest.mark.parametrize("name", SHARING)
@on_ranks(2)
def test_other_ways_to_share_memory(mesh, name):
    both(mesh, SHARING[name], (torch.zeros(4, 3), Shard(1)), (torch.arange(12.0), Shard(0)))


@on_ranks(2)
def test_set_keeps_the_graph(mesh):
    def program(w):
        kept = w * 2
        with torch.no_grad():
            kept.set_(kept * 5)
        return torch.autograd.grad((kept * kept).sum(), w)

    both(mesh, program, (torch.randn(3, 2, requires_grad=True), Shard(0)))
    with pytest.raises(ShardwiseError, match="full_tensor"):
        torch.ones(1).set_(place(torch.ones(4), mesh, Shard(0)))


@on_ranks(2)
def test_a_load_into_both_sides_of_a_tie_raises(mesh, tmp_path):
    shardwise.save({"w": torch.ones(4), "plain": torch.zeros(4)}, tmp_path)
    w = place(torch.ones(4), mesh, Shard(0))
    w.data = plain = torch.zeros(4)
    with pytest.raises(ShardwiseError, match="only one of them"):
        shardwise.load({"w": w, "plain": plain}, tmp_path)


@on_ranks(2)
def test_a_tensor_that_has_grown_refuses_writes_while_an_earlier_view_is_held(mesh):
    x = place(torch.ones(4), mesh, Shard(0))
    view = x[1:]
    x.resize_(6)
    for written in (x, view):
        with pytest.raises(ShardwiseError, match="resize_"):
            written.zero_()
    del view, written
    gc.collect()
    same(x.fill_(2), torch.full((6,), 2.0))
    same(place(torch.ones(4), mesh, Shard(0)).resize_(5).fill_(3), torch.full((5,), 3.0))


@on_ranks(2)
def test_the_data_of_an_assigned_gradient_is_that_of_the_assigned_tensor(mesh):
    def program(x, given, other):
        old = given[:] if has_view else given.clone()
        x.requires_grad_().grad = given
        x.grad.data = other
        x.square().sum().backward()
        after_backward = [y.clone() for y in (x.grad, given, other)]
        given.add_(1)
        return after_backward, x.grad, given, other, old

    values, kinds = torch.randn(3, 4, 4), [Shard(0), Replicate(), Shard(1), None]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", TieWarning)
        for has_view, *placements in itertools.product((False, True), kinds[:2], kinds, kinds):  # noqa: B007
            placed = [x.clone() if p is None else place(x.clone(), mesh, p) for x, p in zip(values, placements)]
            same(program(*placed), program(*(x.clone() for x in values)))


def gradient_of_another(w, other):
    w.square().sum().backward()
    other.grad = w.grad
    w.sin().sum().backward()
    accumulated = other.grad.clone()
    other.grad.zero_()
    w.cos().sum().backward()
    other.exp().sum().backward()
    return accumulated, w.grad, other.grad


@on_ranks(2)
def test_two_leaves_in_different_layouts_share_a_gradient(mesh):
    w, other = (torch.randn(3, 4, requires_grad=True) for _ in range(2))
    for first, second in itertools.permutations((Shard(0), Shard(1), Replicate()), 2):
        both(mesh, gradient_of_another, (w, first), (other, second))
