"""Linear layers that compute while the collective beside them travels. Only large ones do, and only over a wire.

Where the output features are sharded, backward sums the input's gradient over the ranks. Autograd's own node makes both
gradients at once. Here each has a node, and the weight's runs during that sum.

Where the input features are sharded, forward sums the result. A style that is about to take that sum says so with
`expect_sum`. The product then runs in chunks of rows, and each is summed while the next is computed.
"""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwise.base import torch_private, transforms
from shardwise.comm.collectives import background
from shardwise.comm.collectives.group import Group
from shardwise.comm.collectives.subject import sending
from shardwise.comm.mesh.device_mesh import DeviceMesh
from shardwise.comm.redistribute import transit
from shardwise.layout import sharding as shardings
from shardwise.rules import matmul
from shardwise.rules.form import Call, Function, Rule, Site
from shardwise.rules.registry import rule
from shardwise.rules.tools.dtypes import product_dtype
from shardwise.tensor.core import history
from shardwise.tensor.core.aliasing import version_of
from shardwise.tensor.core.watch import counting_writes
from shardwise.tensor.dtensor import DTensor

_CHUNKS = 4  # the last one's sum has nothing to hide behind, and each costs a collective's latency


class _Expected(NamedTuple):
    mesh: DeviceMesh
    operands: Sequence[Any]


class StartedSum(NamedTuple):
    """The sum of `term` among `ranks`, in chunks."""

    term: Tensor
    version: int
    ranks: tuple[int, ...]
    chunks: list[background.Handle[Tensor]]

    def is_of(self, x: DTensor) -> bool:
        """Whether `x` is still that term. Only its cell counts a write through `.data`."""
        is_unchanged = version_of(self.term) == self.version and not (x._cell and x._cell.writes)
        return x._local is self.term and is_unchanged

    def wait(self) -> Tensor:
        return _joined([chunk.wait() for chunk in self.chunks], self.term.shape)


class _Layer(threading.local):
    expected: _Expected | None = None
    started: StartedSum | None = None


_layer = _Layer()


def expect_sum(mesh: DeviceMesh, operands: Sequence[Any]) -> None:
    """The caller will sum the next product along `mesh`, and must call `take_sum`. Ranks compare `operands`."""
    _layer.expected = _Expected(mesh, operands)


def take_sum() -> StartedSum | None:
    """The expected sum, if the product has started it. Its own result is the pending sum all the same."""
    started, _layer.started, _layer.expected = _layer.started, None, None
    return started


@rule("linear")
def linear(call: Call) -> Rule | None:
    found = matmul.linear(call)
    if found is not None and call.input.ndim > 1 and background.has_wire(call.input.device):
        found.kernel = functools.partial(_kernel, call.input.ndim - 1, call.input.dtype, call.input.device)
        found.kernel_is_optional = True
    return found


def _kernel(batch_dims: int, dtype: torch.dtype, device: torch.device, site: Site) -> Function | None:
    """It goes by global sizes, so that all ranks choose alike."""

    def is_large(features: str) -> bool:
        labels: list[Any] = [*range(batch_dims), features]
        axes = [axis for label in labels for axis in shardings.axes_of(site.shardings.get(label, ()))]
        count = math.prod(site.sizes[label] for label in labels) // site.mesh.size(axes)
        return background.is_worth_hiding(count * dtype.itemsize, device)

    if dtype.is_floating_point and site.is_sharded("in") and is_large("out"):
        summed = site.mesh.peers(site.coordinate, tuple(sorted(shardings.axes_of(site.shardings["in"]))))
        return functools.partial(_summed_in_chunks, summed)
    return _weight_last if dtype.is_floating_point and site.is_sharded("out") and is_large("in") else None


def _are_ordinary(*operands: Tensor | None) -> bool:
    """Anything else is left to PyTorch: a compiler's tensors, a transform, and operands that it will refuse."""
    given = [x for x in operands if x is not None]
    if transforms.is_active() or not all(type(x) in (Tensor, torch.nn.Parameter) for x in given):
        return False
    return all(x.layout is torch.strided for x in given) and len({(product_dtype(x), x.device) for x in given}) == 1


def _weight_last(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """What it saves depends on nothing that a checkpoint's recomputation would find changed."""
    if not (torch.is_grad_enabled() and input.requires_grad and weight.requires_grad):
        return F.linear(input, weight, bias)
    return (
        _recorded(_whole, input, weight, bias) if _are_ordinary(input, weight, bias) else F.linear(input, weight, bias)
    )


def _summed_in_chunks(ranks: tuple[int, ...], input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    expected, _layer.expected = _layer.expected, None
    if expected is None or not _are_ordinary(input, weight, bias) or input.device != expected.mesh.device:
        return F.linear(input, weight, bias)
    group: Group = expected.mesh.everyone
    if group.ranks != ranks or not group.has_wire:
        return F.linear(input, weight, bias)
    about = history.of_all([x for x in expected.operands if isinstance(x, DTensor)], expected.mesh.grid)
    chunks = []

    def compute(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        terms = []
        for rows in x.flatten(0, -2).tensor_split(_CHUNKS):
            terms.append(F.linear(rows, weight, bias))
            chunks.append(sending(about, background.start, functools.partial(group.all_reduce, terms[-1]), x.device))
        return _joined(terms, (*x.shape[:-1], len(weight)))

    term = counting_writes(_recorded(compute, input, weight, bias))
    _layer.started = StartedSum(term, version_of(term), ranks, chunks)
    return term


def _whole(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x.flatten(0, -2), weight, bias).unflatten(0, x.shape[:-1])


def _joined(chunks: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
    return torch.cat(list(chunks)).view(shape).detach()


def _recorded(compute: Callable[..., Tensor], input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`compute` gives the values of the product, and this its graph.

    The graph comes first: a checkpoint's recomputation stops when the last tensor is saved, and so skips this product.
    """
    dtype = product_dtype(input)
    x, weight, bias = input.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    shape, result = (*x.shape[:-1], len(weight)), None
    if torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in (x, weight, bias)):
        token = _weight_gradient(weight, bias, [x], shape)
        result = _input_gradient(x, token, [weight])
        if token.requires_grad:
            transit.postpone(token.grad_fn, input)
    with torch.no_grad():
        values = compute(x, weight, bias)
    if result is None:
        return values.detach()
    result.data = values
    return result


def _without_data(like: Tensor, shape: Sequence[int]) -> Tensor:
    return like.new_empty_strided(shape, [0] * len(shape))


# Each node gets the other factor in a list. That makes no edge, for which the engine would hold the factor's own node
# back. It is still saved with its graph, so the gradients can be differentiated again.


class _WeightGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, bias: Tensor | None, x: list[Tensor], shape: Sequence[int]) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*(x if weight.requires_grad else ()))
        return _without_data(weight, shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return None, None, None, None
        rows, (for_weight, for_bias, _, _) = gradient.reshape(_as_matrix(gradient)), ctx.needs_input_grad
        x = ctx.saved_tensors[0] if for_weight else None
        return (
            None if x is None else rows.t().mm(x.reshape(_as_matrix(x))),
            rows.sum(0) if for_bias else None,
            None,
            None,
        )


class _InputGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, token: Tensor, weight: list[Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*(weight if x.requires_grad else ()))
        return _without_data(x, token.shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None or not ctx.needs_input_grad[0]:
            return None, gradient, None
        rows, (weight,) = gradient.reshape(_as_matrix(gradient)), ctx.saved_tensors
        return rows.mm(weight).view(*gradient.shape[:-1], weight.shape[1]), rows.view(gradient.shape), None


def _as_matrix(x: Tensor) -> tuple[int, int]:
    return math.prod(x.shape[:-1]), x.shape[-1]


_weight_gradient, _input_gradient = (
    torch_private.native_apply().__get__(None, node) for node in (_WeightGradient, _InputGradient)
)
