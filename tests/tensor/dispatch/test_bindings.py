from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from shardwise import Shard
from shardwise.tensor.dispatch.interception import Interception
from tests.oracle import place, same
from tests.ranks import on_ranks

# Each gets a tensor of shape (n, 6), and a number k that changes with it.
PREDICTED = {
    "a number": lambda x, k: x * k,
    "sizes one by one": lambda x, k: x.view(len(x), 2, 3),
    "sizes in a tuple": lambda x, k: x.reshape((len(x) * 2, 3)),
    "a torch.Size": lambda x, k: x.expand(torch.Size([k + 1, *x.shape])),
    "one dim for a list": lambda x, k: x.sum(k % 2),
    "keywords that skip a default": lambda x, k: torch.amax(x, keepdim=True),
    "a list of tensors": lambda x, k: torch.cat([x, x], dim=k % 2),
    "a keyword at its default, and not": lambda x, k: torch.add(x, x, alpha=k),
    "a plain tensor": lambda x, k: F.linear(x, torch.ones(k + 1, 6)),
    "a string": lambda x, k: torch.div(x, k + 1, rounding_mode="floor"),
}
LOOKALIKES = {
    "a slice that is sometimes everything": lambda x, k: x[:5],
    "an index": lambda x, k: x[k % 2],
    "a NumPy name": lambda x, k: x.sum(axis=k % 2),
    "one size for two dims": lambda x, k: torch.max_pool2d(x[None], k % 2 + 1),
    "swapped operands": lambda x, k: torch.add(other=x * k, input=x, alpha=2),
    "a number that becomes a float": lambda x, k: torch.dropout(x, k % 2, True),
    "an old signature": lambda x, k: torch.addmm(k, x, k + 1, x, torch.eye(6)),
}


def on_growing_shapes(mesh, function):
    """How many calls were intercepted for each shape."""
    counts = []
    for k in (1, 0, 2, 3, 4):
        x = torch.randn(3 + k, 6)
        cut = place(x, mesh, Shard(0))
        with mock.patch.object(Interception, "call", autospec=True, side_effect=Interception.call) as intercepted:
            result = function(cut, k)
        same(result, function(x, k))
        counts.append(intercepted.call_count)
    return counts


@pytest.mark.parametrize("name", PREDICTED)
@on_ranks(3)
def test_a_binding_is_intercepted_on_its_first_shape_only(mesh, name):
    assert not any(on_growing_shapes(mesh, PREDICTED[name])[1:])


@pytest.mark.filterwarnings("ignore:This overload of addmm")
@pytest.mark.parametrize("name", LOOKALIKES)
@on_ranks(3)
def test_a_binding_that_changes_its_arguments_is_intercepted_on_each_shape(mesh, name):
    assert all(on_growing_shapes(mesh, LOOKALIKES[name]))
