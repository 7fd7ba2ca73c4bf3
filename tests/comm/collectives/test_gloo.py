"""Gloo's envelopes, which carry the comparison of the ranks together with the data."""

from unittest import mock

import pytest
import torch

from shardwise import ShardwiseError, init_device_mesh
from shardwise.comm.job import gloo_setup
from tests.ranks import on_new_ranks, on_ranks


def check_sizes_around_the_room(group):
    group.all_reduce(torch.ones(1))
    room = group._data._room // 4
    for length in (0, 1, room, room + 1, group.size * room, group.size * room + 7):
        values = torch.arange(float(length)) % 1000
        total = values * sum(range(1, group.size + 1))
        assert torch.equal(group.all_reduce(values * (group.index + 1)), total)
        mine = group.reduce_scatter((values * (group.index + 1)).tensor_split(group.size))
        gathered = torch.empty(length)
        group.all_gather(mine, gathered.tensor_split(group.size))
        assert torch.equal(mine, total.tensor_split(group.size)[group.index]) and torch.equal(gathered, total)
        messages = [bytes([rank]) * (4 * length * rank // (group.size - 1)) for rank in range(group.size)]
        assert group.exchange(messages[group.index]) == messages


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("trims", [True, False])
def test_data_of_any_size_arrives_and_unequal_sizes_raise(ranks, trims):
    def main():
        with mock.patch.object(gloo_setup, "takes_short_messages", return_value=trims):
            group = init_device_mesh("cpu", (ranks,)).everyone
            check_sizes_around_the_room(group)
        with pytest.raises(ShardwiseError, match="disagree"):
            group.all_reduce(torch.ones([2**21, 3, 2**16][group.index]))

    on_new_ranks(main, ranks, SHARDWISE_TRANSPORT="gloo")


@pytest.mark.skipif(not gloo_setup.takes_short_messages(), reason="needs Gloo's TCP")
@on_ranks(2, transport="gloo")
def test_comparing_adds_no_message_to_an_activations_collectives(mesh):
    group, x = mesh.everyone, torch.ones(2, 64, 512)
    group.all_reduce(x)
    with mock.patch.object(group._data, "finish", wraps=group._data.finish) as finish:
        assert group.all_reduce(x).eq(2).all() and group.reduce_scatter(x.unbind()).eq(2).all()
    assert finish.call_count == 2
