import copy
import functools
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

import shardwise
from shardwise import DTensor, ShardwiseError
from tests.integrations.common import spread
from tests.models import zoo
from tests.oracle import same, whole
from tests.ranks import on_ranks


class Texts(Dataset):
    """Rows of unequal length. Notes which it was asked for."""

    def __init__(self, count=11):
        self.rows = [torch.randint(3, zoo.VOCABULARY, (3 + 5 * index % 7,)) for index in range(count)]
        self.read = []

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.read.append(index)
        return self.rows[index]


def padded(rows, side="right"):
    pad = functools.partial(pad_sequence, batch_first=True, padding_side=side)
    mask = pad([torch.ones_like(row) for row in rows])
    return {"input_ids": pad(rows), "attention_mask": mask, "labels": pad(rows, padding_value=-100)}


def encoded(rows):
    import transformers

    return transformers.BatchEncoding(padded(rows) | {"use_cache": False})


ROW_BY_ROW = {
    "right": padded,
    "left": functools.partial(padded, side="left"),
    "mapping": encoded,
    "two lengths": lambda rows: (padded(rows), padded([torch.ones(20 - len(row)).long() for row in rows])),
}
ALL_AT_ONCE = {
    "packed": lambda rows: torch.cat(rows)[None],
    "pairs": lambda rows: padded(rows + [row.flip(0) for row in rows]),
    "sorted": lambda rows: padded(sorted(rows, key=len)),
    "masked at random": lambda rows: padded([row * (torch.rand(len(row)) < 0.999) for row in rows]),
    "sequence first": pad_sequence,
    "counted": lambda rows: (padded(rows), sum(map(len, rows))),
    "centred": lambda rows: (x := padded(rows)["input_ids"].float()) - x.mean(),
    "as they are": list,
}


def epochs(loader):
    torch.manual_seed(1)
    batches = [dict(batch) if hasattr(batch, "keys") else batch for _ in range(2) for batch in loader]
    return batches, torch.rand(1)


@pytest.mark.parametrize("layout", ["dp=4", "dp=2,tp=2"])
@pytest.mark.parametrize("collator", [*ROW_BY_ROW, *ALL_AT_ONCE])
@on_ranks(4)
def test_batches_are_those_of_one_process_and_each_rank_reads_its_own_rows(layout, collator):
    model, data = spread(nn.Sequential(nn.Linear(2, 8), nn.Linear(8, 2)), layout), Texts()
    loader = DataLoader(data, 5, shuffle=True, collate_fn=(ROW_BY_ROW | ALL_AT_ONCE)[collator])
    want, order, data.read = epochs(loader), data.read, []
    distributed = shardwise.distribute_loader(loader, model)
    got = epochs(distributed)
    same(got, want, rtol=0, atol=0)
    assert len(distributed) == 3

    mesh = model[0].weight.device_mesh
    batches = [order[a:b] for a, b in ((0, 5), (5, 10), (10, 11), (11, 16), (16, 21), (21, 22))]
    steps = [-(-len(batch) // mesh.size("dp")) for batch in batches]
    assert data.read == [i for b, step in zip(batches, steps) for i in b[mesh.get_local_rank("dp") * step :][:step]]
    kinds = {type(x) for x in torch.utils._pytree.tree_leaves(got[0]) if isinstance(x, torch.Tensor)}
    assert kinds == {DTensor} if collator in ROW_BY_ROW else torch.Tensor in kinds


@pytest.mark.parametrize("layout", ["fully_shard", "tp=4", "dp=2,cp=2"])
@on_ranks(4)
def test_a_loop_over_it_trains_as_one_process_does(layout):
    reference, loader = zoo.build("llama"), DataLoader(Texts(), 5, shuffle=True, collate_fn=padded)
    model = spread(copy.deepcopy(reference), layout)
    torch.manual_seed(dist.get_rank())  # the shuffle is the first rank's
    for each, batches in ((model, shardwise.distribute_loader(loader, model)), (reference, loader)):
        optimizer = torch.optim.SGD(each.parameters(), lr=0.5)
        for batch in batches:
            each(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.manual_seed(0)
    same(model.state_dict(), reference.state_dict())


class Noise(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.rand(2) + random.random()


class Stream(IterableDataset):
    def __iter__(self):
        return iter(torch.arange(7.0))


@on_ranks(2, 2)
def test_workers_streams_and_random_transforms(mesh):
    model = shardwise.parallelize(nn.Sequential(nn.Linear(2, 8), nn.Linear(8, 2)), mesh)
    for loader in (DataLoader(Texts(), 5, shuffle=True, collate_fn=padded, num_workers=1), DataLoader(Stream(), 3)):
        same(epochs(shardwise.distribute_loader(loader, model)), epochs(loader), rtol=0, atol=0)

    random.seed(mesh.get_rank())
    loader = shardwise.distribute_loader(DataLoader(Noise(), 2), model)
    rows = torch.cat(whole([*loader, *loader]))
    assert len(rows.unique(dim=0)) == 8  # no rank, batch or epoch repeats another's noise
    assert len(set(mesh.everyone.exchange(rows.numpy().tobytes()))) == 1


@on_ranks(2, 2)
def test_loaders_that_differ_by_rank_are_refused(mesh):
    model, data = shardwise.parallelize(nn.Sequential(nn.Linear(2, 8), nn.Linear(8, 2)), mesh), torch.arange(8.0)
    with pytest.raises(ShardwiseError, match="no DistributedSampler"):
        next(iter(shardwise.distribute_loader(DataLoader(data, 2, sampler=DistributedSampler(data)), model)))
    with pytest.raises(ShardwiseError, match=r"Ranks 0 and 1 .* same dataset"):
        next(iter(shardwise.distribute_loader(DataLoader(data + mesh.get_rank(), 2), model)))
    with pytest.raises(ShardwiseError, match="DataLoader first"):
        shardwise.distribute_loader(model, DataLoader(data))
