"""`torch.distributed`'s own collectives on DTensors. Each rank takes part with the global value.

So `dist.all_reduce(loss)` gives the loss times the number of ranks, whether or not its sum was still pending.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.distributed as dist

from shardwise.base import torch_private
from shardwise.base.errors import ShardwiseRuntimeError
from shardwise.base.memory import fresh_copy
from shardwise.rules.form import Call, Function
from shardwise.rules.registry import rule
from shardwise.tensor import aliasing, audit, redistribute
from shardwise.tensor.arguments import leaves, map_leaves
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.raw_memory import is_whole

# All but the sends write their first argument, though most schemas do not say so.
_SAME_RESULT_ON_ALL = """
    c10d::allreduce_ c10d::allreduce_coalesced_ c10d::broadcast_ c10d::allgather_ c10d::_allgather_base_
    c10d::allgather_coalesced_ c10d::allgather_into_tensor_coalesced_
    _c10d_functional::all_reduce_ _c10d_functional::all_reduce_coalesced_ _c10d_functional::broadcast_
""".split()  # noqa: SIM905
_RESULT_BY_RANK = """
    c10d::reduce_ c10d::gather_ c10d::scatter_ c10d::alltoall_ c10d::alltoall_base_
    c10d::reduce_scatter_ c10d::_reduce_scatter_base_ c10d::reduce_scatter_tensor_coalesced_
""".split()  # noqa: SIM905
_POINT_TO_POINT = """
    c10d::send c10d::recv_ c10d::recv_any_source_
    _c10d_functional::isend _c10d_functional::irecv _c10d_functional::batch_p2p_ops
""".split()  # noqa: SIM905


@rule(*_SAME_RESULT_ON_ALL, *_RESULT_BY_RANK, *_POINT_TO_POINT, always=True)
def collective(call: Call) -> Function:
    return functools.partial(_run, call.op)


@torch.no_grad()
def _run(op: Any, *args: Any, **kwargs: Any) -> Any:
    written = [] if op.name().endswith("send") else leaves(args[0], DTensor)
    spread = [x for x in leaves(args, DTensor) if not is_whole(x)]
    for tensor in spread:
        _check(op, tensor, any(tensor is x for x in written), args)
    wholes = {id(x): redistribute.whole(x).detach() for x in leaves(args, DTensor)}
    wholes |= {id(x): fresh_copy(wholes[id(x)]) for x in spread}  # a gathered value may be shared with other readers
    result = op(*map_leaves(lambda x: wholes[id(x)], args, DTensor), **kwargs)
    if any(not is_whole(x) for x in written):
        _wait(result)
    for tensor in written:
        if is_whole(tensor):
            aliasing.cell_of(tensor).exposed = True  # the write may still be under way
            aliasing.note_write(tensor)
        else:
            tensor.copy_(wholes[id(tensor)])
    originals = {id(wholes[id(x)]): x for x in written}
    return map_leaves(lambda x: originals.get(id(x), x), result)


def _check(op: Any, tensor: DTensor, is_written: bool, args: tuple[Any, ...]) -> None:
    layout, group = tensor._layout, _script_object(args, "ProcessGroup")
    holders = tensor.device_mesh.group(tuple(sorted(layout.cut_axes + layout.partial_axes))).ranks
    if op.name() in _POINT_TO_POINT:
        fault = "only some ranks make this call"
    elif is_written and op.name() in _RESULT_BY_RANK:
        fault = "this call gives each of them another result"
    elif group is not None and not set(holders) <= set(dist.get_process_group_ranks(dist.ProcessGroup.unbox(group))):
        fault = "some of them are not in this group"
    else:
        return
    raise ShardwiseRuntimeError(
        f"torch.distributed's {op.overloadpacket.__name__.strip('_')} got {audit.describe(tensor)}. Ranks "
        f"{list(holders)} hold its value together, and {fault}. Pass its full_tensor(), taken on all of them, or its "
        "to_local() for this rank's shard."
    )


def _wait(result: Any) -> None:
    work = _script_object(result if isinstance(result, tuple) else (result,), "Work")
    if work is not None:
        dist.Work.unbox(work).wait()
    else:
        for tensor in leaves(result):
            torch_private.wait_tensor(tensor)


def _script_object(values: tuple[Any, ...], kind: str) -> Any:
    """Operators see process groups and their work in a box."""
    boxes = (value for value in values if isinstance(value, torch.ScriptObject))
    return next((box for box in boxes if torch_private.script_class_of(box) == kind), None)
