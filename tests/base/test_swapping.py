import pytest
import torch
from torch import nn

from shardwise.base.swapping import is_swapped, own_parameter, swap_in, swap_out, swapped


def test_swaps_nest_and_end_in_any_order():
    layer, first, second = nn.Linear(2, 2), torch.zeros(2), torch.ones(2)
    bias = layer.bias
    swap_in([(layer, "bias", first), (layer, "bias", second), (layer, "bias", second)])
    assert layer.bias is second and own_parameter(layer, "bias") is bias
    swap_out([(layer, "bias", first), (layer, "bias", second)])
    assert layer.bias is second
    swap_out([(layer, "bias", second)])
    assert layer.bias is bias and not is_swapped(layer, "bias")


def test_a_parameter_that_is_assigned_meanwhile_stays_also_after_an_error():
    layer, new = nn.Linear(2, 2), nn.Parameter(torch.ones(2))
    with pytest.raises(ZeroDivisionError), swapped([(layer, "bias", torch.zeros(2))]):
        layer.bias = new
        raise ZeroDivisionError
    assert layer.bias is new and not is_swapped(layer, "bias")
