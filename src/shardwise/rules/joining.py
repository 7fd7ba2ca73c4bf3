"""Joining and padding."""

from shardwise.rules.form import Call, Dim, Rule
from shardwise.rules.registry import rule


@rule("cat", "concat", "concatenate")
def concatenation(call: Call) -> Rule:
    parts = [x for x in call.tensors if x.shape != (0,)] or call.tensors  # PyTorch skips these, whatever the ndim
    dims = parts[0].labels([call.dim])
    return Rule(dict.fromkeys(parts, dims), [dims], unread=[x for x in call.tensors if x not in parts])


@rule("stack")
def stack(call: Call) -> Rule:
    dims = call.tensors[0].labels()
    result: list[Dim] = dims.copy()
    result.insert(call.dim % (len(dims) + 1), None)
    return Rule(dict.fromkeys(call.tensors, dims), [result], takes_empty=True)
