"""Calling an operator, or a function in its place, with the arguments of a call."""

from typing import Any

from shardwise.base.schema import schema_of
from shardwise.rules.form import Call, Function


def by_name(call: Call, function: Function) -> Function:
    """A function of the operator's arguments that hands them all to `function` by name, defaults included."""
    known = call.arguments
    return lambda *args, **kwargs: function(**{**known, **dict(zip(known, args)), **kwargs})


def with_arguments(call: Call, **changes: Any) -> Function:
    """The operator with some of its arguments replaced."""
    op, known = call.op, call.arguments
    positional = schema_of(op).positional

    def run(*args: Any, **kwargs: Any) -> Any:
        arguments = {**known, **dict(zip(known, args)), **kwargs, **changes}
        return op(*[arguments.pop(name) for name in positional], **arguments)  # dispatch is quickest by position

    return run
