"""Noticing, while Dynamo traces, a write to a module's moved input or to the tensor that it is a copy of.

These functions get Dynamo's variables: see `torch_private.call_on_variables`. They leave nothing in the graph.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.fx import Node

from shardwise.base import torch_private, transforms
from shardwise.base.torch_private import Tracing
from shardwise.tensor.compile import nodes
from shardwise.tensor.core.aliasing import version_of
from shardwise.tensor.dtensor import DTensor, held_by


def note(tracing: Tracing, original: Any, copy: Any) -> None:
    if _fake(node := copy.as_proxy().node) is not _fake(original.as_proxy().node):
        tracing.notes[node] = original, _writes_behind(original), _writes_to(node)


def original_if_written(tracing: Tracing, copy: Any) -> Any:
    """Where the graph must pass a write on to. If it may break, eager code does that, since it sees all aliases."""
    if (node := copy.as_proxy().node) not in tracing.notes:
        return None
    original, writes_to_original, writes = tracing.notes[node]
    if _writes_behind(original) != writes_to_original:
        tracing.break_graph(
            "A module got a moved copy of an input that was then written to under another name. Pass a clone()."
        )
    if _writes_to(node) == writes:
        return None
    if not tracing.is_one_graph:
        tracing.break_graph("A module wrote to a moved copy of its input. Shardwise passes that on outside the graph.")
    tracing.notes[node] = original, writes_to_original + 1, _writes_to(node)
    return original


def _fake(node: Any) -> Any:
    return node.meta.get("example_value")


def _memory(node: Node) -> Tensor:
    return transforms.innermost(held_by(_fake(node)))


def _writes_behind(original: Any) -> int:
    """A DTensor that was made of a plain tensor shares its memory, though Dynamo's fakes of them do not."""
    node = original.as_proxy().node
    is_of_plain = node.target is nodes.node and not isinstance(_fake(node.args[1]), DTensor)
    return _writes_to(node) + (_writes_to(node.args[1]) if is_of_plain else 0)


def _writes_to(node: Node) -> int:
    """Each `.data` has a version of its own, so this looks at all views that the graph has made."""
    memory, aliases = _memory(node), [node]
    for alias in aliases:
        users = [user for user in alias.users if isinstance(_fake(user), Tensor) and user not in aliases]
        aliases += [user for user in users if torch_private.is_alias_of(_memory(user), memory)]
    return sum(version_of(_memory(x)) for x in aliases if x is node or x.target is torch_private.get_data)
