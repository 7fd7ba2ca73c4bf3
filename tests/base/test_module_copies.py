import threading

import pytest
import torch
from torch import nn

from shardwise.base.module_copies import copy_without_weights


@pytest.mark.parametrize("deep", [False, True])
def test_the_copy_has_substitutes_ties_and_no_hooks(deep):
    model, calls = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2)), []
    model[2].weight, model.table, model.notes, model.lock = model[0].weight, torch.ones(3), [], threading.Lock()
    model[0].register_forward_hook(lambda *args: calls.append(args))

    twin = copy_without_weights(model, lambda x: torch.empty_like(x, device="meta"), deep=deep).eval()
    assert twin(torch.ones(3, 2, device="meta")).is_meta and not calls
    assert all(x.is_meta for x in (*twin.parameters(), *twin.buffers(), twin.table))
    assert twin[2].weight is twin[0].weight and twin.lock is model.lock
    assert (twin.notes is model.notes) != deep
    assert model[1].training and not any(x.is_meta for x in (*model.parameters(), *model.buffers(), model.table))
