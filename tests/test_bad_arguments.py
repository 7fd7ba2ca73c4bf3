"""Every public call, with each of its arguments replaced by each of many wrong values.

A call may accept such a value or raise a ShardwiseError, and nothing else. `Junk()` fits no argument but a flag, so it
must raise, and the message must show it.
"""

import contextlib
import importlib
import inspect
import signal
import types
import warnings

import numpy
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.jit._script import script  # which newer versions no longer export

import shardwise as sw
from shardwise import DeviceMesh, DTensor, FullyShardedDataParallel, Partial, Replicate, Shard, ShardwiseError
from tests.ranks import on_ranks


class Junk:
    def __repr__(self):
        return "Junk()"


def wrong_values():
    scalars = [
        None,
        "text",
        "",
        -7,
        10**30,
        1.5,
        float("nan"),
        True,
        Junk,
        Shard(5),
        torch.ones(2, 2, requires_grad=True),
    ]
    return [
        Junk(),
        *scalars,
        nn.Linear(4, 4),
        [],
        [Junk()],
        [None],
        ["text"],
        [-7],
        [1.5],
        [[1], 2],
        {"text": Junk()},
        {1: 2},
    ]


def call(function, then=lambda _: None, /, **arguments):
    """A correct call. `then` uses its result, since some mistakes could wait until that."""
    return types.SimpleNamespace(function=function, arguments=arguments, then=then)


def network():
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))


def step(model):
    model(torch.ones(2, 4)).sum().backward()


def enter(manager):
    with manager:
        pass


def ones(mesh):
    return sw.ones(4, 4, device_mesh=mesh, placements=[Shard(0)], requires_grad=True)


def backward(x):
    x.sum().backward()


def applied(mesh):
    return lambda style: step(sw.parallelize_module(network(), mesh, {"0": style}))


def factory(name, **more):
    def function(size, **options):
        return getattr(sw, name)(size, **options)

    options = {"dtype": torch.float32, "layout": torch.strided, "requires_grad": False, "placements": [Shard(0)]}
    return lambda mesh: call(function, size=(4,), device_mesh=mesh, **options, **more)


def of_unit(name, **arguments):
    def make(mesh):
        model = sw.fully_shard(network(), mesh=mesh)
        return call(getattr(model, name), lambda _: step(model), **arguments)

    return make


def wrapper(mesh):
    return FullyShardedDataParallel(network(), device_mesh=mesh)


def saved(folder):
    sw.save({"x": 1}, folder / "saved")
    return folder / "saved"


def operator():
    name = f"op{len(dir(torch.ops.bad_arguments))}"
    torch.library.define(f"bad_arguments::{name}", "(Tensor x) -> Tensor")
    return getattr(torch.ops.bad_arguments, name).default


def dry():
    with torch.device("meta"):
        return sw.parallelize(network(), sw.init_device_mesh("meta", (2,), mesh_dim_names=("dp",)))


R, S = Replicate(), Shard(0)
INPUTS = {"input_layouts": R, "desired_input_layouts": R, "input_kwarg_layouts": {}, "desired_input_kwarg_layouts": {}}
OUTPUTS = {"output_layouts": R, "desired_output_layouts": R}

# Arguments that are left out have defaults, and are replaced too.
CALLS = {
    "CPUOffloadPolicy": lambda: call(sw.CPUOffloadPolicy),
    "ColwiseParallel": lambda mesh: call(sw.ColwiseParallel, applied(mesh)),
    "CommDebugMode.generate_comm_debug_tracing_table": lambda: call(
        sw.CommDebugMode().generate_comm_debug_tracing_table
    ),
    "DTensor": lambda: call(lambda data: DTensor(data), data=None),
    "DTensor.from_local": lambda mesh: call(
        DTensor.from_local, backward, local_tensor=torch.ones(2, requires_grad=True), device_mesh=mesh, placements=[S]
    ),
    "DTensor.full_tensor": lambda mesh: call(ones(mesh).full_tensor, backward),
    "DTensor.redistribute": lambda mesh: call(ones(mesh).redistribute, backward, placements=[R]),
    "DTensor.to_local": lambda mesh: call(ones(mesh).to_local, backward),
    "DeviceMesh": lambda: call(DeviceMesh, device_type="cpu", mesh=[0, 1]),
    "DeviceMesh.__getitem__": lambda mesh: call(lambda names: mesh[names], names="tp"),
    "DeviceMesh._flatten": lambda: call(DeviceMesh("cpu", [0, 1], mesh_dim_names=("own",))._flatten),
    "DeviceMesh._unflatten": lambda mesh: call(mesh._unflatten, dim=0, mesh_sizes=(2, 1), mesh_dim_names=("a", "b")),
    "DeviceMesh.axes_in": lambda mesh: call(mesh.axes_in, root=mesh),
    "DeviceMesh.axis": lambda mesh: call(mesh.axis, mesh_dim=0),
    "DeviceMesh.from_group": lambda: call(DeviceMesh.from_group, group=dist.group.WORLD, device_type="cpu"),
    "DeviceMesh.get_group": lambda mesh: call(mesh.get_group),
    "DeviceMesh.get_local_rank": lambda mesh: call(mesh.get_local_rank),
    "DeviceMesh.group": lambda mesh: call(mesh.group, axes=(0,)),
    "DeviceMesh.size": lambda mesh: call(mesh.size),
    "FSDPModule.set_gradient_divide_factor": of_unit("set_gradient_divide_factor", factor=2.0),
    "FSDPModule.set_modules_to_backward_prefetch": of_unit("set_modules_to_backward_prefetch", modules=[]),
    "FSDPModule.set_modules_to_forward_prefetch": of_unit("set_modules_to_forward_prefetch", modules=[]),
    "FSDPModule.set_reduce_scatter_divide_factor": of_unit("set_reduce_scatter_divide_factor", factor=2.0),
    "FSDPModule.set_requires_all_reduce": of_unit("set_requires_all_reduce", requires_all_reduce=True),
    "FSDPModule.set_requires_gradient_sync": of_unit("set_requires_gradient_sync", requires_gradient_sync=True),
    "FSDPModule.set_reshard_after_backward": of_unit("set_reshard_after_backward", reshard_after_backward=True),
    "FSDPModule.set_reshard_after_forward": of_unit("set_reshard_after_forward", reshard_after_forward=True),
    "FSDPModule.unshard": of_unit("unshard"),
    "FullyShardedDataParallel": lambda: call(FullyShardedDataParallel, step, module=network()),
    "FullyShardedDataParallel.clip_grad_norm_": lambda mesh: (
        step(model := wrapper(mesh)) or call(model.clip_grad_norm_, max_norm=1.0)
    ),
    "FullyShardedDataParallel.summon_full_params": lambda mesh: call(
        FullyShardedDataParallel.summon_full_params, enter, module=wrapper(mesh)
    ),
    "MixedPrecisionPolicy": lambda mesh: call(
        sw.MixedPrecisionPolicy, lambda p: step(sw.fully_shard(network(), mesh=mesh, mp_policy=p))
    ),
    "Partial": lambda: call(Partial),
    "Placement.is_partial": lambda: call(Partial().is_partial),
    "Placement.is_shard": lambda: call(S.is_shard),
    "PrepareModuleInput": lambda mesh: call(sw.PrepareModuleInput, applied(mesh), **INPUTS),
    "PrepareModuleInputOutput": lambda mesh: call(sw.PrepareModuleInputOutput, applied(mesh), **INPUTS, **OUTPUTS),
    "PrepareModuleOutput": lambda mesh: call(sw.PrepareModuleOutput, applied(mesh), **OUTPUTS),
    "RowwiseParallel": lambda mesh: call(sw.RowwiseParallel, applied(mesh), input_layouts=R),
    "SequenceParallel": lambda mesh: call(
        sw.SequenceParallel, lambda s: sw.parallelize_module(nn.LayerNorm(4), mesh, s)(torch.ones(2, 2, 4))
    ),
    "Shard": lambda: call(Shard, dim=0),
    "Shard.local_shard_size_and_offset": lambda: call(
        Shard.local_shard_size_and_offset, curr_local_size=4, num_chunks=2, rank=0
    ),
    "adapt": lambda: call(sw.adapt, cls=None),
    "checked": lambda: call(sw.checked, enter),
    "compute_local_shape_and_global_offset": lambda mesh: call(
        sw.compute_local_shape_and_global_offset, global_shape=(4,), mesh=mesh, placements=[S]
    ),
    "distribute_loader": lambda mesh: call(
        sw.distribute_loader,
        list,
        loader=torch.utils.data.DataLoader(torch.ones(4, 4), 2),
        model=sw.parallelize(network(), sw.init_device_mesh("cpu", (2,), mesh_dim_names=("dp",))),
    ),
    "distribute_module": lambda mesh: call(sw.distribute_module, module=network(), device_mesh=mesh),
    "distribute_tensor": lambda mesh: call(
        sw.distribute_tensor, tensor=torch.ones(4), device_mesh=mesh, placements=[S]
    ),
    "dry_run": lambda: call(sw.dry_run, enter, model=dry()),
    **{name: factory(name) for name in ("empty", "ones", "rand", "randn", "zeros")},
    "explain": lambda mesh: call(sw.explain, source=ones(mesh), target=[R], show=False),
    "from_torch_dtensor": lambda mesh: call(sw.from_torch_dtensor, tensor=sw.to_torch_dtensor(ones(mesh))),
    "full": factory("full", fill_value=1.0),
    "full_state_dict": lambda: call(sw.full_state_dict, state=network()),
    "fully_shard": lambda mesh: call(sw.fully_shard, step, module=network(), mesh=mesh),
    "init_device_mesh": lambda: call(sw.init_device_mesh, device_type="cpu", mesh_shape=(2,)),
    "load": lambda folder: call(sw.load, state={"x": 0}, path=saved(folder)),
    "local_map": lambda mesh: call(sw.local_map, lambda f: backward(f(ones(mesh))), func=torch.sin, out_placements=[S]),
    "map_whole": lambda mesh: call(
        lambda func, tensors: sw.map_whole(func, tensors), func=lambda _: None, tensors=[ones(mesh).detach()]
    ),
    "forward_backward": lambda: call(
        sw.forward_backward,
        model=network(),
        batch=torch.ones(2, 4),
        loss_fn=lambda model, _: model(torch.ones(4)).mean(),
    ),
    "parallelize": lambda mesh: call(sw.parallelize, step, model=network(), mesh=mesh),
    "parallelize_module": lambda mesh: call(
        sw.parallelize_module, module=network(), device_mesh=mesh, parallelize_plan={"0": sw.ColwiseParallel()}
    ),
    "register_expert_stack": lambda: call(sw.register_expert_stack, cls=type("Stack", (nn.Module,), {})),
    "register_fsdp_forward_method": lambda mesh: call(
        sw.register_fsdp_forward_method, module=sw.fully_shard(network(), mesh=mesh), method_name="extra_repr"
    ),
    "register_rule": lambda: call(sw.register_rule, op=operator(), rule="i->i"),
    "register_sharding": lambda: call(
        lambda op, function: sw.register_sharding(op)(function), op=operator(), function=lambda x: []
    ),
    "save": lambda folder: call(sw.save, lambda future: future and future.result(), state={}, path=folder / "saved"),
    "set_random_mode": lambda: call(sw.set_random_mode, mode="counter"),
    "should_stop": lambda: call(sw.should_stop, signals=[]),
    "spawn": lambda: call(sw.spawn, fn=int, ranks=1),
    "strict": lambda: call(sw.strict, enter),
    "to_torch_dtensor": lambda mesh: call(sw.to_torch_dtensor, tensor=ones(mesh)),
    "transfer": lambda mesh: call(sw.transfer, source={"w": torch.ones(4, 4)}, target={"w": ones(mesh).detach()}),
}

NO_VALID_CALL = {"DTensor", "adapt"}  # the tests of the integrations give `adapt` its classes
CALLBACKS = {
    "loss_fn",
    "weight_fn",
    "auto_wrap_policy",
    "fn",
    "func",
    "input_fn",
    "output_fn",
    "partition_fn",
    "shard_placement_fn",
}
WITHOUT_EFFECT = {"backward_prefetch", "noise_level", ("DeviceMesh._flatten", "backend_override")}
# Where an argument is one of a few values, or PyTorch raises another type than TypeError
OTHER_TYPES = {
    **dict.fromkeys(["batch_bytes", "batch_dim", "example_inputs", "format", "heads", "layout", "mode"], ValueError),
    **dict.fromkeys(["packed", "reshard_after_forward", "sharding_strategy", ("Partial", "reduce_op")], ValueError),
    **dict.fromkeys(["device_type", ("DeviceMesh", "mesh"), ("DeviceMesh.from_group", "mesh")], RuntimeError),
    ("DTensor.redistribute", "placements"): RuntimeError,
    **dict.fromkeys(["compile", ("forward_backward", "batch")], ValueError),
}


def test_the_table_has_every_public_name_that_takes_arguments():
    without_arguments = {"OffloadPolicy", "Replicate", "implicit_replication", "loss_parallel", "trace"}
    not_made_by_users = {"ParallelStyle", "ShardwiseError", "UnshardHandle"}
    assert set(sw.__all__) - {name.partition(".")[0] for name in CALLS} == without_arguments | not_made_by_users


def replaceable(correct):
    """Each argument, and its wrong values. A flag takes any value that has a truth."""
    parameters = inspect.signature(correct.function).parameters.values()
    defaults = {p.name: p.default for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    given = defaults | correct.arguments
    flags = {key for key, value in given.items() if isinstance(value, bool) or key == "use_local_output"}
    return [(key, [torch.ones(2), numpy.ones(2)] if key in flags else wrong_values()) for key in given]


def outcome(correct, changes):
    try:
        correct.then(correct.function(**correct.arguments | changes))
    except ShardwiseError as error:
        return error
    except Exception as error:
        raise AssertionError(f"A raw error for {changes}") from error


@pytest.mark.parametrize("name", CALLS)
@on_ranks(2, names=("tp",))
def test_a_wrong_argument_gets_our_error(mesh, name, tmp_path):
    def correct():
        given = {"mesh": mesh, "folder": tmp_path}
        return CALLS[name](**{key: given[key] for key in inspect.signature(CALLS[name]).parameters})

    warnings.simplefilter("ignore")
    with contextlib.chdir(tmp_path), contextlib.ExitStack() as undo:
        undo.callback(sw.set_random_mode, sw.set_random_mode("auto"))
        assert name == "spawn" or (outcome(correct(), {}) is None) == (name not in NO_VALID_CALL)
        for key, values in replaceable(correct()):
            for value in values:
                if callable(value) and key in CALLBACKS:
                    continue  # what a user's function raises is the user's
                error = outcome(correct(), {key: value})
                if isinstance(value, Junk) and not {key, (name, key)} & WITHOUT_EFFECT:
                    assert isinstance(error, OTHER_TYPES.get((name, key)) or OTHER_TYPES.get(key, TypeError)), key
                    assert "Junk" in str(error) or name == "DTensor", (key, error)


@pytest.mark.parametrize("library", ["lightning", "fabric"])
def test_so_does_a_wrong_argument_of_a_strategy(library):
    pytest.importorskip("lightning")
    strategy = importlib.import_module(f"shardwise.integrations.{library}").ShardwiseStrategy
    for key in inspect.signature(strategy).parameters:
        for value in (Junk(), {"dp": Junk()}, {Junk(): 2}):
            error = outcome(call(strategy), {key: value})
            assert isinstance(error, TypeError) and "Junk" in str(error)


def looped():
    state = {"x": torch.ones(1)}
    state["self"] = state
    return state


def nested():
    return torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged)


# Of the right type, and wrong all the same: the built-in type, words of the message, and the call
UNFIT = [
    (NotImplementedError, "sparse_coo.*to_dense", lambda m: sw.distribute_tensor(torch.eye(2).to_sparse(), m)),
    (NotImplementedError, "nested.*to_padded", lambda m: sw.distribute_tensor(nested(), m)),
    (NotImplementedError, "nested.*to_padded", lambda m: DTensor.from_local(nested(), m)),
    (NotImplementedError, "'x' is a torch.sparse", lambda m: sw.full_state_dict({"x": torch.eye(2).to_sparse()})),
    (NotImplementedError, "Sequential is a TorchScript", lambda m: sw.fully_shard(script(network()), mesh=m)),
    (NotImplementedError, "TorchScript", lambda m: sw.parallelize(script(network()), m)),
    (NotImplementedError, "rand draws no torch.int32", lambda m: sw.rand(2, dtype=torch.int, device_mesh=m)),
    (RuntimeError, "int32.*require grad", lambda m: sw.zeros(2, dtype=torch.int, requires_grad=True, device_mesh=m)),
    (RuntimeError, "int8 with 300", lambda m: sw.full((2,), 300, dtype=torch.int8, device_mesh=m)),
    (RuntimeError, "overflow", lambda m: sw.zeros(2**40, 2**40, device_mesh=m)),
    (RuntimeError, r"stride is \(-1,\)", lambda m: DTensor.from_local(torch.ones(2), m, stride=(-1,))),
    (TypeError, "requires_grad", lambda m: sw.zeros(2, requires_grad="yes", device_mesh=m)),
    (
        TypeError,
        r"function of \(parameter\)",
        lambda m: sw.fully_shard(network(), mesh=m, shard_placement_fn=lambda: 0),
    ),
    (TypeError, r"function of \(name, module", lambda m: sw.distribute_module(network(), m, lambda module: 0)),
    (TypeError, "nonwrapped_numel", lambda m: FullyShardedDataParallel(network(), auto_wrap_policy=lambda _: True)),
    (TypeError, "holds itself", lambda m: sw.full_state_dict(looped())),
    (TypeError, "fully_shard", lambda m: sw.FSDPModule()),
    (TypeError, "abstract.*_apply", lambda m: sw.ParallelStyle()),
    (TypeError, "Own takes no arguments", lambda m: type("Own", (sw.ParallelStyle,), {"_apply": None})(1)),
    (TypeError, "unshard", lambda m: sw.UnshardHandle(Junk())),
    *((RuntimeError, f"no {kind} device", lambda m, kind=kind: DeviceMesh(kind, [0])) for kind in ("xla", "hpu", "ve")),
    (ValueError, "lazy module", lambda m: sw.distribute_tensor(nn.UninitializedParameter(), m)),
    (ValueError, "'weight' belongs to a lazy", lambda m: sw.distribute_module(nn.LazyLinear(2), m)),
    (ValueError, "lazy module", lambda m: sw.parallelize_module(nn.LazyLinear(2), m, sw.ColwiseParallel())),
    (ValueError, "lazy module", lambda m: FullyShardedDataParallel(nn.LazyLinear(2))),
    (ValueError, "'weight' is on the meta", lambda m: sw.full_state_dict(nn.Linear(2, 2, device="meta"))),
    (ValueError, "0 chunks", lambda m: Shard.local_shard_size_and_offset(4, 0, 0)),
    (ValueError, "twice", lambda m: m.group((0, 0))),
    (ValueError, "no path", lambda m: sw.save({}, "a\0b")),
    (ValueError, "SIGKILL", lambda m: sw.should_stop([signal.SIGKILL])),
]


@pytest.mark.parametrize("number", range(len(UNFIT)))
@on_ranks(2, names=("tp",))
def test_an_unfit_argument_gets_our_error(mesh, number):
    kind, pattern, mistake = UNFIT[number]
    warnings.simplefilter("ignore")
    with pytest.raises(kind, match=pattern) as caught:
        mistake(mesh)
    assert isinstance(caught.value, ShardwiseError)
