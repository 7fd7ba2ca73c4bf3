import pytest
import torch

from shardwise import ShardwiseError
from shardwise.rules import registry


@pytest.mark.parametrize("taken", ["scaled_dot_product_attention", "aten::linear", torch.Tag.pointwise])
def test_a_second_rule_is_refused_and_nothing_changes(taken):
    before = dict(registry._entries)
    with pytest.raises(ShardwiseError, match=r"has a rule already, in shardwise\."):
        registry.rule("test_registry::free", taken)(lambda call: None)
    assert registry._entries == before
