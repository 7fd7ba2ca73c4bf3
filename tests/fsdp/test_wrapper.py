"""`FullyShardedDataParallel`, with the option objects of PyTorch's class."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import CPUOffload, MixedPrecision, ShardingStrategy
from torch.distributed.fsdp.wrap import ModuleWrapPolicy, size_based_auto_wrap_policy

from shardwise import DTensor, FSDPModule, ShardwiseError, trace
from shardwise import FullyShardedDataParallel as FSDP
from tests.fsdp.common import Net, backward, check_gradients, check_training, gradients, mlp, twins, weights
from tests.oracle import kinds, same
from tests.ranks import on_ranks


@pytest.mark.parametrize(
    ("policy", "units"),
    [
        (None, []),
        ({nn.Linear}, [0, 2, 4]),
        (ModuleWrapPolicy({nn.Linear}), [0, 2, 4]),
        (functools.partial(size_based_auto_wrap_policy, min_num_params=50), [2]),
    ],
)
@on_ranks(3)
def test_wrap_policies(mesh, policy, units):
    model, reference = twins(mlp())
    FSDP(model, auto_wrap_policy=policy, cpu_offload=CPUOffload(False))
    assert [index for index, layer in enumerate(model) if isinstance(layer, FSDPModule)] == units
    check_training(model, reference, mesh)


@pytest.mark.parametrize("strategy", list(ShardingStrategy))
@on_ranks(2, 2)
def test_strategies_accumulation_and_clipping(mesh, strategy):
    model, reference = twins(mlp())
    wrapper = FSDP(model, sharding_strategy=strategy, device_mesh=mesh if "HYBRID" in strategy.name else None)
    with wrapper.no_sync(), trace() as seen:
        backward(wrapper, reference, mesh)
    assert set(kinds(seen)) <= {"all_gather"}
    check_gradients(model, reference, mesh)
    same(wrapper.clip_grad_norm_(0.01), nn.utils.clip_grad_norm_(reference.parameters(), 0.01))


@on_ranks(3)
def test_state_dicts_are_those_of_the_bare_module(mesh):
    model, reference = twins(mlp())
    wrapper = FSDP(model, mixed_precision=MixedPrecision(torch.bfloat16), device_id="cpu")
    assert wrapper(torch.randn(2, 5)).dtype == torch.bfloat16
    assert not any(isinstance(value, DTensor) for value in wrapper.state_dict().values())
    same(dict(wrapper.state_dict()), dict(reference.state_dict()))
    other = mlp()
    wrapper.load_state_dict(other.state_dict())
    with FSDP.summon_full_params(wrapper), torch.no_grad():
        model[0].bias.zero_(), other[0].bias.zero_()
    same(weights(model), weights(other))


@pytest.mark.parametrize("writeback", [False, True])
@on_ranks(3)
def test_summoning_with_an_edit_on_one_rank(mesh, writeback):
    model, reference = twins(mlp())
    wrapper = FSDP(model, auto_wrap_policy={nn.Linear})
    backward(wrapper, reference, mesh)
    with FSDP.summon_full_params(wrapper, writeback=writeback, offload_to_cpu=True, with_grads=True):
        same(gradients(model), gradients(reference))
        if mesh.get_rank() == 0:
            model[2].weight.data.fill_(0.1)
    if writeback:
        reference[2].weight.data.fill_(0.1)
    check_gradients(model, reference, mesh)
    same(weights(model), weights(reference))


@on_ranks(3)
def test_meta_modules_and_synchronized_states(mesh):
    with torch.device("meta"):
        model = mlp()
    torch.manual_seed(mesh.get_rank())
    FSDP(model, auto_wrap_policy={nn.Linear}, sync_module_states=True)
    torch.manual_seed(0)
    same(weights(model), weights(mlp()))


@on_ranks(3)
def test_bad_options(mesh):
    for options in ({"sharding_strategy": "ALL"}, {"sharding_strategy": "HYBRID_SHARD"}, {"auto_wrap_policy": 3}):
        with pytest.raises(ShardwiseError, match=r"strategy|HYBRID_SHARD|auto_wrap_policy"):
            FSDP(mlp(), **options)


@on_ranks(2)
def test_inputs_keep_their_dtype_if_the_options_say_so(mesh):
    model, reference = twins(Net(lambda self, time: self.layer(time.sin().bfloat16()), layer=nn.Linear(2, 2)))
    options = MixedPrecision(torch.bfloat16, cast_root_forward_inputs=False)
    wrapper = FSDP(model, device_mesh=mesh, mixed_precision=options)
    time = torch.tensor([999.0, 701.0])  # which bfloat16 cannot hold
    same(wrapper(time), reference.bfloat16()(time))


@on_ranks(2)
def test_summoned_parameters_are_not_rounded(mesh):
    model, reference = twins(mlp())
    wrapper = FSDP(model, device_mesh=mesh, mixed_precision=MixedPrecision(torch.bfloat16))
    model.unshard()
    with wrapper.summon_full_params(wrapper), torch.no_grad():
        model[0].bias.add_(1e-4), reference[0].bias.add_(1e-4)
        same([wrapper.state_dict(), weights(model)], [dict(reference.state_dict()), weights(reference)], rtol=0, atol=0)
    same(wrapper.state_dict(), dict(reference.state_dict()), rtol=0, atol=0)
    same(wrapper(torch.ones(5)), reference.bfloat16()(torch.ones(5).bfloat16()))


@on_ranks(2)
def test_the_first_forward_casts_buffers(mesh):
    def forward(net, x):
        return net.norm(net.layer(x * net.scale))

    model = Net(forward, layer=nn.Linear(5, 3), norm=nn.BatchNorm1d(3), scale=nn.Buffer(torch.rand(5)))
    model.count, model.ignored = nn.Buffer(torch.tensor(257)), Net(None, table=nn.Buffer(torch.rand(2)))
    (model, reference), x = twins(model), torch.randn(4, 5)
    options = {"mixed_precision": MixedPrecision(torch.bfloat16, buffer_dtype=torch.bfloat16), "device_mesh": mesh}
    wrapper = FSDP(model, auto_wrap_policy={nn.Linear}, ignored_modules=[model.ignored], **options)
    same(wrapper.state_dict(), dict(reference.state_dict()), rtol=0, atol=0)
    hidden = copy.deepcopy(reference.layer).bfloat16()(x.bfloat16() * reference.scale.bfloat16())
    output = wrapper(x)
    same(output, reference.norm(hidden.float()).bfloat16())
    output.sum().backward()
    assert [name for name, buffer in model.named_buffers() if buffer.dtype is torch.bfloat16] == ["scale"]
    reference.scale = reference.scale.bfloat16().float()
    for each in (wrapper, copy.deepcopy(wrapper)):
        assert each.state_dict()["scale"].dtype is torch.float32
        same(each.state_dict(), dict(reference.state_dict()))
