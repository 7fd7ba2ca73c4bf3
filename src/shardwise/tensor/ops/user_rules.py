"""`register_rule`: sharding rules for users' own operators and `autograd.Function`s."""

from __future__ import annotations

import contextlib
import functools
import math
import re
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from shardwise.base import checks, torch_private
from shardwise.base.containers import map_arguments, tensors_among
from shardwise.base.errors import ShardwiseRuntimeError, ShardwiseTypeError, ShardwiseValueError
from shardwise.base.lowering import phase
from shardwise.base.schema import schema_of
from shardwise.base.transforms import call_outside
from shardwise.layout import sharding as shardings
from shardwise.rules import registry
from shardwise.rules.form import Call, Dim, Function, Misfit, Operand, Rule, Site
from shardwise.rules.solver import labels_of
from shardwise.rules.tools.shapes import broadcast
from shardwise.tensor.autograd import functions
from shardwise.tensor.core.meshes import common_mesh
from shardwise.tensor.core.overrides import override
from shardwise.tensor.core.reading import native_apply
from shardwise.tensor.dispatch import kernels, plan_cache
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.ops.random.stream import mesh_stream, mode_on, state_of_generator

_DIM = re.compile(r"[A-Za-z_]|\([A-Za-z]{2,}\)")
_TERM = re.compile(rf"(\.\.\.)?((?:{_DIM.pattern})*)")


def register_rule(
    op: Any, rule: str | Callable[..., str | Function | None], *, summed: str = "", draws: bool = False
) -> None:
    """Says how a kernel runs on shards, so that its operands are no longer gathered. Call it on every rank.

        register_rule(torch.ops.mylib.swiglu, "...,...->...")
        register_rule(torch.ops.mylib.project, "...k,nk->...n", summed="k")
        register_rule(torch.ops.mylib.scan, lambda x, dim: "_j->_j" if dim == 0 else "i_->i_")
        register_rule(FlashAttnFunc, "b_(hg)_,b_h_,b_h_->b_(hg)_")

    The formula names the dims of the tensor arguments, and after the arrow those of the results; for an operator
    that returns nothing, those of the tensor that it writes. A letter that stands in every result may be sharded.
    So may a letter in `summed`, which leaves a `Partial`. Any other dim, and `_`, is made whole first. A leading
    `...` stands for batch dims that broadcast together, and `(hg)` for one dim of `h` groups of `g`. Gradients follow
    from the kernel's own backward, which also runs on the shards.

    For an `autograd.Function`, the formula has a term for each tensor among the arguments of `apply`, also in a list or
    a dataclass. A None gets no term, among the results either. A rule that is a function gets the arguments of
    `forward`, without `ctx`. In compiled code, Dynamo traces the Function's own code where it can, and the rules of the
    operators in it apply.

    A Function's write to an input reaches the caller's tensor, also where it got a copy or a part of that. To find
    writes to raw memory without `ctx.mark_dirty`, the first call clones such inputs and compares them afterwards, which
    waits for a GPU. Later calls do so only for the inputs that it left alone, and raise if they write to one: on a GPU,
    by a device-side assertion.

    Args:
        op: A `torch.library.custom_op`, an entry of `torch.ops`, a name such as "mylib::swiglu", or a subclass of
            `torch.autograd.Function`.
        rule: A formula, or a function of the operator's arguments, defaults filled in, in which a tensor shows only
            `shape`, `ndim` and `dtype`. It returns a formula; or a function that computes the operator from others,
            on the DTensors; or None, to gather.
        summed: The letters that the operator sums over, so that its results on the shards add up to the whole.
        draws: Whether the Function draws random numbers, as for dropout. Replicas then draw alike, and shards apart.
    """
    is_function = isinstance(op, type) and issubclass(op, torch.autograd.Function)
    names = [] if is_function else names_of(op)
    checks.expect_each("summed", list(summed) if isinstance(summed, str) else summed, str, 'letters, such as "k"')
    checks.expect_flags(draws=draws)
    if draws and not is_function:
        raise ShardwiseValueError(f"draws=True is for an autograd.Function, and {op} is an operator. Wrap it in one.")
    if isinstance(rule, str):
        _parse(rule, summed)
    elif not callable(rule):
        raise ShardwiseTypeError(f'A rule is a formula such as "ik,kj->ij", or a function, and not {rule!r}.')

    if is_function:
        override(op)(functools.partial(_apply, op, rule, tuple(summed), bool(draws)))
        return

    def find(call: Call) -> Rule | Function | None:
        answer = _checked(rule if isinstance(rule, str) else ask(rule, call), call.op)
        if not isinstance(answer, str):
            return answer
        found = _rule_of(call.operands, answer, tuple(summed), call.op)
        found.any_sizes = isinstance(rule, str)  # a function has seen the shapes
        return found

    registry.rule(*names, replace=True)(find)
    plan_cache.forget()


def _checked(answer: Any, op: Any) -> Any:
    if answer is None or isinstance(answer, str) or callable(answer):
        return answer
    raise ShardwiseTypeError(f"The rule of {op} returned {answer!r}. Return a formula, a function or None.")


def _apply(cls: Any, rule: Any, summed: tuple[str, ...], draws: bool, *args: Any) -> Any:
    """An `autograd.Function` with a rule is applied to plain shards, so autograd records its own node."""
    answer = rule if isinstance(rule, str) else _checked(rule(*functions.all_arguments(cls, args)), cls.__name__)
    if callable(answer):
        return answer(*functions.all_arguments(cls, args))

    def kernel(site: Site, *shards: torch.Tensor) -> Any:
        remaining = iter(shards)
        with stream(site.shardings.values()) if draws else _without_draws(cls, args, device):
            return native_apply.__get__(None, cls)(*map_arguments(lambda _: next(remaining), args))

    def stream(split: Iterable[shardings.DimSharding]) -> contextlib.AbstractContextManager[None]:
        mesh = common_mesh([x._spec for x in tensors if isinstance(x, DTensor)], cls.__name__)
        return mesh_stream(mesh, device, None, tuple(axis for each in split for axis in shardings.axes_of(each)))

    tensors = tensors_among(args)
    device = next(x.device for x in tensors if isinstance(x, DTensor))
    if answer is not None and (not draws or mode_on(device) == "shard"):
        with contextlib.suppress(Misfit):
            return kernels.run(cls, tensors, kernel, _rule_of, answer, summed, cls.__name__, given=args)
    with stream(()) if draws else contextlib.nullcontext():
        return functions.apply_to_whole(cls, args)


@contextlib.contextmanager
def _without_draws(cls: Any, args: tuple[Any, ...], device: torch.device) -> Iterator[None]:
    """Only the first call with these options is watched, which spares a steady step, and a CUDA graph's capture."""
    trial = _trial(cls, device, *[x != 0 for x in args if isinstance(x, bool | float)])
    if trial.is_passed or device.type == "meta" or phase.lowering:
        yield
        return
    state_of, _ = state_of_generator(device, None)
    before = bytes(call_outside(lambda: state_of().numpy()))
    yield
    if before != bytes(call_outside(lambda: state_of().numpy())):
        raise ShardwiseRuntimeError(
            f"{cls.__name__} drew random numbers from this rank's generator, so replicas could differ, or shards get "
            "the same numbers. Pass draws=True to its register_rule."
        )
    trial.is_passed = True


@functools.lru_cache(1024)
def _trial(*call: Any) -> types.SimpleNamespace:
    return types.SimpleNamespace(is_passed=False)


def ask(rule: Callable[..., Any], call: Call) -> Any:
    """Calls `rule` as the operator was called, with the defaults filled in."""
    arguments = dict(call.arguments)
    return rule(*[arguments.pop(name) for name in schema_of(call.op).positional], **arguments)


def names_of(op: Any) -> list[str]:
    """The registry's name for each overload of `op`."""
    found = op
    if isinstance(op, str) and "::" in op:
        found = torch.ops
        for part in op.replace("::", ".").split("."):
            found = getattr(found, part, None)
    elif isinstance(op, torch.library.CustomOpDef):
        found = torch_private.overload_of(op)
    if isinstance(found, torch_private.OpOverloadPacket):
        return [name for overload in found.overloads() for name in names_of(getattr(found, overload))]
    if isinstance(found, torch_private.OpOverload):
        return [found.name() if "." in found.name() else f"{found.name()}.default"]
    if isinstance(op, str):
        raise ShardwiseValueError(f'There is no operator {op!r}. Define it first, and name it as "library::name".')
    raise ShardwiseTypeError(
        f"{op!r} is no operator. Pass a torch.library.custom_op, an entry of torch.ops or an autograd.Function. A "
        "Python function needs no rule if it calls PyTorch's operators; to run one on the local tensors, use "
        "shardwise.local_map."
    )


class _Term(NamedTuple):
    batched: bool
    dims: list[Dim]


def _parse(formula: str, summed: Sequence[str]) -> tuple[list[_Term], list[_Term]]:
    sides = [[_TERM.fullmatch(term) for term in side.split(",")] for side in "".join(formula.split()).split("->")]
    if len(sides) != 2 or not all(sides[0] + sides[1]):
        raise ShardwiseValueError(
            f'{formula!r} is no formula. Write one like "...ik,kj->...ij": a letter or _ for each dim, after an '
            "optional ... for batch dims, with commas between tensors and an arrow before the results."
        )
    operands, results = (
        [_Term(bool(term[1]), list(map(_dim, _DIM.findall(term[2])))) for term in side if term] for side in sides
    )
    letters = [labels_of(term.dims) for term in results]
    if any(len(set(own)) < len(own) for own in letters):
        raise ShardwiseValueError(f"A result in {formula!r} has a letter twice. Write _ for all but one of those dims.")
    given, made = ({label for term in side for label in labels_of(term.dims)} for side in (operands, results))
    if any(letter not in given or letter in made for letter in summed):
        raise ShardwiseValueError(
            f"summed={''.join(summed)!r} does not fit {formula!r}: a summed letter stands in an operand, and in no "
            "result."
        )
    return operands, results


def _dim(text: str) -> Dim:
    return None if text == "_" else text if len(text) == 1 else tuple(text[1:-1])


def _rule_of(operands: Sequence[Operand], formula: str, summed: Sequence[str], op: Any) -> Rule:
    summed = [letter for letter in summed if letter not in formula.partition("->")[2]]  # as with reduction="none"
    terms, results = _parse(formula, summed)
    spare = [x.ndim - len(term.dims) for x, term in zip(operands, terms)]
    if len(terms) != len(operands) or any(n < 0 or (n and not term.batched) for n, term in zip(spare, terms)):
        raise ShardwiseValueError(
            f"The rule {formula!r} does not fit {op} on tensors of shapes {[x.shape for x in operands]}. "
            "It needs one term for each tensor, and one letter for each dim that ... does not cover."
        )
    batches, batch = broadcast([x.shape[:count] for x, count in zip(operands, spare)])
    dims = {x: [*leading, *term.dims] for x, leading, term in zip(operands, batches, terms)}
    made = [[*(batch if term.batched else ()), *term.dims] for term in results]
    sizes = _sizes(dims)
    products = [dim for own in (*dims.values(), *made) for dim in own if isinstance(dim, tuple)]
    if unknown := [letter for letter in labels_of(products) if letter not in sizes]:
        raise ShardwiseValueError(
            f"The rule {formula!r} of {op} does not tell the size of {unknown[0]}. Of the letters in parentheses, all "
            "but one must also stand alone in an operand."
        )
    return Rule(dims, made, summed=list(summed), sizes=sizes)


def _sizes(dims: dict[Operand, list[Dim]]) -> dict[Any, int]:
    """Of the letters that stand alone, and then of the one that is left in each pair of parentheses."""
    pairs = [pair for x, own in dims.items() for pair in zip(own, x.shape)]
    sizes: dict[Any, int] = {dim: size for dim, size in pairs if isinstance(dim, str)}
    for dim, size in pairs:
        if isinstance(dim, tuple) and len(left := [letter for letter in dim if letter not in sizes]) == 1:
            sizes[left[0]] = size // max(math.prod(sizes.get(letter, 1) for letter in dim), 1)
    return sizes
