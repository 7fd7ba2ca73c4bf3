"""Finds the rule of an operator: by its name, by that of its functional form, or by its tags.

A rule function takes the `Call` and answers with one of:
- a `Rule`;
- a function of the operator's arguments that computes it from other operators on distributed tensors;
- None, to leave it to PyTorch's decomposition or, failing that, to gathering the operands.

It is asked only if some operand is sharded, partial or reduced, unless it is registered with `always`.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from shardwise.base import torch_private
from shardwise.base.errors import ShardwiseValueError
from shardwise.base.schema import schema_of
from shardwise.rules.form import Call, Function, Rule

RuleFunction = Callable[[Call], Rule | Function | None]
F = TypeVar("F", bound=RuleFunction)


class Entry(NamedTuple):
    function: RuleFunction
    always: bool


_entries: dict[str | torch.Tag, Entry] = {}


def rule(*keys: str | torch.Tag, always: bool = False, replace: bool = False) -> Callable[[F], F]:
    """Registers a rule function for tags and for operators, named as "sum", "max.dim" or "mylib::op".

    Only users' rules may `replace` another. Among ours, the order of imports would pick the winner.
    """
    names = [key if not isinstance(key, str) or "::" in key else f"aten::{key}" for key in keys]

    def register(function: F) -> F:
        if not replace and (taken := [name for name in names if name in _entries]):
            other = _entries[taken[0]].function
            raise ShardwiseValueError(f"{taken[0]} has a rule already, in {other.__module__}. Extend that one.")
        _entries.update(dict.fromkeys(names, Entry(function, always)))
        find.cache_clear()
        return function

    return register


@functools.cache
def find(op: Any) -> Entry | None:
    for candidate in (op, functional_form(op)):
        if candidate is not None:
            name = candidate.name()
            base, _, overload = name.partition(".")
            if entry := _entries.get(f"{base}.{overload or 'default'}") or _entries.get(base):
                return entry
    tags = {*op.tags, *getattr(functional_form(op), "tags", ())}
    return next((entry for key, entry in _entries.items() if not isinstance(key, str) and key in tags), None)


@functools.cache
def functional_form(op: Any) -> Any | None:
    """`add.Tensor` for `add_.Tensor`, `__and__.Tensor` for `__iand__.Tensor`; None if `op` is not in-place."""
    name, _, overload = op.name().partition("::")[2].partition(".")
    if name.endswith("__"):
        functional = f"__{name[3:]}" if name.startswith("__i") else None
    else:
        functional = name[:-1] if name.endswith("_") else None
    packet = getattr(getattr(torch.ops, op.namespace), functional, None) if functional else None
    if not isinstance(packet, torch_private.OpOverloadPacket):
        return None
    # The names of overloads need not match: `transpose_` is `transpose.int`, and `pow_.Scalar` is `pow.Tensor_Scalar`.
    namesake = getattr(packet, overload or "default", None)
    candidates = [*filter(None, [namesake]), *(getattr(packet, other) for other in packet.overloads())]
    return next((candidate for candidate in candidates if _argument_types(candidate) == _argument_types(op)), namesake)


def _argument_types(op: Any) -> list[str]:
    return list(schema_of(op).types.values())
