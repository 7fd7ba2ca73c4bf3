import ast
import functools
import inspect

import pytest
import torch
from torch.nn import functional as F

from shardwise import Replicate, Shard
from tests.oracle import check
from tests.ranks import on_ranks

randn = functools.partial(torch.randn, requires_grad=True)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@on_ranks(2)
def test_the_weight_counts(mesh, reduction):
    def loss(x, y, weight):
        return F.l1_loss(x, y, reduction=reduction, weight=weight.abs())

    operands = randn(5, 3), randn(5, 3), randn(5, 3)
    for placements in ([[Shard(0)]] * 3, [[Shard(0)], [Replicate()], [Shard(1)]]):
        check(mesh, loss, *operands, placements=placements)


@on_ranks(2)
def test_the_weight_counts_in_compiled_code(mesh):
    torch.compiler.reset()
    weighted = functools.partial(F.l1_loss, weight=torch.rand(5, 3))
    check(mesh, torch.compile(lambda x, y: weighted(x, y), backend="aot_eager"), randn(5, 3), randn(5, 3))


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_the_function_still_scripts():
    x, y, weight = torch.rand(3, 4)
    assert torch.jit.script(F.l1_loss)(x, y, weight=weight) == ((x - y).abs() * weight).sum() / weight.sum()


def test_no_other_function_of_the_module_drops_an_argument():
    dropping = set()
    for function in [x for x in ast.parse(inspect.getsource(F)).body if isinstance(x, ast.FunctionDef)]:
        for call in ast.walk(function):
            if isinstance(call, ast.Call) and getattr(call.func, "id", "") == "handle_torch_function":
                passed = {x.id for part in call.args[2:] + call.keywords for x in ast.walk(part) if type(x) is ast.Name}
                dropping |= {(function.name, x.arg) for x in function.args.args if x.arg not in passed}
    assert dropping <= {("l1_loss", "weight")}
