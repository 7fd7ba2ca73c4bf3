"""What an operator's schema and tags say, read once."""

import functools
from typing import Any

import torch

from shardwise.base import torch_private


class Schema:
    """Get one from `schema_of`.

    Attributes:
        names: Of all arguments, in order. `positional` leaves out the keyword-only ones.
        types: By name, as the schema spells them.
        defaults: Of the arguments that have one.
        written: The arguments that the operator writes.
        may_view: A result may share memory with an operand.
        rebinds: It changes what its operand is a view of, as `t_` and `resize_` do.
    """

    def __init__(self, op: Any) -> None:
        schema, name = torch_private.schema(op), op.overloadpacket.__name__
        arguments, results = schema.arguments, schema.returns
        self.names = [x.name for x in arguments]
        self.positional = [x.name for x in arguments if not x.kwarg_only]
        self.types = {x.name: str(x.type) for x in arguments}
        self.defaults = {x.name: x.default_value for x in arguments if x.has_default_value()}
        self.written = [x.name for x in arguments if x.is_write]
        self.has_out = any(x.is_out for x in arguments)
        aliases = any(x.alias_info and not x.alias_info.is_write for x in results)
        self.may_view = (aliases and name not in ("to", "pin_memory")) or name == "_unsafe_view"
        self.rebinds = torch.Tag.inplace_view in op.tags
        self.returns_tensors = any("Tensor" in str(x.type) for x in results)
        self._blank = dict.fromkeys(self.names) | self.defaults

    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """All arguments of a call, in the schema's order, with the defaults filled in."""
        return {**self._blank, **dict(zip(self.names, args)), **kwargs}


schema_of = functools.cache(Schema)
