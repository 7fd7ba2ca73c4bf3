"""The whole copies that a module shows in place of its shards."""

import copy
import warnings

import pytest
import torch
from torch import nn

import shardwise
from shardwise import DTensor, FullyShardedDataParallel, MixedPrecisionPolicy, ShardwiseError, fully_shard
from tests.fsdp.common import (
    Net,
    backward,
    check_gradients,
    energy,
    gradients,
    mlp,
    shard_layers,
    sharded_twins,
    twins,
    weights,
)
from tests.oracle import same
from tests.ranks import on_ranks


def stepped_while_unsharded(mesh):
    model, reference = sharded_twins(mlp(), mesh)
    optimizers = [torch.optim.SGD(each.parameters(), 0.5) for each in (model, reference)]
    backward(model, reference, mesh)
    model[0].unshard()
    for optimizer in optimizers:
        optimizer.step()
    return model, reference


@on_ranks(2)
def test_a_write_to_a_shard_hides_its_copy(mesh):
    (model, reference), x = stepped_while_unsharded(mesh), torch.randn(3, 5)
    same([dict(model.state_dict()), x @ model[0].weight.T], [dict(reference.state_dict()), x @ reference[0].weight.T])
    shard = model[0].bias
    model[0].unshard()
    assert not isinstance(model[0].bias, DTensor)
    shard.data = reference[0].bias.data = torch.ones(7)
    same(weights(model), weights(reference))
    model[0].reshard()


@on_ranks(2)
def test_outdated_copies_are_neither_shown_nor_written_back(mesh):
    layer = fully_shard(nn.Linear(5, 7), mesh=mesh)
    local = layer.weight.detach().to_local()
    layer.unshard()
    local.fill_(1)
    with pytest.raises(ShardwiseError, match="old weights"):
        layer.state_dict()
    layer.weight.data[0] = 0
    with pytest.raises(ShardwiseError, match="shards had changed"):
        layer.reshard()
    same(layer.weight, torch.ones(7, 5))


def tied():
    model = nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5), nn.Linear(5, 2))
    model[2].weight = model[0].weight
    return twins(model)


def clip_and_step(model):
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    torch.optim.SGD(model.named_parameters(), 9.0).step()
    return norm


def step_by_hand(model):
    nn.utils.clip_grad_value_(model.parameters(), 0.01)
    for parameter in model.parameters():
        parameter.grad *= 2
        parameter.data -= 9 * parameter.grad
        parameter.grad = None


@pytest.mark.parametrize("use", [clip_and_step, step_by_hand])
@pytest.mark.parametrize("unsharded", [[0], [2, 0], [0, 2, 3]])
@pytest.mark.parametrize("with_tp", [False, True])
@on_ranks(2, 2)
def test_copies_have_their_parameters_gradients(mesh, use, unsharded, with_tp):
    model, reference = tied()
    if with_tp:
        shardwise.parallelize_module(model, mesh["tp"], {"3": shardwise.ColwiseParallel(use_local_output=False)})
    shard_layers(model, mesh["dp"])
    backward(model, reference, mesh["dp"])
    for index in unsharded:
        model[index].unshard()
    assert model[0].weight is model[2].weight
    same(use(model), use(reference))
    for index in unsharded:
        model[index].reshard()
    same([weights(model), gradients(model)], [weights(reference), gradients(reference)])


@pytest.mark.parametrize("shard", [fully_shard, shardwise.parallelize])
@on_ranks(2, names=("dp",))
def test_hooks_on_copies_outlast_them(mesh, shard):
    (model, reference), x = twins(nn.Linear(5, 7)), torch.randn(4, 5)
    shard(model, mesh=mesh).unshard()
    for each in (model, reference):
        each.weight.register_hook(lambda gradient: gradient * 2)
        each.bias.register_post_accumulate_grad_hook(lambda bias: setattr(bias, "grad", None))
        energy(each, x).backward()
    same(gradients(model), gradients(reference))


@on_ranks(2)
def test_clipping_counts_once_a_weight_that_is_tied_to_a_plain_module(mesh):
    model, reference = tied()
    fully_shard(model[0], mesh=mesh)
    for each in (model[2].bias, model[3], reference[2].bias, reference[3]):
        each.requires_grad_(False)
    backward(model, reference, mesh)
    model[0].unshard()
    same(*(nn.utils.clip_grad_norm_(each.parameters(), 0.01) for each in (model, reference)))
    model[0].reshard()
    same(gradients(model), gradients(reference))


@pytest.mark.parametrize("unsharded", [[0], [0, 2]])
@on_ranks(2)
def test_a_tied_unit_sees_a_write_at_once(mesh, unsharded):
    (model, reference), x = tied(), torch.randn(3, 5)
    shard_layers(model, mesh)
    for index in unsharded:
        model[index].unshard()
    for each in (model, reference):
        each[0].weight.data.mul_(3)
    same([model[2].weight, model[2](x)], [reference[2].weight, reference[2](x)])
    assert all(isinstance(p, DTensor) for p in model.parameters())


@on_ranks(2, 2)
def test_writes_to_whole_gradients_are_kept_or_refused(mesh):
    model, reference = tied()
    shardwise.parallelize_module(model, mesh["tp"], {"3": shardwise.ColwiseParallel(use_local_output=False)})
    shard_layers(model, mesh["dp"])
    backward(model, reference, mesh["dp"])
    for each in (model, reference):
        with FullyShardedDataParallel.summon_full_params(each, with_grads=True):
            nn.utils.clip_grad_norm_(each.parameters(), 0.01)
            each[0].bias.grad.data.add_(1)
            each[2].bias.grad = None
    same(gradients(model), gradients(reference))
    summoning = FullyShardedDataParallel.summon_full_params(model, with_grads=True)
    with pytest.raises(ShardwiseError, match="shards had changed"), summoning:
        clip_and_step(model)


@on_ranks(2)
def test_a_save_takes_the_shards(mesh, tmp_path):
    (model, reference), loaded = stepped_while_unsharded(mesh), mlp()
    shardwise.save(model, tmp_path)
    shardwise.load(loaded, tmp_path)
    same(weights(loaded), weights(reference))


@on_ranks(2)
def test_a_load_finds_an_optimizers_parameters_by_name(mesh, tmp_path):
    model, reference = sharded_twins(mlp(), mesh)
    backward(model, reference, mesh)
    saved, reordered = torch.optim.Adam(model.parameters()), torch.optim.Adam(list(model.parameters())[::-1])
    saved.step()
    shardwise.save({"model": model, "optimizer": saved}, tmp_path)
    model[0].unshard()
    shardwise.load({"model": model, "optimizer": reordered}, tmp_path)
    same(*([optimizer.state[p] for p in model.parameters()] for optimizer in (reordered, saved)))


@on_ranks(2)
def test_zeroing_and_unfreezing_reach_the_shards(mesh):
    model, reference = sharded_twins(mlp(), mesh)
    backward(model, reference, mesh)
    model[0].requires_grad_(False)
    model[0].unshard()
    for each in (model, reference):
        each.zero_grad()
        each[0].requires_grad_(True)
    model[0].reshard()
    check_gradients(model, reference, mesh)


@pytest.mark.filterwarnings("ignore:The .grad attribute")
@on_ranks(2)
def test_a_cast_or_a_copy_that_would_go_wrong_is_refused(mesh):
    model = fully_shard(mlp(), mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    model.unshard()
    with pytest.raises(ShardwiseError, match="before copying"):
        copy.deepcopy(model)
    model.double()
    with pytest.raises(ShardwiseError, match="were cast"):
        model.reshard()


@on_ranks(2)
def test_writes_to_a_weight_that_two_units_share(mesh):
    model = nn.Sequential(nn.Embedding(6, 4, max_norm=0.5), nn.Linear(4, 6, bias=False))
    model[1].weight = model[0].weight
    model, reference = twins(model)
    fully_shard(model[0], mesh=mesh)
    fully_shard(model, mesh=mesh)
    for each in (model, reference):
        each(torch.tensor([1, 2, 5])).square().sum().backward()
    same(gradients(model), gradients(reference))
    for each in (model, reference):
        with FullyShardedDataParallel.summon_full_params(each), torch.no_grad():
            each[0].weight[0], each[1].weight[5] = 7, 9
    same(weights(model), weights(reference))


@on_ranks(2)
def test_unfreezing_between_the_modules_of_one_unit(mesh):
    (model, reference), x = twins(mlp()), torch.randn(3, 7)
    fully_shard([model[0], model[2]], mesh=mesh)
    for each in (model, reference):
        each.requires_grad_(False)[0](x[:, :5])
        each.requires_grad_(True)[2](x).sum().backward()
    same(gradients(model), gradients(reference))


@pytest.mark.parametrize("has_style", [False, True])
@on_ranks(2, 2)
def test_freezing_a_copy_freezes_its_parameter(mesh, has_style):
    torch.manual_seed(0)
    reference = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 4))
    model, x = copy.deepcopy(reference), torch.randn(3, 4)
    if has_style:
        plan = {"0": shardwise.ColwiseParallel(), "1": shardwise.RowwiseParallel()}
        shardwise.parallelize_module(model, mesh["tp"], plan)
    fully_shard(model, mesh=mesh["dp"]).unshard()
    for each in (model, reference):
        each[0].requires_grad_(False)
        each[0].weight.mul_(2)
        each[1].weight.requires_grad = False
        assert [p.requires_grad for p in each.parameters()] == [False, False, False, True]
        each[1].weight.requires_grad = True
        each[1].weight.square().sum().backward()
        each(x).sum().backward()
    same([weights(model), gradients(model)], [weights(reference), gradients(reference)])
    model.unshard()
    with pytest.raises(ShardwiseError, match="was frozen when its module was unsharded"):
        model[0].weight.requires_grad_().sum().backward()


@on_ranks(2)
def test_a_write_through_numpy_reaches_the_shard(mesh):
    model = shardwise.fully_shard(nn.Linear(3, 3), mesh=mesh)
    model.unshard()
    model.weight.detach().numpy()[:] = 5
    model.reshard()
    same(model.weight, torch.full((3, 3), 5.0))


@on_ranks(2)
def test_a_state_dict_holds_the_shards_of_rounded_copies(mesh):
    model, reference = twins(mlp())
    fully_shard(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16)).unshard()
    with shardwise.trace() as seen:
        states = [dict(each.state_dict()) for each in (model, model[2])]
    assert not seen.collectives and model[0].weight.dtype is torch.bfloat16
    same(states, [dict(each.state_dict()) for each in (reference, reference[2])], rtol=0, atol=0)
    model[2].bias.data.zero_()
    with pytest.raises(ShardwiseError, match="miss that write"):
        model.state_dict()
    model.reshard()
    same(model.state_dict()["2.bias"], torch.zeros(7))


@on_ranks(3)
def test_different_writes_to_one_element_are_averaged_with_a_warning(mesh):
    def tracking(net, x):
        net.layer.bias.data[0] = x.mean()
        return x

    model, reference = twins(Net(tracking, layer=nn.Linear(5, 2)))
    fully_shard(model, mesh=mesh)
    for batch, differs in [(torch.full((3, 5), 0.1), False), (torch.arange(15.0).view(3, 5), True)]:
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            model(batch[mesh.rank])
        assert ["their mean" in str(x.message) for x in said] == [True] * (differs and mesh.rank == 0)
        reference(batch)
        same(weights(model), weights(reference))
