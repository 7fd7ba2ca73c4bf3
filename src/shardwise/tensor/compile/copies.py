"""Noticing, while Dynamo traces, a write to a module's moved input or to the tensor that it is a copy of.

These functions get Dynamo's variables: see `torch_private.call_on_variables`. They leave nothing in the graph.
"""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node

from shardwise.base import torch_private, transforms
from shardwise.base.errors import ShardwiseRuntimeError
from shardwise.base.torch_private import Tracing
from shardwise.tensor.compile import nodes
from shardwise.tensor.core.aliasing import extent_of, version_of
from shardwise.tensor.dtensor import DTensor, held_by


def note(tracing: Tracing, original: Any, copy: Any) -> None:
    if _fake(node := copy.as_proxy().node) is not _fake(original.as_proxy().node):
        tracing.notes[node] = original, _writes_behind(original), _writes_to(node)


def original_if_written(tracing: Tracing, copy: Any, *arguments: Any) -> Any:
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
    others = [_callers(tracing, x.as_proxy().node) for x in arguments]
    if sum(_share_elements(_callers(tracing, node), other) for other in others) > 1:
        tracing.break_graph(
            "A module wrote to a moved copy of an input that shares memory with another input. Pass a clone()."
        )
    tracing.notes[node] = original, writes_to_original + 1, _writes_to(node)
    return original


def end_call(tracing: Tracing, copy: Any) -> None:
    """The module may have returned its copy. On one device that is the input itself."""
    if (node := copy.as_proxy().node) in tracing.notes:
        last = next(iter(reversed(node.graph.nodes)))
        tracing.at_end(functools.partial(_refuse_later_write, node, _writes_to(node), _callers(tracing, node), last))


def _refuse_later_write(copy: Node, writes: int, source: Node, last: Node, finished: GraphModule) -> None:
    if _writes_to(copy) == writes:
        return
    tensors = [x for x in finished.graph.nodes if isinstance(_fake(x), Tensor)]
    aliases = [x for x in tensors if torch_private.is_alias_of(_memory(x), _memory(source))]
    later = [user for x in aliases for user in x.users if user > last]
    if later or any(x.op in ("placeholder", "get_attr") for x in aliases):
        raise ShardwiseRuntimeError(
            f"A module returned its input, of shape {tuple(_fake(copy).shape)}, or gave it to a hook, as a copy in "
            "another layout. Compiled code then writes to that copy, which would miss the input. Write `y = y + z` for "
            "`y += z`."
        )


def _callers(tracing: Tracing, node: Node) -> Node:
    """The tensor that the caller passed for this argument."""
    return _callers(tracing, tracing.notes[node][0].as_proxy().node) if node in tracing.notes else _source_of(node)


def _share_elements(first: Node, second: Node) -> bool:
    if not torch_private.is_alias_of(_memory(first), _memory(second)):
        return False
    fakes = _fake(first), _fake(second)
    is_known = all(type(n) is int for x in fakes for n in (*x.shape, *x.stride(), held_by(x).storage_offset()))
    return not is_known or DTensor in map(type, fakes) or extent_of(fakes[0]).meets(extent_of(fakes[1]))


def _fake(node: Any) -> Any:
    return node.meta.get("example_value")


def _memory(node: Node) -> Tensor:
    return transforms.innermost(held_by(_fake(node)))


def _source_of(node: Any) -> Node:
    """A DTensor that was made of a plain tensor shares its memory, though Dynamo's fakes of them do not."""
    return node.args[1] if node.target is nodes.node and not isinstance(_fake(node.args[1]), DTensor) else node


def _writes_behind(original: Any) -> int:
    node = original.as_proxy().node
    return sum(map(_writes_to, {node, _source_of(node)}))


def _writes_to(node: Node) -> int:
    """Each `.data` has a version of its own, so this looks at all views that the graph has made."""
    memory, aliases = _memory(node), [node]
    for alias in aliases:
        users = [user for user in alias.users if isinstance(_fake(user), Tensor) and user not in aliases]
        aliases += [user for user in users if torch_private.is_alias_of(_memory(user), memory)]
    return sum(version_of(_memory(x)) for x in aliases if x is node or x.target is torch_private.get_data)
