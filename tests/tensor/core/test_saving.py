import pytest
import torch

from shardwise.tensor.core.saving import SavedByPlace


@pytest.mark.parametrize("chain", [False, True])
def test_hooks_in_force_get_a_gathered_tensor_only_without_chaining(chain):
    weight, x = torch.randn(3, 2, requires_grad=True), torch.randn(4, 2, requires_grad=True)
    seen, fetched = [], []

    def pack(tensor):
        seen.append(tensor.numel())
        return tensor

    def fetch():
        fetched.append(True)
        return weight.detach().clone()

    with (
        torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor),
        SavedByPlace().including([weight], lambda index, saved: fetch, chain=chain),
    ):
        loss = (x @ weight.t()).sum()
    loss.backward()
    assert (sorted(seen), fetched) == (([8], [True]) if chain else ([6, 8], []))
    torch.testing.assert_close(x.grad, weight.detach().sum(0).expand(4, 2))
