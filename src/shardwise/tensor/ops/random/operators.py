"""The operators that draw random numbers.

Nearly all come down to filling a tensor, which needs no communication. Those that take more or fewer numbers
depending on their operands' values, such as `poisson`, run on the gathered operands.
"""

from __future__ import annotations

import contextvars
import functools
import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwise.base import torch_private, transforms
from shardwise.base.arguments import leaves, map_leaves
from shardwise.base.errors import ShardwiseNotImplementedError, ShardwiseRuntimeError
from shardwise.comm.redistribute import graph_ops
from shardwise.rules.form import Call, Function, Operand
from shardwise.rules.pointwise import unchanged
from shardwise.rules.registry import rule
from shardwise.tensor.core import reading
from shardwise.tensor.core.spec import Spec, dense_strides, memory_order
from shardwise.tensor.dispatch import planning
from shardwise.tensor.dtensor import DTensor, held_by, wrap
from shardwise.tensor.ops.random import counter, exact
from shardwise.tensor.ops.random.stream import mesh_stream, mode_on

Generator = torch.Generator | None
_CONTIGUOUS = torch.contiguous_format
_VECTOR_BYTES = 32  # the most that a GPU's kernel loads at once
_is_fresh = contextvars.ContextVar("is_fresh", default=False)  # see `_with_fresh_noise`


@rule(torch.Tag.nondeterministic_seeded, always=True)
def on_whole_operands(call: Call) -> Function | None:
    switches = [call.arguments.get(name, True) for name in ("dropout_p", "dropout", "train", "training")]
    if not all(switches):
        return None

    def run(*args: Any, **kwargs: Any) -> Any:
        first = leaves((args, kwargs), DTensor)[0]
        if graph_ops.is_being_traced(first._local):
            raise ShardwiseNotImplementedError(
                f"{op} draws its random numbers on the gathered operands, which torch.compile cannot follow. "
                "Call it from a function decorated with torch.compiler.disable."
            )
        with mesh_stream(first.device_mesh, first.device, generator):
            return planning.run_whole(op, args, kwargs)

    op, generator = call.op, call.arguments.get("generator")
    return run


@rule(*exact.SEQUENTIAL, "exponential_", "bernoulli_.float", always=True)
def filling(call: Call) -> Function:
    op, name, given = call.op, call.op.overloadpacket.__name__, call.arguments
    transform = counter.transform_for(name, given, call.self.dtype)

    def fill(x: DTensor, *args: Any, **kwargs: Any) -> Tensor:
        def draw(plain: Tensor) -> Tensor:
            return op(plain, *args, **kwargs)

        def shard(spec: Spec) -> Tensor:
            if transform and mode_on(spec.device) == "counter":
                draw(torch.empty(1, dtype=spec.dtype, device=spec.device))  # PyTorch checks the arguments
                return counter.shard(spec, transform, given["generator"])
            return _by_kernel(spec, draw, name in exact.SEQUENTIAL)

        return x if x.is_meta else x.copy_(_drawn(shard, x, x.dtype, given["generator"]))

    return fill


def _by_kernel(spec: Spec, draw: exact.Draw, sequential: bool = False) -> Tensor:
    """The local tensor of what PyTorch's kernel draws: on this rank's shard alone, if the mode allows."""
    if mode_on(spec.device) != "shard":
        return exact.shard(spec, draw, sequential)
    blank = torch.empty_permuted(spec.local_shape, _order_of(spec), dtype=spec.dtype, device=spec.device)
    return draw(blank)


def _order_of(spec: Spec) -> list[int]:
    """The local tensor's dims as the single-device tensor has them in memory, outermost first."""
    order = spec.mesh.coordinate is not None and memory_order(spec.shape, spec.strides)
    return order or list(range(len(spec.local_shape)))


def _as_on_replicas(x: DTensor) -> Tensor:
    """The local tensor, dense and aligned. A kernel deals out numbers by address, and replicas must get the same."""
    local, order = reading.local_of(x), _order_of(x._spec)
    is_aligned = not local.storage_offset() * local.itemsize % _VECTOR_BYTES
    if is_aligned and (local if order == sorted(order) else local.permute(order)).is_contiguous():
        return local
    return torch.empty_permuted(local.shape, order, dtype=local.dtype, device=local.device).copy_(local)


def _drawn(shard: Callable[[Spec], Tensor], like: DTensor, dtype: torch.dtype, generator: Generator) -> DTensor:
    """What `shard` takes from the mesh's stream. In a compiled graph that is one operator, run at each call."""
    spec = like._spec.replace(layout=like._layout.without_pending())
    if transforms.has_levels():
        return _drawn_for_samples(shard, spec, like._local, generator)

    def draw(*_: Tensor) -> Tensor:
        with mesh_stream(spec.mesh, spec.device, generator, spec.layout.sharded_axes):
            return shard(spec)

    if graph_ops.is_being_traced(like._local):
        local = graph_ops.record(
            "random", draw, draw, like._local.new_empty(0, dtype=dtype), spec.local_shape, spec.device
        )
    else:
        local = draw()
    return wrap(local, spec.holding(local))


def _drawn_for_samples(shard: Callable[[Spec], Tensor], spec: Spec, like: Tensor, generator: Generator) -> DTensor:
    """Under `torch.func`. Each `vmap` that wants different values adds a dim to one draw, as it does on one device."""
    if any(batch.randomness == "error" for batch in transforms.batches()):
        raise ShardwiseRuntimeError(
            "vmap: called random operation while in randomness error mode. Pass randomness='same' or 'different'."
        )
    batches, stacked = [batch for batch in transforms.batches() if batch.randomness == "different"], spec
    for batch in reversed(batches):
        stacked = stacked.with_layout(stacked.layout.with_dim(0, batch.size))
    if _is_fresh.get() or len(transforms.batch_strides(like)) > len(batches):  # equal samples copy a contiguous draw
        stacked = stacked.replace(strides=None)
    elif batches and mode_on(spec.device) == "exact":
        stacked = stacked.replace(strides=dense_strides(stacked.shape, _order_with_samples(spec, like, batches)))
    with transforms.suspended(), mesh_stream(spec.mesh, spec.device, generator, spec.layout.sharded_axes):
        local = shard(stacked)
    for batch in batches:
        local = torch_private.add_batch_dim(local, 0, batch.level)
    return wrap(local, spec.holding(local))


def _with_fresh_noise(operator: Function) -> Function:
    """Under `torch.func`, PyTorch draws for these into a new contiguous tensor, whatever their operands' strides."""

    def run(*args: Any, **kwargs: Any) -> Any:
        token = _is_fresh.set(True)
        try:
            return operator(*args, **kwargs)
        finally:
            _is_fresh.reset(token)

    return run


def _order_with_samples(spec: Spec, local: Tensor, batches: list[transforms.Batch]) -> list[int] | None:
    """The order in memory of the batch dims and those of `spec`. Only a local tensor shows where the former lie.

    All ranks must draw alike, so they follow the first whose shard shows the most.
    """
    apart = transforms.batch_strides(local)
    if spec.mesh.coordinate is None or any(batch.level not in apart for batch in batches):
        return None
    shape = [*(batch.size for batch in batches), *local.shape]
    strides = [*(apart[batch.level] for batch in batches), *local.stride()]
    mine = json.dumps([0 not in shape and sum(size > 1 for size in shape), memory_order(shape, strides)])
    heard = transforms.call_outside(spec.mesh.everyone.exchange, mine.encode(), "of the strides of a draw")
    return max(map(json.loads, heard), key=lambda each: each[0])[1]


@rule("rand_like", "randn_like", "randint_like", always=True)
def in_likeness(call: Call) -> Function | None:
    name, low = call.op.overloadpacket.__name__, call.arguments.get("low", 0)
    if isinstance(call.arguments.get("high"), Operand):
        return on_whole_operands(call)

    def run(x: DTensor, *bounds: int, generator: Generator = None, **options: Any) -> Tensor:
        made: Any = torch.empty_like(x, **options)
        if transforms.is_batched(made._local) and all(each.randomness == "same" for each in transforms.batches()):
            spec = made._spec.replace(strides=dense_strides(made.shape, made._spec.order))  # one sample serves all
            made = wrap(torch.empty(spec.local_shape, dtype=made.dtype, device=made.device), spec)
        if name == "randint_like":
            return made.random_(low, bounds[-1], generator=generator)
        return (made.uniform_ if name == "rand_like" else made.normal_)(generator=generator)

    return run


@rule("bernoulli.default", "bernoulli.p", always=True)
def coin_flips(call: Call) -> Function:
    @_with_fresh_noise
    def run(x: DTensor, p: float | None = None, *, generator: Generator = None) -> Tensor:
        made = torch.empty_like(x, memory_format=_CONTIGUOUS)
        return _without_gradient(made.bernoulli_(x.detach() if p is None else p, generator=generator), x)

    return run


@rule("bernoulli_.Tensor", always=True)
def weighted_coin_flips(call: Call) -> Function | None:
    """The CPU's kernel compares one uniform number with each probability."""
    gathered: Any = on_whole_operands(call)

    def run(x: Tensor, p: Tensor, *, generator: Generator = None) -> Tensor:
        by_uniform = x.is_cpu or x.is_meta or mode_on(x.device) != "exact"
        if not (isinstance(x, DTensor) and p.is_floating_point() and by_uniform):
            return gathered(x, p, generator=generator)
        chances = p.detach().expand(x.shape)
        _require((chances >= 0) & (chances <= 1), "bernoulli takes probabilities between 0 and 1.")
        uniform = torch.empty_like(x, dtype=torch.promote_types(p.dtype, torch.float32)).uniform_(generator=generator)
        return x.copy_(uniform < chances)

    return run


@rule("normal.Tensor_float", "normal.float_Tensor", "normal.Tensor_Tensor", always=True)
def scaled_normal(call: Call) -> Function | None:
    if len({x.dtype for x in call.operands}) > 1 or not call.operands[0].dtype.is_floating_point:
        return on_whole_operands(call)

    @_with_fresh_noise
    def run(mean: Any, std: Any = 1.0, *, generator: Generator = None) -> Tensor:
        parameters = leaves((mean, std))
        mean, std = map_leaves(Tensor.detach, (mean, std))  # `no_grad` would let a tangent through
        shaped = functools.reduce(torch.add, map(torch.empty_like, leaves((mean, std))))
        made = torch.empty_like(shaped, memory_format=_CONTIGUOUS)
        if isinstance(std, Tensor):
            _require(std >= 0, "normal expects all elements of std >= 0.0.")
            made.normal_(generator=generator).mul_(std)
        else:
            made.normal_(0, std, generator=generator)
        return _without_gradient(made.add_(mean), *parameters)

    return run


def _require(condition: Tensor, message: str) -> None:
    """Checks this rank's shard alone, as a kernel would: an accelerator does so without making the host wait."""
    local = held_by(condition)
    if local.is_meta or graph_ops.is_being_traced(local):
        return
    if not local.is_cpu:
        torch_private.assert_async(local.all(), message)
    elif not local.all():
        raise ShardwiseRuntimeError(message)


def _without_gradient(sample: Tensor, *parameters: Tensor) -> Tensor:
    """PyTorch keeps a sample in the graph of its distribution's parameters, and gives them a gradient of zero."""
    for parameter in parameters:
        if parameter.requires_grad and torch.is_grad_enabled():
            sample = torch.where(torch.ones((), dtype=torch.bool, device=sample.device), sample, parameter)
    return sample


@rule("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout", always=True)
def dropout(call: Call) -> Function:
    """PyTorch's own definition, which comes down to `bernoulli_` or `native_dropout`."""
    if call.p == 0 or (not call.train and 0 <= call.p <= 1):
        return unchanged
    if call.op is torch.ops.aten.dropout.default and 0 < call.p < 1 and call.input.device.type == "cpu":
        return _dropout_on_cpu
    definition: Any = torch_private.composite_kernel(call.op)
    return _with_fresh_noise(functools.partial(planning.decompose, call.op, definition))


@_with_fresh_noise
def _dropout_on_cpu(x: DTensor, p: float, train: bool) -> Tensor:
    """The commonest case, spelled out: following PyTorch's definition takes several times as long on small tensors."""
    return x * torch.ops.aten.empty_like.default(x).bernoulli_(1 - p).div_(1 - p)


@rule("native_dropout", always=True)
def fused_dropout(call: Call) -> Function:
    def run(x: DTensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
        if train is False:
            return x.clone(), torch.ones_like(x, dtype=torch.bool)
        if mode_on(x.device) == "shard" and not (graph_ops.is_being_traced(x._local) or transforms.has_levels()):
            return _fused_on_shard(reading.relayout(x, x._layout.without_pending()), p)
        if mode_on(x.device) == "counter" or x.is_meta:
            kept = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p)
        else:
            mask = functools.partial(_by_kernel, draw=lambda plain: torch.native_dropout(plain, p, True)[1])
            kept = torch.empty_like(x, dtype=torch.bool).copy_(_drawn(mask, x, torch.bool, None))
        return x * kept * (1 / (1 - p) if p < 1 else 0.0), kept

    return run


def _fused_on_shard(x: DTensor, p: float) -> tuple[Tensor, Tensor]:
    spec = x._spec
    with mesh_stream(spec.mesh, spec.device, None, spec.layout.sharded_axes):
        output, kept = torch.native_dropout(_as_on_replicas(x), p, True)
    spec = spec.replace(strides=dense_strides(spec.shape, memory_order(spec.shape, spec.strides)), is_shifted=False)
    return wrap(output, spec.holding(output)), wrap(kept, spec.holding(kept))


@rule("rrelu", "rrelu_with_noise", always=True)
def randomized_relu(call: Call) -> Function | None:
    """In training, only the negative elements draw a number. Otherwise the slope is the mean."""
    if call.training or call.lower > call.upper:
        call.arguments["training"] = True
        return on_whole_operands(call)
    slope, in_place = (call.lower + call.upper) / 2, call.op.overloadpacket.__name__.endswith("_")
    return lambda x, *args, **kwargs: torch.nn.functional.leaky_relu(x, slope, in_place)
