import itertools
import random
import types
import warnings

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import (
    DataLoaderConfiguration,
    ProjectConfiguration,
    broadcast_object_list,
    gather,
    gather_object,
    pad_across_processes,
    reduce,
)
from safetensors.torch import load_file
from torch.utils.data import BatchSampler, DataLoader, Dataset, DistributedSampler, RandomSampler
from transformers import get_scheduler

import shardwise
from shardwise import ShardwiseError
from tests.integrations.trainers import ROWS, class_for, collate, data_ranks, model_for, texts
from tests.oracle import same, whole
from tests.ranks import on_ranks


def new_accelerator(kind, **options):
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    return kind(**{"cpu": True} | options)


def loop(layout, folder, resume=False, **options):
    """As in Accelerate's tutorials. Saves after the first epoch, and with `resume` starts there."""
    naming = ProjectConfiguration(folder, automatic_checkpoint_naming=True)
    kind = class_for(layout, Accelerator)
    accelerator = new_accelerator(kind, gradient_accumulation_steps=2, project_config=naming, **options)
    model, rows = model_for(layout, "gpt2"), ROWS // data_ranks(layout)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    train = DataLoader(texts(9), batch_sampler=BatchSampler(RandomSampler(range(9)), rows, False), collate_fn=collate)
    test = DataLoader(texts(7), rows, collate_fn=collate)
    train, test, model, optimizer, scheduler = accelerator.prepare(train, test, model, optimizer, scheduler)
    if resume:
        accelerator.load_state()
    for epoch in range(resume, 2):
        for batch in accelerator.skip_first_batches(train, epoch):
            with accelerator.accumulate(model):
                accelerator.backward(loss := model(**batch).loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        if not epoch:
            accelerator.save_state()
    with torch.no_grad():
        last = [accelerator.gather_for_metrics(model.eval()(**batch).logits[:, 2]) for batch in test]
    assert type(last[0]) is torch.Tensor
    accelerator.save_model(model, folder / "final")
    return whole([dict(model.state_dict()), last, accelerator.reduce(loss.detach(), "mean"), scheduler.get_last_lr()])


@on_ranks(4)
def check(layout, folder, want, options):
    same(loop(layout, folder, **options), want)


@pytest.mark.parametrize(
    ("first", "second", "options"), [("dp=2,tp=2", "fully_shard", {}), ("fully_shard", "tp=4", {"cpu": False})]
)
def test_a_loop_equals_one_process_and_resumes_on_another_mesh(first, second, options, tmp_path):
    want = loop(None, tmp_path / "plain")
    check(first, tmp_path, want, options)
    same(*(load_file(folder / "final" / "model.safetensors") for folder in (tmp_path, tmp_path / "plain")))
    check(second, tmp_path, want, options | {"resume": True})
    check(second, tmp_path / "plain", want, options | {"resume": True})


def within_an_accumulation(layout, folder, resume, lr=0.1):
    """Saves after three microbatches, or goes on from there. The loop draws from Python's generator."""
    accelerator = new_accelerator(shardwise.adapt(Accelerator), gradient_accumulation_steps=2)
    model = model_for(layout)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr, momentum=0.9))
    random.seed(int(resume))
    if resume:
        accelerator.load_state(folder)
    for _ in range(3):
        with accelerator.accumulate(model):
            accelerator.backward(model(**collate(texts(4))).loss * random.random())
            optimizer.step()
            optimizer.zero_grad()
    if not resume:
        accelerator.save_state(folder)
    return whole(dict(model.state_dict()))


@on_ranks(4)
def check_accumulation(folder, want):
    got = within_an_accumulation("dp=4", folder, resume=want is not None, lr=0.3)
    if want is not None:
        same(got, want)


def test_a_state_passes_between_one_process_and_ranks_and_the_last_save_counts(tmp_path):
    check_accumulation(tmp_path / "both", None)
    within_an_accumulation(None, tmp_path / "plain", False, lr=0.3)
    same(*(within_an_accumulation(None, tmp_path / name, True) for name in ("both", "plain")))
    for name in ("both", "plain"):
        within_an_accumulation(None, tmp_path / name, False)
    check_accumulation(tmp_path / "both", within_an_accumulation(None, tmp_path / "plain", True))


@on_ranks(4)
def test_a_repeated_loss_is_cut_to_the_rows_of_the_last_batch():
    accelerator, rows = new_accelerator(shardwise.adapt(Accelerator)), torch.arange(11.0)
    loader = DataLoader(rows, batch_sampler=BatchSampler(range(11), 2, False))
    loader = accelerator.prepare(model_for("dp=4"), loader)[1]
    same(torch.cat([accelerator.gather_for_metrics(x.mean().repeat(8)) for x in loader]).mean(), rows.mean())


@pytest.mark.parametrize("cpu", [True, False])
@on_ranks(4)
def test_free_functions_give_global_values_until_a_stock_accelerator_takes_over(cpu):
    accelerator, rows = new_accelerator(shardwise.adapt(Accelerator), cpu=cpu), torch.arange(12.0).view(6, 2)
    (x,) = accelerator.prepare(model_for("dp=4"), DataLoader(rows, 2))[1]
    got = [gather({"x": x, "plain": rows}), reduce(x.sum(), "sum"), reduce(x), pad_across_processes(x)]
    same(got, [{"x": rows, "plain": rows}, rows.sum(), rows, rows])
    assert gather_object(x.tolist()) == rows.tolist()
    assert broadcast_object_list([accelerator.process_index], from_process=1) == [1]
    if cpu:
        with pytest.raises(ShardwiseError, match="differs on ranks"):
            gather_object([accelerator.process_index])
        new_accelerator(Accelerator).prepare(torch.nn.Linear(2, 2))
        assert gather_object([accelerator.process_index]) == [0, 1, 2, 3]


@on_ranks(4)
def test_a_trigger_on_one_rank_reaches_all_and_a_late_model_is_refused():
    accelerator = new_accelerator(shardwise.adapt(Accelerator))
    accelerator.prepare(model_for("dp=4"))
    assert not accelerator.check_trigger()
    if accelerator.process_index == 2:
        accelerator.set_trigger()
    assert accelerator.check_trigger()

    accelerator = new_accelerator(shardwise.adapt(Accelerator))
    accelerator.prepare(DataLoader(texts(8)))
    with pytest.raises(ShardwiseError, match=r"to prepare\(\) first"):
        accelerator.prepare(model_for("dp=4"))


def to_schedule(layout, **options):
    model = model_for(layout)
    accelerator = new_accelerator(shardwise.adapt(Accelerator), **options)
    return accelerator, model, torch.optim.SGD(model.parameters(), 0.1), DataLoader(range(26), 2)


@on_ranks(4)
def test_a_schedule_that_is_sized_for_the_stock_class_warns():
    accelerator, model, optimizer, loader = to_schedule("dp=4", gradient_accumulation_steps=2)
    with pytest.warns(UserWarning, match="21 steps.*13 batches of a loader that has 4") as caught:
        accelerator.prepare(model, optimizer, loader, get_scheduler("linear", optimizer, 0, 3 * 7))
    assert __file__ in [each.filename for each in caught]

    accelerator, model, optimizer, loader = to_schedule("tp=4")
    steps = 5 * accelerator.num_processes
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
    with pytest.warns(UserWarning, match="20 steps.*num_processes=4"):
        accelerator.prepare(model, optimizer, loader, scheduler)


@on_ranks(4)
def test_a_schedule_that_is_sized_for_one_process_does_not_warn():
    warnings.filterwarnings("error", "The scheduler's")
    split = {"dataloader_config": DataLoaderConfiguration(split_batches=True)}
    for layout, steps, options in [("dp=4", 20, {}), ("tp=4", 52, {}), ("dp=4", 52, split)]:
        accelerator, model, optimizer, loader = to_schedule(layout, **options)
        accelerator.prepare(model, optimizer, loader, get_scheduler("linear", optimizer, 0, steps))

    accelerator, model, optimizer, loader = to_schedule("dp=4")
    assert accelerator.num_processes == 4
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    scheduler = accelerator.prepare(get_scheduler("linear", optimizer, 0, 13 * len(loader)))
    for _ in range(13 * len(loader)):
        optimizer.step()
        scheduler.step()
    assert scheduler.get_last_lr() == [0]


class Shifted(Dataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 14

    def __getitem__(self, index):
        return index + 100 * self.epoch


def batches_of_samplers(layout):
    found = []
    for sampler, drop_last in itertools.product(
        (DistributedSampler(range(14), 1, 0), RandomSampler(range(14))), (0, 1)
    ):
        seeded = DataLoaderConfiguration(use_seedable_sampler=True, data_seed=3)
        accelerator = new_accelerator(class_for(layout, Accelerator), dataloader_config=seeded)
        batch_sampler = BatchSampler(sampler, ROWS // data_ranks(layout), bool(drop_last))
        _, loader = accelerator.prepare(model_for(layout), DataLoader(Shifted(), batch_sampler=batch_sampler))
        for epoch, each in enumerate((loader, accelerator.skip_first_batches(loader, 1)), 1):
            each.set_epoch(epoch)
            found.append((len(each), list(each)))
    return found


@on_ranks(4)
def check_samplers(want):
    same(batches_of_samplers("dp=2,tp=2"), want)


def test_a_batch_sampler_keeps_its_epochs_its_seed_and_drop_last():
    check_samplers(batches_of_samplers(None))


def averaged(layout, folder, resume):
    accelerator = new_accelerator(shardwise.adapt(Accelerator))
    model = accelerator.prepare(model_for(layout))
    average, counter = torch.optim.swa_utils.AveragedModel(model), torch.nn.Linear(1, 1)
    accelerator.register_for_checkpointing(counter, average)
    if resume:
        accelerator.load_state(folder)
    else:
        for parameter in (*average.parameters(), *counter.parameters()):
            parameter.data.mul_(3)
        accelerator.save_state(folder)
        accelerator.save(accelerator.get_state_dict(average), folder / "average.pt")
        accelerator.wait_for_everyone()
    return whole([dict(average.state_dict()), dict(counter.state_dict())])


@on_ranks(4)
def check_average(folder):
    want = averaged("dp=2,tp=2", folder, resume=False)
    same(torch.load(folder / "average.pt"), want[0])
    same(averaged("dp=4", folder, resume=True), want)


def test_a_registered_object_and_a_saved_state_dict_may_hold_shards(tmp_path):
    check_average(tmp_path)
    same(averaged(None, tmp_path, resume=True)[0], torch.load(tmp_path / "average.pt"))


@on_ranks(2)
def test_hooks_decide_which_models_a_state_holds(tmp_path):
    def popping(models, *rest):
        (rest[0] if len(rest) == 2 else models).pop()

    accelerator = new_accelerator(shardwise.adapt(Accelerator))
    mesh = shardwise.init_device_mesh("cpu", (2,), mesh_dim_names=("dp",))
    student, teacher = (shardwise.parallelize(torch.nn.Linear(4, 4), mesh) for _ in range(2))
    accelerator.prepare(student, teacher, torch.optim.SGD(student.parameters(), 0.1))
    accelerator.register_save_state_pre_hook(popping)
    accelerator.register_load_state_pre_hook(popping)
    accelerator.register_load_state_pre_hook(lambda models, _: models[0].bias.data.zero_())
    accelerator.save_state(tmp_path / "state")
    teacher.bias.data.add_(1)
    want = [x.bias.full_tensor().detach().clone() for x in (student, teacher)]
    accelerator.load_state(tmp_path / "state")
    same([student.bias, teacher.bias], want)

    accelerator.register_save_state_pre_hook(lambda models, weights, _: weights[0].pop("bias"))
    with pytest.raises(ShardwiseError, match="changed a state dict"):
        accelerator.save_state(tmp_path / "other")
    for state in (student, {"model": student}):
        with pytest.raises(ShardwiseError, match="Save its state_dict"):
            accelerator.save(state, tmp_path / "model.pt")
    accelerator.save(types.SimpleNamespace(weights=student.state_dict(), head=torch.nn.ReLU()), tmp_path / "both.pt")
    accelerator.wait_for_everyone()
    saved = torch.load(tmp_path / "both.pt", weights_only=False)
    assert type(saved.weights["bias"]) is torch.Tensor and isinstance(saved.head, torch.nn.ReLU)
    same(saved.weights["bias"], want[0])


@on_ranks(2)
def test_a_state_loads_into_fewer_objects_and_strict_is_about_a_models_keys(tmp_path):
    def prepared(*layers, with_optimizer=False):
        accelerator = new_accelerator(shardwise.adapt(Accelerator))
        model = accelerator.prepare(shardwise.parallelize(torch.nn.Sequential(*layers), mesh))
        return accelerator, model, accelerator.prepare(torch.optim.Adam(model.parameters())) if with_optimizer else None

    mesh = shardwise.init_device_mesh("cpu", (2,), mesh_dim_names=("dp",))
    accelerator, saved, optimizer = prepared(torch.nn.Linear(4, 4), with_optimizer=True)
    saved(torch.ones(2, 4)).sum().backward()
    optimizer.step()
    accelerator.save_state(tmp_path)
    for extra, strict in (([], True), ([torch.nn.Linear(4, 2)], False)):
        accelerator, model, _ = prepared(torch.nn.Linear(4, 4), *extra)
        accelerator.load_state(tmp_path, strict=strict)
        same(model[0].weight, whole(saved[0].weight))
    with pytest.raises(ShardwiseError, match="Missing from the checkpoint"):
        accelerator.load_state(tmp_path)
    with pytest.raises(ShardwiseError, match="does not fit"):
        prepared(torch.nn.Linear(4, 2))[0].load_state(tmp_path, strict=False)

    accelerator.register_save_state_pre_hook(lambda models, weights, _: mesh.rank or weights.pop())
    with pytest.raises(ShardwiseError, match="on only some ranks"):
        accelerator.save_state(tmp_path / "other")
