import copy
import functools
import itertools
import os
import random
import site
import sys
import types
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    StackDataset,
    Subset,
    get_worker_info,
)

import shardwise
from shardwise import DTensor, ShardwiseError
from shardwise.comm.collectives.group import Group
from shardwise.models.data.rows import is_rowwise
from tests.integrations.common import spread
from tests.models import zoo
from tests.oracle import same, whole
from tests.ranks import on_ranks, on_simulator
from tests.simulator import counting


class Texts(Dataset):
    """Rows of unequal length. Notes which it was asked for."""

    def __init__(self, count=11):
        generator = torch.Generator().manual_seed(0)
        self.rows = [torch.randint(3, zoo.VOCABULARY, (3 + 5 * i % 7,), generator=generator) for i in range(count)]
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


def rowwise(collate):
    declared = functools.partial(collate)
    declared.shardwise_rowwise = True
    return declared


def two_paddings(rows):
    """The joined width does not tell how wide each half is."""
    halves = [padded(rows, "left"), padded([torch.ones(12 - len(row)).long() for row in rows])]
    return torch.cat([half["input_ids"] for half in halves], 1)


def with_own_generator():
    generator = np.random.default_rng(0)
    return lambda rows: padded(rows, "left" if generator.random() < 0.5 else "right")


A_ROW_FOR_EACH = {
    "declared": rowwise(padded),
    "declared, left": rowwise(functools.partial(padded, side="left")),
    "declared, with a list": rowwise(lambda rows: (padded(rows), [len(row) for row in rows])),
    "mapping": encoded,
    "two paddings": two_paddings,
    "cropped": lambda rows: torch.stack([row[: min(map(len, rows))] for row in rows]),
    "sorted": lambda rows: padded(sorted(rows, key=len)),
    "scaled": lambda rows: (x := padded(rows)["input_ids"]) / x.max(),
    "renumbered": lambda rows: torch.stack([row[0] for row in rows]).unique(return_inverse=True)[1],
    "masked at random": lambda rows: padded([row * (torch.rand(len(row)) < 0.9) for row in rows]),
}
OTHERS = {
    "packed": lambda rows: torch.cat(rows)[None],
    "pairs": lambda rows: padded(rows + [row.flip(0) for row in rows]),
    "filtered": lambda rows: padded([row for row in rows if len(row) != 4] or rows),
    "sequence first": pad_sequence,
    "counted": lambda rows: (padded(rows), sum(map(len, rows))),
    "as they are": list,
}


def model_on(layout):
    return spread(nn.Sequential(nn.Linear(2, 8), nn.Linear(8, 2)), layout)


def check_batches(make_loader, model):
    got = epochs(shardwise.distribute_loader(make_loader(), model))
    same(got, epochs(make_loader()), rtol=0, atol=0)


def epochs(loader):
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(1)
    batches = [dict(batch) if hasattr(batch, "keys") else batch for _ in range(2) for batch in loader]
    return tree_map_only(str, int, batches), torch.rand(1), random.random(), np.random.rand()


@pytest.mark.parametrize("layout", ["dp=4", "dp=2,tp=2"])
@pytest.mark.parametrize("collator", [*A_ROW_FOR_EACH, *OTHERS])
@on_ranks(4)
def test_batches_are_those_of_one_process_and_each_rank_reads_its_own_rows(layout, collator):
    model, data = model_on(layout), Texts()
    loader = DataLoader(data, 5, shuffle=True, collate_fn=(A_ROW_FOR_EACH | OTHERS)[collator])
    want, order, data.read = epochs(loader), data.read, []
    distributed = shardwise.distribute_loader(loader, model)
    got = epochs(distributed)
    same(got, want, rtol=0, atol=0)
    assert len(distributed) == 3

    mesh = model[0].weight.device_mesh
    batches = [order[a:b] for a, b in ((0, 5), (5, 10), (10, 11), (11, 16), (16, 21), (21, 22))]
    steps = [-(-len(batch) // mesh.size("dp")) for batch in batches]
    assert data.read == [i for b, step in zip(batches, steps) for i in b[mesh.get_local_rank("dp") * step :][:step]]
    kinds = {type(x) for x in tree_leaves(got[0]) if isinstance(x, torch.Tensor)}
    assert kinds == {DTensor} if collator in A_ROW_FOR_EACH else kinds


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


@on_ranks(4)
def test_known_collators_get_few_rows_of_other_ranks():
    import tokenizers
    import transformers
    from trl.trainer import sft_trainer

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(zoo.VOCABULARY)}, "1"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", mask_token="2")
    ids, model = [row.tolist() for row in Texts(17).rows], model_on("dp=4")
    texts = [{"input_ids": row, "labels": row} for row in ids]
    mixed = [{"input_ids": row[:3], "label": 1.5 if i == 6 else 1} for i, row in enumerate(ids)]
    masking = functools.partial(transformers.DataCollatorForLanguageModeling, tokenizer)
    known = [
        (mixed, None),
        (mixed, transformers.default_data_collator),
        ([{"input_ids": row, "label": len(row)} for row in ids], transformers.DataCollatorWithPadding(tokenizer)),
        (
            [{"input_ids": a, "labels": b} for a, b in zip(ids, ids[::-1])],
            transformers.DataCollatorForSeq2Seq(tokenizer),
        ),
        (texts, transformers.DataCollatorForTokenClassification(tokenizer, pad_to_multiple_of=4)),
        (ids, masking(mlm=False)),
        (texts, sft_trainer.DataCollatorForLanguageModeling(0)),
    ]
    for data, collate in known:
        assert is_rowwise(DataLoader(data, collate_fn=collate).collate_fn)
        check_batches(functools.partial(DataLoader, data, 8, collate_fn=collate), model)
    check_batches(lambda: DataLoader(ids, 8, collate_fn=masking(seed=3)), model)
    packed = [row | {"seq_lengths": [2, len(row["labels"]) - 2]} for row in texts]
    check_batches(lambda: DataLoader(packed, 8, collate_fn=known[-1][1]), model)

    counts = []
    counted = rowwise(lambda rows: counts.append(len(rows)) or padded(rows))
    list(shardwise.distribute_loader(DataLoader(Texts(40), 40, collate_fn=counted), model))
    assert counts == [14]  # its own, between two copies of the first and the longest


class Noise(Dataset):
    def __init__(self, draw=lambda: torch.rand(2) + random.random() + np.random.rand(), noisy=range(9)):
        self.draw, self.noisy = draw, noisy

    def __len__(self):
        return 9

    def __getitem__(self, index):
        return self.draw() if index in self.noisy else torch.full((2,), float(index))


class Stream(IterableDataset):
    def __init__(self, count=7):
        self.count = count

    def __iter__(self):
        return iter(torch.rand(self.count))


def noise_of_its_own():
    generator = torch.Generator().manual_seed(0)
    return Noise(lambda: torch.rand(2, generator=generator))


def set_noisy_rows(_):
    get_worker_info().dataset.noisy = [1]


LOADERS = {
    "stacked": lambda **options: DataLoader(torch.arange(18.0).view(9, 2), 4, shuffle=True, **options),
    "with names": lambda **options: DataLoader([(i, [i, 0.5], str(i)) for i in range(9)], 4, **options),
    "declared": lambda **options: DataLoader(Texts(), 5, shuffle=True, collate_fn=rowwise(padded), **options),
    "a collator's generator": lambda **options: DataLoader(Texts(), 2, collate_fn=with_own_generator(), **options),
    "transforms": lambda **options: DataLoader(Noise(), 4, shuffle=True, **options),
    "transforms of some rows": lambda **options: DataLoader(Noise(noisy=[3, 4, 7, 8]), 2, **options),
    "a dataset's generator": lambda **options: DataLoader(noise_of_its_own(), 4, **options),
    "worker_init_fn": lambda **options: DataLoader(Noise(), 4, worker_init_fn=set_noisy_rows, **options),
    "stream": lambda **options: DataLoader(Stream(), 3, **options),
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("name", LOADERS)
@on_ranks(4)
def test_workers_streams_and_random_numbers_are_those_of_one_process(name, workers):
    check_batches(functools.partial(LOADERS[name], num_workers=workers), model_on("dp=2,tp=2"))


@pytest.mark.parametrize("layout", ["dp=2,tp=2", "tp=4"])
@on_ranks(4)
def test_workers_that_are_seeded_by_rank_give_the_first_ranks_batches(layout):
    from transformers.trainer_utils import seed_worker

    for data, seed in ((Stream(), seed_worker), (Noise(), lambda _, num_workers, rank: torch.manual_seed(rank))):
        ours, first = (
            DataLoader(data, 4, num_workers=1, worker_init_fn=functools.partial(seed, num_workers=1, rank=rank))
            for rank in (dist.get_rank(), 0)
        )
        same(epochs(shardwise.distribute_loader(ours, model_on(layout))), epochs(first), rtol=0, atol=0)


@on_ranks(4)
def test_a_declared_dataset_draws_apart_on_each_data_parallel_rank():
    model, data, drawn = model_on("dp=2,tp=2"), Noise(lambda: drawn.append(1) or torch.rand(2) + random.random()), []
    data.shardwise_rowwise = True
    random.seed(dist.get_rank())
    loader = shardwise.distribute_loader(DataLoader(data, 2, drop_last=True), model)
    rows = torch.cat(whole([*loader, *loader]))
    assert len(drawn) == 8 and len(rows.unique(dim=0)) == 16  # no rank, batch or epoch repeats another's noise
    assert len(set(model[0].weight.device_mesh.everyone.exchange(rows.numpy().tobytes()))) == 1


@on_ranks(2, 2)
def test_loaders_that_differ_by_rank_are_refused(mesh):
    model, data = shardwise.parallelize(nn.Sequential(nn.Linear(2, 8), nn.Linear(8, 2)), mesh), torch.arange(8.0)
    with pytest.raises(ShardwiseError, match="no DistributedSampler"):
        next(iter(shardwise.distribute_loader(DataLoader(data, 2, sampler=DistributedSampler(data)), model)))
    rank = mesh.get_rank()
    for loader in (
        DataLoader(data + rank, 2),
        DataLoader(data, 2, collate_fn=lambda rows: torch.stack(rows) + rank),
        DataLoader(Noise(lambda: torch.rand(2) + rank), 2),
        DataLoader(Stream(4 + rank), 2),
    ):
        with pytest.raises(ShardwiseError, match=r"other values .* same dataset"):
            list(shardwise.distribute_loader(loader, model))
    with pytest.raises(ShardwiseError, match="DataLoader first"):
        shardwise.distribute_loader(model, DataLoader(data))


class Noted(Texts):
    def __init__(self):
        super().__init__(100)

    def __getitem__(self, index):
        return super().__getitem__(index)[:3]


@pytest.mark.parametrize("workers", [0, 1])
@on_ranks(2, names=("dp",))
def test_a_dataset_that_each_rank_has_split_otherwise_is_refused(mesh, workers):
    import datasets

    model, rank, data = shardwise.parallelize(nn.Linear(2, 2), mesh), mesh.get_rank(), torch.arange(100.0)
    for dataset in (
        torch.utils.data.random_split(data, [80, 20], torch.Generator().manual_seed(rank))[0],
        torch.utils.data.random_split(Noted(), [80, 20], torch.Generator().manual_seed(rank))[0],
        datasets.Dataset.from_dict({"x": data.tolist()}).train_test_split(seed=rank)["train"],
    ):
        with pytest.raises(ShardwiseError, match="seed any split"):
            next(iter(shardwise.distribute_loader(DataLoader(dataset, 4, num_workers=workers), model)))
    with_paths = DataLoader([(x, f"/scratch/{rank}/{x}") for x in data], 4, num_workers=workers)
    same(next(iter(shardwise.distribute_loader(with_paths, model)))[0], data[:4])
    unseeded = Noise(lambda: torch.tensor(np.random.default_rng().random(2)))  # in one process too, no run repeats it
    assert next(iter(shardwise.distribute_loader(DataLoader(unseeded, 4, num_workers=workers), model))).shape == (4, 2)


@pytest.mark.parametrize("collator", ["cropped", "sorted", "scaled", "masked at random", "filtered"])
@on_ranks(4)
def test_a_collator_that_is_wrongly_declared_gets_all_rows(collator):
    collate = rowwise((A_ROW_FOR_EACH | OTHERS)[collator])
    for size in (4, 9):
        check_batches(functools.partial(DataLoader, Texts(23), size, True, collate_fn=collate), model_on("dp=2,tp=2"))


READS = 0


class Stateful(Dataset):
    """`row` gets the dataset, whose accounts are all up to date, and the index."""

    def __init__(self, row):
        self.row, self.count, self.log, self.cache, self.shard = row, 0, [], {}, None
        self.ticks, self.tally = itertools.count(), torch.zeros(())

    def __len__(self):
        return 24

    def __getitem__(self, index):
        global READS
        READS += 1
        self.count += 1
        self.log.append(index)
        return torch.tensor(float(self.row(self, index)))


def from_an_open_shard(data, index):
    if data.shard != index // 3:
        data.shard, data.file = index // 3, list(range(index // 3 * 3, 24))
    return data.cache.setdefault(index, data.file[index % 3])


DEPENDS_ON_ORDER = {
    "a counter": lambda data, index: data.count,
    "a curriculum": lambda data, index: index * (1 + data.count // 20),  # no rank counts that far
    "a global": lambda data, index: READS,
    "a log": lambda data, index: len(data.log),
    "an iterator": lambda data, index: next(data.ticks),
    "a vocabulary": lambda data, index: data.cache.setdefault(index, len(data.cache)),
    "a tensor": lambda data, index: data.tally.add_(index + 1),
}


@pytest.mark.parametrize(("name", "workers"), [*((name, 0) for name in DEPENDS_ON_ORDER), ("a counter", 1)])
@on_ranks(4)
def test_rows_that_depend_on_the_order_of_reading_are_refused_or_all_read(name, workers):
    def loader(**attributes):
        vars(data := Stateful(DEPENDS_ON_ORDER[name])).update(attributes)
        return DataLoader(data, 8, num_workers=workers)

    model = model_on("dp=2,tp=2")
    with pytest.raises(ShardwiseError, match="shardwise_rowwise = False"):
        list(shardwise.distribute_loader(loader(), model))
    if name != "a global":
        check_batches(lambda: loader(shardwise_rowwise=False), model)


# With batches of 4, none of them shows in the first 4 batches, or in the 8th.
LATER = {
    "some rows": lambda data, index: data.count if 20 <= index < 24 else index,
    "a new counter": lambda data, index: next(data.ticks) if 20 <= index < 24 else index,
    "a long log": lambda data, index: index + (len(data.log) > 30),  # no rank counts that far
    "a large tally": lambda data, index: index + (data.tally.add_(1) > 30),
    "many ticks": lambda data, index: index + (next(data.ticks) > 35),
}


@pytest.mark.parametrize("name", LATER)
@on_ranks(4)
def test_rows_that_start_to_depend_on_the_order_raise_before_a_wrong_batch(name):
    ours, theirs = (DataLoader(Stateful(LATER[name]), 4, sampler=range(40)) for _ in range(2))
    with pytest.raises(ShardwiseError, match="shardwise_rowwise = False"):
        for got, want in zip(shardwise.distribute_loader(ours, model_on("dp=2,tp=2")), theirs):
            same(got, want)


@on_ranks(4)
def test_a_later_batch_reads_one_row_again_and_only_if_it_changes_the_dataset(tmp_path):
    path = str(tmp_path / f"reads of {dist.get_rank()}")

    class Logged(Dataset):
        def __init__(self, counts):
            self.counts, self.count, self.epoch = counts, 0, 0

        def __getitem__(self, index):
            self.count += self.counts
            with open(path, "a") as file:
                file.write(".")
            return torch.tensor(index)

    for counts in (0, 1):
        loader = DataLoader(data := Logged(counts), 8, sampler=range(56))
        batches = iter(shardwise.distribute_loader(loader, model_on("dp=2,tp=2")))
        list(itertools.islice(batches, 4))
        before = os.path.getsize(path)
        data.epoch += 1 - counts
        same(torch.cat(list(batches)), torch.arange(32, 56))
        assert (os.path.getsize(path) - before, data.count) == (3 * (4 + counts), 28 * counts)


@on_ranks(4)
def test_a_dataset_may_count_cache_and_keep_a_file_open():
    data = Stateful(from_an_open_shard)
    batches = shardwise.distribute_loader(DataLoader(data, 8, sampler=[*range(24)] * 3), model_on("dp=2,tp=2"))
    same(torch.cat(list(batches)), torch.arange(24.0).repeat(3))
    assert data.count == len(data.log) == 36


class Wandering(torch.utils.data.Sampler):
    def __iter__(self):
        return (random.randrange(9) for _ in range(9))


@pytest.mark.parametrize(
    "make_loader",
    [
        lambda: DataLoader(Noise(noisy=[5, 6]), 2),
        lambda: DataLoader(Texts(), 2, collate_fn=A_ROW_FOR_EACH["masked at random"]),
        lambda: DataLoader(torch.arange(9), 2, sampler=Wandering()),
    ],
)
@on_ranks(4)
def test_late_draws_are_the_first_ranks_however_the_others_are_seeded(make_loader):
    runs = []
    for loader, seed in (
        (shardwise.distribute_loader(make_loader(), model_on("dp=4")), dist.get_rank()),
        (
            make_loader(),
            0,
        ),
    ):
        torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)
        runs.append(list(loader))
    same(*runs, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "most"),
    [
        ({"dataset": torch.arange(48.0).view(24, 2)}, 1),
        ({"dataset": Texts(24), "collate_fn": rowwise(padded)}, 2),
        ({"dataset": Texts(24), "collate_fn": padded}, 2),
    ],
)
@on_simulator(2, names=("dp",))
def test_a_steady_batch_takes_few_messages_and_no_sync(mesh, options, most):
    model = shardwise.parallelize(nn.Linear(2, 2), mesh)
    batches = iter(shardwise.distribute_loader(DataLoader(batch_size=4, shuffle=True, **options), model))
    next(batches)
    with (
        mock.patch.object(Group, "_exchange", autospec=True, side_effect=Group._exchange) as sent,
        counting() as counts,
    ):
        assert all(x.device == mesh.device for x in tree_leaves(next(batches)))
    assert sent.call_count <= most and not counts.syncs


GENERATOR = random.Random()


def jitter(x):
    return x + GENERATOR.random()


class Jitter(nn.Module):
    @staticmethod
    def amount():
        return GENERATOR.random()

    def forward(self, x):
        return x + self.amount()


TRANSFORM = Jitter()


@on_ranks(4)
def test_a_generator_is_found_wherever_the_programs_code_reaches_it():
    def loader(draw):
        GENERATOR.seed(0)
        return DataLoader(Noise(draw), 4)

    model, module = model_on("dp=4"), types.ModuleType("utilities")
    module.generator = GENERATOR
    for draw in (
        lambda: jitter(1),
        lambda: TRANSFORM(1),
        lambda: sum(GENERATOR.random() for _ in range(2)),
        lambda generator=GENERATOR: generator.random(),
        eval("lambda: utilities.generator.random()", {"utilities": module, "__name__": "__main__"}),
    ):
        check_batches(functools.partial(loader, draw), model)


@on_ranks(4)
def test_a_dataset_that_draws_is_not_advanced_by_the_read_that_shows_it():
    model, data = model_on("dp=4"), Stateful(lambda data, index: next(data.ticks) + random.random())
    with pytest.raises(ShardwiseError, match="shardwise_rowwise = False"):
        list(shardwise.distribute_loader(DataLoader(data, 8), model))
    check_batches(lambda: DataLoader(Stateful(lambda *row: from_an_open_shard(*row) + random.random()), 8), model)


@on_ranks(4)
def test_a_generator_that_a_library_hides_raises():
    library = types.ModuleType("imaging")
    library.__file__, library.noise = f"{site.getsitepackages()[0]}/imaging.py", random.Random(0).random

    class Noisy(Dataset):
        def __getitem__(self, index):
            return index + library.noise()

    loader = shardwise.distribute_loader(DataLoader(Noisy(), 8, sampler=range(16)), model_on("dp=4"))
    with mock.patch.dict(sys.modules, imaging=library), pytest.raises(ShardwiseError, match="own generator"):
        list(loader)


class Centered(Texts):
    def __getitems__(self, indices):
        return [index - sum(indices) / len(indices) for index in indices]


@on_ranks(4)
def test_a_dataset_that_reads_a_batch_at_once_gets_all_of_it():
    import datasets

    model, table = model_on("dp=4"), datasets.Dataset.from_dict({"x": list(range(9))})
    scaled = table.with_transform(lambda rows: {"x": [x - max(rows["x"]) for x in rows["x"]]})
    for data in (Centered(), Subset(Centered(), range(7)), StackDataset(range(11), Centered()), scaled):
        check_batches(functools.partial(DataLoader, data, 8), model)
    list(shardwise.distribute_loader(DataLoader(Subset(texts := Texts(), range(8)), 8, collate_fn=padded), model))
    assert len(texts.read) == 2


class WithEpochs(DataLoader):
    def set_epoch(self, epoch):
        self.sampler.set_epoch(epoch)


@on_ranks(4)
def test_a_program_may_change_its_loader_between_epochs():
    def run(wrap, data, **options):
        loader, generator = wrap(WithEpochs(data, 4, **options)), random.Random(0)
        batches = list(loader)
        loader.collate_fn, data.noisy, data.draw = sum, range(9), lambda: torch.full((2,), generator.random())
        if options and hasattr(loader, "set_epoch"):
            loader.set_epoch(3)
        return batches + list(loader)

    wraps = functools.partial(shardwise.distribute_loader, model=model_on("dp=4")), lambda loader: loader
    same(*(run(wrap, Noise(noisy=()), sampler=DistributedSampler(range(9), 1, 0)) for wrap in wraps))
    same(*(torch.manual_seed(0) and run(wrap, Stream()) for wrap in wraps))


class NoiseStream(IterableDataset):
    def __iter__(self):
        return iter(torch.rand(6, 1))


@on_ranks(4)
def test_loaders_that_run_side_by_side_draw_as_in_one_process():
    model = spread(nn.Linear(1, 1), "dp=4")
    rows = torch.arange(10.0)[:, None]
    loaders = [DataLoader(rows, 4, shuffle=True), DataLoader(NoiseStream(), 4), DataLoader(rows, 5, shuffle=True)]
    torch.manual_seed(0)
    want = list(zip(*loaders))
    torch.manual_seed(dist.get_rank())
    same(list(zip(*[shardwise.distribute_loader(loader, model) for loader in loaders])), want)
