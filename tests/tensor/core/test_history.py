"""Histories are equal on all ranks of a correct program, and differ where the ranks have computed different things."""

import copy
import inspect
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import func, nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import shardwise
from shardwise import DTensor, Partial, Replicate, Shard
from shardwise.tensor.core import history
from shardwise.tensor.dispatch import plan_cache
from tests.ranks import on_ranks


def is_agreed(x):
    heard = x.device_mesh.everyone.exchange(str(history.claims(x)).encode())
    return len(set(heard)) == 1


def sharded(mesh, rows=5):
    return shardwise.distribute_tensor(torch.arange(rows * 4.0).view(rows, 4), mesh, [Shard(0)])


def stepped(x, lr=0.1, **options):
    weight = nn.Parameter(x)
    weight.square().sum().backward()
    torch.optim.AdamW([weight], lr, **options).step()
    return weight


def gradient(x, passes=1, scale=1.0, plain=False):
    weight = nn.Parameter(x)
    for _ in range(passes):
        y = weight * 2
        ((y.full_tensor() if plain else y).sum() * scale).backward()
    return weight.grad


def written_through(view, x, value):
    view(x).add_(value)
    return x


def hooked(x, scale):
    weight = nn.Parameter(x)
    weight.register_hook(lambda gradient: gradient * scale)
    weight.sum().backward()
    return weight.grad


class ScalesGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.scale, None


def through_a_function(x, scale):
    weight = nn.Parameter(x)
    ScalesGradient.apply(weight, scale).sum().backward()
    return weight.grad


def one_of_two_gradients(x, index):
    a, b = nn.Parameter(x + 1), nn.Parameter(x + 2)
    return torch.autograd.grad((a * b).sum(), [a, b])[index]


def one_of_two_retained(x, index):
    a = nn.Parameter(x) * 2
    b = a * 3
    a.retain_grad(), b.retain_grad()
    b.sum().backward()
    return (a, b)[index].grad


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True)


def with_a_branch(x, is_cut, join=torch.add, then=lambda y: y):
    weight = nn.Parameter(x)
    branch = weight.sin()
    then(join(weight * 2, (branch.detach() if is_cut else branch).cos())).sum().backward()
    return weight.grad


def written_into(y, branch):
    y[:, :2] += branch[:, :2]
    return y


def edited_after_a_use(x, rank):
    weight = nn.Parameter(torch.ones(6000, 4))
    with torch.no_grad():
        F.linear(x, weight)
        weight[0, 1] += rank
        return F.linear(x, weight)


def after_other_numbers(function, numbers):
    """Dynamo makes an input of a number once it has seen two."""
    function = compiled(function)
    return [function(number) for number in numbers][-1]


def all_reduced(x):
    dist.all_reduce(x)
    return x


def transferred(x):
    target = torch.empty_like(x)
    shardwise.transfer({"x": x}, {"x": target})
    return target


def orthogonalized(x, **options):
    weight = nn.Parameter(x)
    weight.square().sum().backward()
    torch.optim.Muon([weight], **options).step()
    return weight


def loaded_momentum(x, rank):
    weight = nn.Parameter(x)
    optimizer = torch.optim.SGD([weight], momentum=0.5)
    state = {0: {"momentum_buffer": torch.full((5, 4), float(rank))}}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    return optimizer.state[weight]["momentum_buffer"]


def one_of_two_equal_leaves(x, index):
    a, b = (torch.zeros_like(x).requires_grad_() for _ in "ab")
    (a + 2 * b).sum().backward()
    return (a, b)[index].grad


class Scales(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        return x * scale


shardwise.register_rule(Scales, "ab->ab")


def own_copy(mesh, value, placements):
    return shardwise.distribute_tensor(torch.full((4, 4), float(value)), mesh, placements, src_data_rank=None)


class Image(torch.Tensor):
    pass


def own(rank):
    return torch.full((5, 4), 1.0 + rank)


COLUMNS = torch.arange(4).expand(5, 4)


def product(sparse, x):
    return torch.mm(sparse, x.t())


def along(x, tangent):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(x * forward_ad.make_dual(own(0), tangent)).tangent


def gradient_for_labels(x, labels, batched=lambda f: f):
    return func.grad(lambda w: (batched(lambda row: (w * row).full_tensor())(torch.ones(5, 4)) * labels).sum())(x)


# Each takes a tensor and the rank, and makes no collective that the difference would reach.
MISTAKES = {
    "an operator": lambda x, rank: x.sin() if rank else x.cos(),
    "a float": lambda x, rank: x * (1.5 + rank),
    "minus one or two": lambda x, rank: x * -(1.0 + rank),
    "a symmetric range": lambda x, rank: x.uniform_(-1.0 - rank, 1.0 + rank),
    "floats with one sum": lambda x, rank: x.clamp(2.0 + rank, 6.0 - rank),
    "a pickled mistake": lambda x, rank: pickle.loads(pickle.dumps(x + rank)),
    "the target of another transfer": lambda x, rank: [transferred(x + i) for i in range(2)][rank],
    "a zero": lambda x, rank: x * (rank * 1.0),
    "an int": lambda x, rank: x + rank,
    "a keyword": lambda x, rank: torch.add(x, x, alpha=2.0 + rank),
    "the order of operators": lambda x, rank: x * 2 + 1 if rank else (x + 1) * 2,
    "the order of operands": lambda x, rank: x - x.sin() if rank else x.sin() - x,
    "a slice": lambda x, rank: x[:, rank : rank + 2],
    "one of several results": lambda x, rank: x.chunk(2, 1)[rank % 2],
    "a plain operand": lambda x, rank: x + torch.full((4,), float(rank)),
    "a plain operand of a subclass": lambda x, rank: x * own(rank).as_subclass(Image),
    "a plain operand under grad": lambda x, rank: func.grad(lambda w: (w * own(rank)).sum())(x),
    "plain samples under vmap": lambda x, rank: func.vmap(lambda row: x * row)(own(rank)),
    "a plain tangent under jvp": lambda x, rank: func.jvp(lambda y: x * y, (own(0),), (own(rank),))[1],
    "a plain tangent of forward_ad": lambda x, rank: along(x, own(rank)),
    "a plain tangent under jvp of grad": lambda x, rank: func.jvp(
        lambda y: func.grad(lambda w: (w * y).sum())(x), (own(0),), (own(rank),)
    )[1],
    "a plain tensor that is masked": lambda x, rank: own(rank).masked_fill(x > 3, 0),
    "a plain tensor that is partly overwritten": lambda x, rank: own(rank).scatter(1, COLUMNS[:, :2], x[:, :2]),
    "a plain tensor and a long source": lambda x, rank: own(rank).scatter(1, COLUMNS[:, :2], x),
    "a plain tensor under a mask": lambda x, rank: own(rank).masked_scatter(
        COLUMNS > 1, x.redistribute(placements=[Replicate()])
    ),
    "a plain tensor that is added to": lambda x, rank: own(rank).index_put((torch.arange(5),), x, accumulate=True),
    "a plain gradient under grad": lambda x, rank: gradient_for_labels(x, own(rank)),
    "a plain gradient under grad of vmap": lambda x, rank: gradient_for_labels(x, own(rank), func.vmap),
    "a plain conjugate": lambda x, rank: x * [z := torch.full((4,), 1j), z.conj()][rank],
    "sparse values": lambda x, rank: product(own(rank).to_sparse(), x),
    "sparse indices": lambda x, rank: product(torch.eye(5, 4).roll(rank, 1).to_sparse(), x),
    "sparse rows": lambda x, rank: product(own(rank).to_sparse_csr(), x),
    "sparse columns": lambda x, rank: product(own(rank).to_sparse_csc(), x),
    "a plain number": lambda x, rank: x * torch.tensor(1.0 + rank),
    "a plain parameter": lambda x, rank: F.linear(x, nn.Parameter(torch.full((600, 4), float(rank)))),
    "a dtype on the way": lambda x, rank: x.bfloat16().float() if rank else x.clone(),
    "a write": lambda x, rank: x.mul_(2) if rank else x,
    "a write to a view": lambda x, rank: written_through(torch.t, x, rank),
    "a write to the data": lambda x, rank: written_through(lambda x: x.data, x, rank),
    "a write after the view": lambda x, rank: (x.t(), x.add_(rank))[0],
    "an item assignment": lambda x, rank: (x.__setitem__((slice(None), 0), rank), x)[1],
    "another tensor": lambda x, rank: (sharded(x.device_mesh), x)[rank % 2],
    "another draw": lambda x, rank: [shardwise.randn(4, device_mesh=x.device_mesh) for _ in "ab"][rank % 2],
    "another dropout": lambda x, rank: [F.dropout(x) for _ in "ab"][rank % 2],
    "a learning rate": lambda x, rank: stepped(x, 0.1 + rank),
    "a foreach learning rate": lambda x, rank: stepped(x, 0.1 + rank, foreach=True),
    "a fused learning rate": lambda x, rank: stepped(x, 0.1 + rank, fused=True),
    "a second backward": lambda x, rank: gradient(x, passes=1 + rank),
    "the scale of a loss": lambda x, rank: gradient(x, scale=1.0 + rank),
    "the scale of a plain loss": lambda x, rank: gradient(x, scale=1.0 + rank, plain=True),
    "a write beside a part that is replaced": lambda x, rank: (x.add_(rank)[:, 0].zero_(), x)[1],
    "a foreach operand": lambda x, rank: torch._foreach_add([x], [torch.full((5, 4), float(rank))])[0],
    "a foreach copy": lambda x, rank: (torch._foreach_copy_([x], [x + rank]), x)[1],
    "a pending sum added twice": lambda x, rank: x.sum() + x.sum() if rank else x.sum(),
    "a gradient's hook": lambda x, rank: hooked(x, 1 + rank),
    "a function's backward": lambda x, rank: through_a_function(x, 1 + rank),
    "another result of autograd.grad": one_of_two_gradients,
    "another retained gradient": one_of_two_retained,
    "another compiled function": lambda x, rank: compiled(lambda y: y.sin() if rank else y.cos())(x),
    "a compiled plain operand": lambda x, rank: compiled(lambda y: x + y.sin())(torch.full((4,), float(rank))),
    "a checkpointed plain operand": lambda x, rank: compiled(
        lambda y: checkpoint(lambda z: x + z.sin(), y.cos(), use_reentrant=False)
    )(torch.full((4,), float(rank))),
    "a compiled float": lambda x, rank: compiled(lambda y: y * (1.5 + rank))(x),
    "a compiled slice": lambda x, rank: compiled(lambda y: y[:, rank : rank + 2] + 1)(x),
    "a compiled number in a plain tensor": lambda x, rank: compiled(lambda y: y + torch.ones(4) * rank)(x),
    "a compiled number that is an input": lambda x, rank: after_other_numbers(lambda n: x * n, [3, 4, 5 + rank]),
    "a detached branch": with_a_branch,
    "a detached branch that is written": lambda x, rank: with_a_branch(x, rank, written_into),
    "a detached branch before a gather": lambda x, rank: with_a_branch(x, rank, then=DTensor.full_tensor),
    "a detached branch before a function": lambda x, rank: with_a_branch(
        x, rank, then=lambda y: ScalesGradient.apply(y.redistribute(placements=[Replicate()]), 1)
    ),
    "one element of a plain parameter": edited_after_a_use,
    "a replica that is not sent": lambda x, rank: own_copy(x.device_mesh, rank, [Replicate()]),
    "a trip through PyTorch": lambda x, rank: shardwise.from_torch_dtensor(shardwise.to_torch_dtensor(x + rank)),
    "another all-reduced tensor": lambda x, rank: [all_reduced(x + i) for i in range(2)][rank],
    "a foreach scalar": lambda x, rank: torch._foreach_mul([x], [torch.tensor(1.0 + rank)])[0],
    "Muon's steps": lambda x, rank: orthogonalized(x, ns_steps=1 + rank),
    "a whole optimizer state": loaded_momentum,
    "the gradient of an equal leaf": one_of_two_equal_leaves,
    "a number for a function with a rule": lambda x, rank: Scales.apply(x, 1.0 + rank),
    "a copy of a mistake": lambda x, rank: copy.deepcopy(x + rank),
    "a compiled mistake": lambda x, rank: torch.compile(lambda y: y.sin(), backend="aot_eager")(x + rank),
    "a mapped mistake": lambda x, rank: shardwise.local_map(torch.sin, [Replicate()])(
        shardwise.distribute_tensor(torch.ones(3), x.device_mesh, [Replicate()]) + rank
    ),
}


@pytest.mark.parametrize("name", MISTAKES)
@on_ranks(2)
def test_a_difference_between_the_ranks_shows(mesh, name):
    assert is_agreed(MISTAKES[name](sharded(mesh), 1))
    assert not is_agreed(MISTAKES[name](sharded(mesh), mesh.get_rank()))


@pytest.mark.parametrize("reduce", [torch.norm, torch.argmax, torch.var, lambda x: x[x > 3], lambda x: x.softmax(0)])
@on_ranks(2)
def test_an_operator_that_sends_a_tensor_of_its_own_making_has_its_operands_compared(mesh, reduce):
    x = sharded(mesh) * (1 + mesh.get_rank())
    with pytest.raises(shardwise.ShardwiseError, match="parts of different tensors"):
        reduce(x).tolist()


def after_local_work(x, rank):
    if rank:
        (x.t() * 3).to_local().sum()
        x.clone().add_(1)
        other = DTensor.from_local(torch.ones(2), x.device_mesh, [Replicate()]).requires_grad_()
        other.square().sum().backward()
        shardwise.zeros(3, device_mesh=x.device_mesh)
    return x.mul_(2)


def looked_at_in_between(x, rank):
    weight = nn.Parameter(x)
    for _ in range(2):
        weight.sum().backward()
        if rank:
            weight.grad.t().to_local()
            after_local_work(x.clone(), rank)
    return weight.grad.mul_(2)


def without_grad_on_one(x, rank):
    x.requires_grad_()
    with torch.set_grad_enabled(bool(rank)):
        return x.sin()


def broadcast_from_the_first(x, rank):
    x = x.redistribute(placements=[Replicate()])
    if not rank:
        x.add_(1)
    dist.broadcast(x, 0)
    return x


def replaced_after_local_work(replace):
    def program(x, rank):
        scratch = x.clone()
        if rank:
            scratch.mul_(3)
        replace(scratch.detach(), x)
        return scratch

    return program


def swapped_and_restored(x, rank):
    if rank:
        backup = x.clone()
        x.copy_(x * 2)
        x.data.copy_(backup)
    return x


def own_terms(x, rank):
    total = shardwise.zeros((), device_mesh=x.device_mesh, placements=[Partial()])
    for _ in range(1 + rank):
        total += DTensor.from_local(torch.ones(()), x.device_mesh, [Partial()])
    return total


def zeroed_after_a_local_backward(x, rank):
    weight = nn.Parameter(x)
    for _ in range(1 + rank):
        weight.sum().backward()
    weight.grad.zero_()
    weight.sum().backward()
    return weight.grad


def planned_with_one_operand_twice(x, rank):
    plan_cache.forget()
    if rank:
        other = x.clone()
        other.mul_(other)
    x.clone().mul_(x)
    return x


def compiled_with_own_inputs(x, rank):
    mesh = x.device_mesh

    def function(shard, metric):
        y = DTensor.from_local(shard.cos(), mesh, [Shard(1)], shape=(5, 4), stride=(4, 1))
        return x * y, metric + 1

    return compiled(function)(torch.full((5, 2), float(rank)), torch.tensor([rank]))[0]


def compiled_style_with_a_local_input(x, rank):
    style = shardwise.ColwiseParallel(input_layouts=Shard(0), use_local_output=False)
    layer = shardwise.parallelize_module(nn.Linear(4, 4), x.device_mesh, style)
    return compiled(layer)(torch.full((2, 4), float(rank)))


def own_passes(x, rank):
    weight = nn.Parameter(x)
    for _ in range(1 + rank):
        (weight * 2).to_local().square().sum().backward()
    return weight.grad


CORRECT = {
    "own numbers of passes through the shard": own_passes,
    "a number that is an input on one rank": lambda x, rank: after_other_numbers(
        lambda n: (x * (n / 3))[: n + 1], [5, 4, 3][2 * rank :]
    ),
    "a float that is an input on one rank": lambda x, rank: after_other_numbers(
        lambda n: x * (n * 0.1), [0.5, 0.4, 0.3][2 * rank :]
    ),
    "an own number on the side": lambda x, rank: compiled(lambda y: (x * 2, y * rank))(torch.ones(2))[0],
    "own shards of a whole tensor": lambda x, rank: own_copy(x.device_mesh, rank, [Shard(0)]),
    "a copy over local work": replaced_after_local_work(torch.Tensor.copy_),
    "a plain copy over local work": replaced_after_local_work(lambda y, x: y.copy_(torch.ones(4))),
    "a draw over local work": replaced_after_local_work(lambda y, x: y.normal_()),
    "a foreach copy over local work": replaced_after_local_work(lambda y, x: torch._foreach_copy_([y], [x])),
    "foreach zeros over local work": replaced_after_local_work(lambda y, x: torch._foreach_zero_([y])),
    "a transfer over local work": replaced_after_local_work(lambda y, x: shardwise.transfer({"x": x}, {"x": y})),
    "weights that one rank swaps and restores": swapped_and_restored,
    "own numbers of terms": own_terms,
    "a gradient that is zeroed": zeroed_after_a_local_backward,
    "a plan that was made for one operand twice": planned_with_one_operand_twice,
    "own inputs of a compiled function": compiled_with_own_inputs,
    "a local input of a compiled style": compiled_style_with_a_local_input,
    "other spellings": lambda x, rank: torch.sum(2 * x) if rank else x.mul(2).sum(),
    "copies": lambda x, rank: x.detach().clone().contiguous().to(torch.float32).cpu() if rank else x,
    "a pickled copy": lambda x, rank: pickle.loads(pickle.dumps(x)) if rank else x,
    "local work": after_local_work,
    "a gradient that one rank looks at": looked_at_in_between,
    "the grad mode": without_grad_on_one,
    "own shards": lambda x, rank: DTensor.from_local(torch.full((2,), rank), x.device_mesh, [Shard(0)]) * 2,
    "a write to the own shard": lambda x, rank: (x.to_local().add_(rank), x * 2)[1],
    "a plain tensor with other strides": lambda x, rank: x + torch.arange(4.0).repeat_interleave(1 + rank)[:: 1 + rank],
    "a plain tensor that lends its dtype": lambda x, rank: x.type_as(torch.full((1,), rank, dtype=torch.float64)),
    "sparse entries in another order": lambda x, rank: product(
        torch.sparse_coo_tensor([[rank, 1 - rank]] * 2, [1.0, 1.0], (5, 4), check_invariants=True), x
    ),
    "no sparse entries": lambda x, rank: product(torch.zeros(5, 4).to_sparse(), x),
    "an unread addend": lambda x, rank: torch.addmm(torch.full((4,), float(rank)), x, torch.eye(4), beta=0),
    "a plain tensor that is overwritten": lambda x, rank: own(rank).scatter(1, COLUMNS, x),
    "plain rows that are overwritten": lambda x, rank: own(rank).index_put((torch.arange(5),), x),
    "a broadcast": broadcast_from_the_first,
}


@pytest.mark.parametrize("name", CORRECT)
@on_ranks(2)
def test_a_correct_program_has_one_history(mesh, name):
    result = CORRECT[name](sharded(mesh), mesh.get_rank())
    assert is_agreed(result)
    result.full_tensor()


CALLS = [
    lambda x, y: x * 2.5,
    lambda x, y: 2.5 - x,
    lambda x, y: x.add(y, alpha=1.0),
    lambda x, y: x.clamp(max=3.0, min=1.5),
    lambda x, y: x.__rsub__(y),
    lambda x, y: torch.where(x > 2, x, y),
    lambda x, y: F.layer_norm(x, [4], eps=1e-5),
    lambda x, y: F.leaky_relu(x.clone(), 0.01, True),
    lambda x, y: F.softplus(x, 1.0, 20.0),
    lambda x, y: x.view(-1)[1:7],
    lambda x, y: x.max(1).values,
    lambda x, y: torch.cat([x, y], 1).norm(),
    lambda x, y: x.clone().masked_fill_(y > 0, float("-inf")),
    lambda x, y: x.nan_to_num(float("nan")) + torch.ones(4),
]


@pytest.mark.parametrize("rows", [5, 1])
@on_ranks(3)
def test_neither_the_cache_nor_an_empty_shard_changes_a_history(mesh, rows):
    x, y = sharded(mesh, rows), sharded(mesh, rows)
    F.layer_norm(x, [4], eps=1e-3), F.softplus(x, 2.0, 10.0), x.add(y, alpha=3.0)  # their plans take any floats
    for call in CALLS:
        made = [history.of(call(x, y)) for _ in range(2)]
        plan_cache.forget()
        made += [history.of(call(x, y)) for _ in range(2)]
        with shardwise.trace():
            made.append(history.of(call(x, y)))
        assert len(set(made)) == 1 and is_agreed(call(x, y))


@on_ranks(2, 2)
def test_what_one_group_has_made_alone_does_not_count_on_the_whole_mesh(mesh):
    if mesh["dp"].get_local_rank():
        F.dropout(sharded(mesh["tp"]))
    x = sharded(mesh["tp"])
    y = F.dropout(x) * shardwise.ones(5, 4, device_mesh=mesh, placements=[Shard(1), Shard(0)])
    shardwise.full_state_dict({"y": y})
    assert y.full_tensor().shape == (5, 4)


def own_shards_summed_over_dp(mesh, rank):
    x = shardwise.distribute_tensor(torch.ones(4), mesh, [Replicate(), Shard(0)]) * (1 + mesh["dp"].get_local_rank())
    dist.all_reduce(x := x + rank, group=mesh.get_group("dp"))
    return x


def lone_draw(mesh, rank):
    x, before = sharded(mesh["tp"]), shardwise.set_random_mode("shard")
    draws = history.draws(x.device_mesh)
    try:
        F.dropout(x)
        return [F.dropout(x) for _ in range(1 + rank)][-1]
    finally:
        shardwise.set_random_mode(before)
        history.set_draws(x.device_mesh, draws)


# Each takes the mesh, and the rank along "tp".
ON_A_SLICE = {
    "another tensor": lambda mesh, rank: [sharded(mesh["tp"]) for _ in "ab"][rank] * 2,
    "another tensor, viewed and written": lambda mesh, rank: [sharded(mesh["tp"]) for _ in "ab"][rank].t().add_(1),
    "another weight's gradient": lambda mesh, rank: [gradient(sharded(mesh["tp"])) for _ in "ab"][rank],
    "a lone draw": lone_draw,
    "a mistake before a sum over dp": own_shards_summed_over_dp,
    "replicas that are not sent": lambda mesh, rank: own_copy(
        mesh, rank + mesh["dp"].get_local_rank(), [Shard(0), Replicate()]
    ),
}


@pytest.mark.parametrize("name", ON_A_SLICE)
@on_ranks(2, 2)
def test_a_difference_within_a_slice_of_the_mesh_shows(mesh, name):
    shardwise.full_state_dict({"x": ON_A_SLICE[name](mesh, 0)})
    with pytest.raises(shardwise.ShardwiseError, match="disagree about how"):
        shardwise.full_state_dict({"x": ON_A_SLICE[name](mesh, mesh["tp"].get_local_rank())})


@on_ranks(2, 2)
def test_two_tensors_of_a_slice_do_not_pair_up_on_the_whole_mesh(mesh):
    weights = [sharded(mesh["tp"]) for _ in "ab"]
    x = shardwise.ones(5, 4, device_mesh=mesh, placements=[Shard(1), Shard(0)])
    with pytest.raises(shardwise.ShardwiseError, match="parts of different tensors"):
        (x * weights[mesh["tp"].get_local_rank()]).sin().sum(0).redistribute(placements=[Shard(0), Replicate()])


@on_ranks(2, 2)
def test_own_batches_are_compared_only_among_the_ranks_that_share_them(mesh):
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))
    reference, batches = copy.deepcopy(model), torch.randn(2, 3, 4)
    plan = {"0": shardwise.ColwiseParallel(), "2": shardwise.RowwiseParallel(use_local_output=False)}
    shardwise.fully_shard(shardwise.parallelize_module(model, mesh["tp"], plan), mesh=mesh["dp"])
    for each, batch in ((reference, batches), (model, batches[mesh["dp"].get_local_rank()])):
        optimizer = torch.optim.SGD(each.parameters(), 0.1, foreach=True)
        for _ in range(2):
            each(batch).square().mean().backward()
            nn.utils.clip_grad_norm_(each.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(model[0].weight.full_tensor(), reference[0].weight)


@on_ranks(2)
def test_ranks_may_make_different_numbers_of_passes_without_sync(mesh):
    reference, batches = nn.Linear(4, 3), torch.randn(5, 4)
    model = shardwise.fully_shard(copy.deepcopy(reference), mesh=mesh, reshard_after_forward=False)
    model.set_reshard_after_backward(False)
    own = batches.split([2, 3])[mesh.get_rank()]
    for index, batch in enumerate(own):
        model.set_requires_gradient_sync(index == len(own) - 1)
        model(batch).sum().backward()
    reference(batches).sum().backward()
    torch.testing.assert_close(model.weight.grad.full_tensor(), reference.weight.grad / 2)


@on_ranks(2)
def test_a_load_replaces_histories_and_tells_its_tensors_apart(mesh, tmp_path):
    state = {"a": sharded(mesh), "b": sharded(mesh) * 2}
    shardwise.save(state, tmp_path / "step")
    state = {name: shardwise.zeros(5, 4, device_mesh=mesh, placements=[Shard(0)]) + mesh.get_rank() for name in "ab"}
    shardwise.load(state, tmp_path / "step")
    assert is_agreed(state["a"]) and not is_agreed(state["ab"[mesh.get_rank()]])


@pytest.mark.parametrize("kind", ["ours", "safetensors", "pytorch", "pytorch without collectives"])
@on_ranks(2)
def test_one_key_of_two_checkpoints_has_two_histories(mesh, kind, tmp_path):
    import torch.distributed.checkpoint as dcp
    from safetensors.torch import save_file

    rank, loaded = mesh.get_rank(), [{"x": sharded(mesh)} for _ in range(2)]
    is_alone = kind.endswith("collectives")
    if is_alone and "use_collectives" not in inspect.signature(dcp.save).parameters:
        pytest.skip("this torch has no such save")
    for step, state in enumerate(loaded):
        x, path = sharded(mesh) + step, tmp_path / str(step)
        if kind == "ours":
            shardwise.save({"x": x}, path)
        elif kind == "safetensors":  # each rank has its own copy, as on a host's own disk
            save_file({"x": x.full_tensor()}, path := tmp_path / f"{step}-{rank}.safetensors")
        else:
            dcp.save({"x": x}, checkpoint_id=path, **({"use_collectives": False} if is_alone else {}))
            dist.barrier()
        dcp.load(state, checkpoint_id=path) if "pytorch" in kind else shardwise.load(state, path)
        assert torch.equal(state["x"].full_tensor(), x.full_tensor())
    assert is_alone or not is_agreed(loaded[rank]["x"])


@on_ranks(2)
def test_safetensors_files_that_differ_in_one_small_tensor_have_two_histories(mesh, tmp_path):
    from safetensors.torch import save_file

    path, state = tmp_path / f"{mesh.rank}.safetensors", {"x": sharded(mesh)}
    save_file({"a": torch.zeros(2**16), "empty": torch.zeros(0), "x": torch.full((5, 4), float(mesh.rank))}, path)
    shardwise.load(state, path, strict=False)
    assert not is_agreed(state["x"])


@on_ranks(2, 2)
def test_each_replica_may_resume_from_a_pytorch_checkpoint_of_its_own(mesh, tmp_path):
    import torch.distributed.checkpoint as dcp

    def state(value):
        whole = torch.full((4, 4), float(value))
        return {name: shardwise.distribute_tensor(whole, mesh, [Replicate(), Shard(0)]) for name in "abcd"}

    replica, loaded = mesh.get_local_rank("dp"), state(0)
    dcp.save(state(1), checkpoint_id=tmp_path / f"host{replica}", process_group=mesh["tp"].get_group())
    dcp.load(loaded, checkpoint_id=tmp_path / f"host{replica}")
    assert is_agreed(loaded["a"]) and loaded["a"].sum().item() == 16
    for step in range(2):  # but not from different ones that all have saved together
        dcp.save(state(step), checkpoint_id=tmp_path / str(step))
    dcp.load(loaded, checkpoint_id=tmp_path / str(replica))
    assert not is_agreed(loaded["a"])


@pytest.mark.parametrize("read", [shardwise.full_state_dict, lambda x: shardwise.transfer(x, {"x": torch.empty(5, 4)})])
@on_ranks(2)
def test_the_state_of_ranks_that_have_diverged_is_not_handed_on(mesh, read):
    with pytest.raises(shardwise.ShardwiseError, match=r"Nothing was .* disagree about how .*'x'"):
        read({"x": sharded(mesh) + mesh.get_rank()})


@pytest.mark.parametrize("is_async", [False, True])
@on_ranks(2)
def test_pytorchs_save_refuses_ranks_that_have_diverged(mesh, is_async, tmp_path):
    import torch.distributed.checkpoint as dcp

    def save(x, name):
        saved = (dcp.async_save if is_async else dcp.save)({"model": {"x": x}}, checkpoint_id=tmp_path / name)
        return saved.result() if is_async else saved

    save(sharded(mesh) + 1, "good")
    with pytest.raises(shardwise.ShardwiseError, match=r"Nothing was saved.* 'model.x'"):
        save(sharded(mesh) + mesh.get_rank(), "bad")
    assert [path.name for path in tmp_path.iterdir()] == ["good"]


@on_ranks(2)
def test_pytorchs_save_refuses_before_it_hands_the_state_to_another_process(mesh, tmp_path):
    from torch.distributed.checkpoint import state_dict_saver as saver

    kind = saver.AsyncCheckpointerType.PROCESS
    with pytest.raises(shardwise.ShardwiseError, match="Nothing was saved"):
        saver.async_save({"x": sharded(mesh) + mesh.get_rank()}, checkpoint_id=tmp_path, async_checkpointer_type=kind)
    assert not list(tmp_path.iterdir())


@on_ranks(2)
def test_pytorchs_load_tells_its_tensors_apart(mesh, tmp_path):
    import torch.distributed.checkpoint as dcp

    state = {"a": sharded(mesh), "b": sharded(mesh) * 2}
    dcp.save(state, checkpoint_id=tmp_path)
    dcp.load(state, checkpoint_id=tmp_path)
    assert is_agreed(state["a"]) and not is_agreed(state["ab"[mesh.get_rank()]])


@on_ranks(2, 2)
def test_what_one_group_has_made_alone_leaves_tensors_of_other_shapes_alone(mesh):
    if mesh["dp"].get_local_rank():
        sharded(mesh["tp"], rows=11)
    weight = shardwise.distribute_tensor(torch.ones(4, 13), mesh["tp"], [Shard(1)])
    assert (sharded(mesh["dp"], rows=13) @ weight).sum().item() == 13 * sum(range(13 * 4))


@on_ranks(3)
def test_a_foreach_copy_takes_no_history_that_some_ranks_do_not_know(mesh):
    source = sharded(shardwise.DeviceMesh("cpu", [0, 1])) * torch.ones(4)
    target = sharded(mesh).zero_()
    torch._foreach_copy_([target], [source])
    assert target.sum().item() == sum(range(20))
