import importlib
import os
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import lightning
import pytest
import torch
import torch.distributed as dist
import torchmetrics
from lightning.pytorch.callbacks import BasePredictionWriter, EarlyStopping, EMAWeightAveraging, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.environments import SLURMEnvironment
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import shardwise
from shardwise import DTensor, ShardwiseError
from shardwise.integrations.lightning import ShardwiseStrategy
from shardwise.integrations.strategies import folders
from tests.integrations.common import spread
from tests.oracle import same
from tests.ranks import on_new_ranks, on_ranks

PARTS = {None: 1, "dp=4": 4, "fully_shard": 4, "root": 4, "tp=4": 1, "dp=2,tp=2": 2}


class Rows(Dataset):
    def __init__(self, count):
        generator = torch.Generator().manual_seed(count)
        self.x, self.y = torch.randn(count, 6, generator=generator), torch.randint(3, (count,), generator=generator)
        self.read = []

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        self.read.append(index)
        return self.x[index], self.y[index]


def loader(layout, count, **options):
    return DataLoader(Rows(count), 8 // PARTS[layout], **options)


class Classifier(lightning.LightningModule):
    def __init__(self, lr=0.05):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Dropout(0.1), nn.Linear(12, 3))
        self.scale = nn.Parameter(torch.ones(3))  # outside of what is laid out
        self.example_input_array = torch.zeros(2, 6)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.confusion = torchmetrics.ConfusionMatrix("multiclass", num_classes=3)

    def configure_model(self):
        if self.device_mesh is not None and not isinstance(self.net[0].weight, DTensor):
            shardwise.parallelize(self.net, self.device_mesh)

    def forward(self, x):
        return self.net(x) * self.scale

    def training_step(self, batch):
        loss = (self.net(batch[0]) * self.scale - nn.functional.one_hot(batch[1], 3)).square().mean()
        self.log("loss", loss, on_epoch=True, prog_bar=True)
        return loss

    def validation_step(self, batch):
        scores = self(batch[0])
        self.accuracy(scores, batch[1])
        self.confusion.update(scores, batch[1])
        self.log_dict({"val": nn.functional.cross_entropy(scores, batch[1]), "accuracy": self.accuracy})
        self.log("synced", scores.mean(), sync_dist=True)
        self.log("rows", float(len(scores)), sync_dist=True, reduce_fx="sum")

    test_step = validation_step

    def predict_step(self, batch):
        return self(batch[0])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.lr, eps=1e-2)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)]


def start(layout, folder, model=None, **options):
    model, strategy = model or Classifier(), "auto"
    if layout == "dp=2,tp=2":
        strategy = ShardwiseStrategy({"dp": 2, "tp": 2})
    elif layout == "root":
        model, strategy = shardwise.fully_shard(model), ShardwiseStrategy()
    elif layout is not None:
        strategy = "shardwise"
        if layout != "dp=4":
            spread(model.net, layout)
    options = {"max_epochs": 2, "logger": False, "enable_checkpointing": "callbacks" in options} | options
    return model, lightning.Trainer(accelerator="cpu", strategy=strategy, default_root_dir=folder, **options)


class Indices(BasePredictionWriter):
    def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
        self.indices = batch_indices


class OnTheFirstRank(lightning.Callback):
    def on_train_batch_end(self, trainer, module, outputs, *_):
        if trainer.is_global_zero:
            assert outputs["loss"].item() > 0 and trainer.callback_metrics["loss"].item() > 0


def everything(layout, folder, options):
    writer, logger = Indices("epoch"), CSVLogger(folder, str(layout))
    options = options | {"logger": logger, "log_every_n_steps": 1, "enable_checkpointing": False}
    model, trainer = start(layout, folder, callbacks=[writer, OnTheFirstRank()], **options)
    trainer.fit(model, loader(layout, 19, shuffle=True), loader(layout, 9))
    result = {"metrics": dict(trainer.callback_metrics), "weights": dict(model.state_dict())}
    result |= {"test": trainer.test(model, loader(layout, 11)), "confusion": model.confusion.compute()}
    rows = loader(layout, 13)
    result |= {"predictions": trainer.predict(model, rows), "indices": writer.indices}
    assert all(type(x) is torch.Tensor for x in (*result["predictions"], *result["metrics"].values()))
    assert len(rows.dataset.read) <= -(-13 // PARTS[layout])
    trainer.strategy.barrier()
    (log,) = Path(folder, str(layout)).glob("*/metrics.csv")
    return result | {"lines": len(log.read_text().splitlines())}


@on_ranks(4)
def check_everything(layout, folder, options, want, tolerance):
    same(everything(layout, folder, options), want, **tolerance)


CLIPPED = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1}


@pytest.mark.parametrize(
    ("layout", "options", "tolerance"),
    [
        *[(layout, CLIPPED, {}) for layout in PARTS if layout],
        # One unit in the last place of bfloat16 is 2 ** -8 of a value.
        ("dp=2,tp=2", {"precision": "bf16-mixed", "max_epochs": 1}, {"rtol": 2**-7, "atol": 2**-7}),
    ],
)
def test_every_stage_equals_one_process(layout, options, tolerance, tmp_path):
    check_everything(layout, tmp_path, options, everything(None, tmp_path, options), tolerance)


def checkpointed(layout, folder, epochs, resume=None):
    keeper = ModelCheckpoint(folder, monitor="val", save_top_k=2, save_last=True)
    stopper = EarlyStopping("val", min_delta=10, patience=3)
    model, trainer = start(layout, folder, callbacks=[keeper, stopper], max_epochs=epochs)
    trainer.fit(model, loader(layout, 19), loader(layout, 9), ckpt_path=resume)
    result = {"weights": {k: x.clone() for k, x in model.state_dict().items()}, "step": trainer.global_step}
    result["best"] = trainer.test(model, loader(layout, 11), ckpt_path="best")
    return result, sorted(path.name for path in folder.iterdir())


@on_ranks(4)
def check_checkpointed(layout, folder, epochs, resume, want):
    result, names = checkpointed(layout, folder, epochs, resume)
    same(result, want[0])
    assert names == want[1]


@pytest.mark.parametrize(("first", "second"), [("dp=2,tp=2", "fully_shard"), ("dp=4", None), (None, "tp=4")])
def test_a_run_resumes_on_another_mesh(first, second, tmp_path):
    for layout, epochs, resume in [(first, 2, None), (second, 9, "last")]:
        want = checkpointed(None, tmp_path / "want", epochs, resume)
        folder = tmp_path / "got"
        if layout is None:
            same(checkpointed(None, folder, epochs, resume)[0], want[0])
        else:
            check_checkpointed(layout, folder, epochs, resume, want)
    assert want[0]["step"] == 12  # stopped early
    opened = [Classifier.load_from_checkpoint(tmp_path / name / "last.ckpt").state_dict() for name in ("got", "want")]
    same(*opened)


@on_ranks(4)
def test_predict_takes_a_distributed_loader(tmp_path):
    want = Classifier().eval()(Rows(13).x).detach()
    model, trainer = start("fully_shard", tmp_path, callbacks=[writer := Indices("epoch")])
    same(torch.cat(trainer.predict(model, shardwise.distribute_loader(loader(None, 13), model))), want)
    assert writer.indices == [[list(range(8)), list(range(8, 13))]]


@on_ranks(4)
def test_errors_say_the_way_out(tmp_path):
    model, trainer = start("dp=4", tmp_path, max_epochs=1)
    trainer.fit(model, loader("dp=4", 8))
    trainer.save_checkpoint(tmp_path / "saved")
    with pytest.raises(ShardwiseError, match="ckpt_path="):
        Classifier.load_from_checkpoint(tmp_path / "saved")
    other = Classifier()
    shardwise.load({"state_dict": other}, tmp_path / "saved", strict=False)
    same(other.state_dict(), model.state_dict())

    model.hparams["parts"] = nn.ParameterList(model.net.parameters())
    with pytest.raises(ShardwiseError, match="ignore="):
        trainer.save_checkpoint(tmp_path / "unsaved")
    with pytest.raises(ShardwiseError, match="without rank_zero_only"):
        model.log("sum", model.net[0].weight.sum(), rank_zero_only=True)
    with pytest.raises(ShardwiseError, match="Remove the DistributedSampler"):
        trainer.validate(model, loader("dp=4", 8, sampler=DistributedSampler(Rows(8))))
    with pytest.raises(ShardwiseError, match="does not fit a job of 4"):
        lightning.Trainer(strategy=ShardwiseStrategy({"dp": 2}), logger=False).test(Classifier(), loader(None, 8))
    other.configure_model = lambda: None
    with pytest.raises(ShardwiseError, match="Nothing in this Classifier is distributed"):
        start("dp=4", tmp_path)[1].test(other, loader(None, 8))


@on_ranks(4)
def check_stock(folder, want):
    options = {"accelerator": "cpu", "max_epochs": 2, "logger": False, "enable_checkpointing": False}
    model = Classifier()
    spread(model.net, "dp=2,tp=2")
    trainer = lightning.Trainer(**options)
    trainer.fit(model, loader(None, 19), loader(None, 9))
    same([model.state_dict(), model.confusion.compute(), trainer.callback_metrics], want)
    with pytest.raises(ShardwiseError, match="ShardwiseStrategy"):
        trainer.save_checkpoint(folder / "shards")
    with pytest.raises(ShardwiseError, match="ShardwiseStrategy"):
        lightning.Trainer(strategy="ddp", devices=4, enable_model_summary=False, **options).fit(model, loader(None, 19))
    os.environ["WORLD_SIZE"] = str(dist.get_world_size())  # which the stock strategy removes


def test_the_stock_strategies_are_right_or_name_ours(tmp_path):
    model, trainer = start(None, tmp_path)
    trainer.fit(model, loader(None, 19), loader(None, 9))
    check_stock(tmp_path, [model.state_dict(), model.confusion.compute(), trainer.callback_metrics])


SCRIPT = """
import os, sys, torch, lightning
from torch.utils.data import DataLoader
from tests.integrations.test_lightning import Classifier, Rows

model = Classifier()
if "LOCAL_RANK" in os.environ:
    torch.nn.init.normal_(model.scale)  # as if nobody had seeded the ranks
options = {"max_epochs": 2, "logger": False, "enable_checkpointing": False}
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="shardwise", **options)
trainer.fit(model, DataLoader(Rows(19), 4, shuffle=True))
trainer.save_checkpoint(sys.argv[1])
"""


@pytest.mark.slow
def test_lightning_launches_the_script(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    paths = [str(Path(__file__).parents[2]), *sys.path]
    command = [sys.executable, tmp_path / "script.py", tmp_path / "saved"]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)}, check=True, timeout=300)
    model, trainer = start(None, tmp_path)
    trainer.fit(model, loader(None, 19, shuffle=True))
    same(Classifier.load_from_checkpoint(tmp_path / "saved").state_dict(), model.state_dict())


def averaged(layout, folder):
    """Weights and DTensors in a callback's state, a linked last checkpoint, workers, and another dtype."""
    for epochs, resume in [(1, None), (2, "last")]:
        callbacks = [EMAWeightAveraging(decay=0.5), ModelCheckpoint(folder, save_last="link")]
        model, trainer = start(layout, folder, callbacks=callbacks, max_epochs=epochs, precision="64-true")
        model.example_input_array = model.example_input_array.double()
        trainer.fit(model, loader(layout, 19, num_workers=1), ckpt_path=resume)
    return model.state_dict()


@on_ranks(4)
def check_averaged(layout, folder, want):
    same(averaged(layout, folder), want)


def test_averaged_weights_resume(tmp_path):
    check_averaged("dp=2,tp=2", tmp_path / "got", averaged(None, tmp_path / "want"))


EDITS = {
    "dropped": lambda saved: saved["state"].pop(1),
    "emptied": lambda saved: saved["state"].clear(),
    "replaced": lambda saved: saved["state"][1].update(step=torch.tensor(0.0), exp_avg=torch.ones(12, 6)),
    "options": lambda saved: saved["param_groups"][0].update(betas=[0.5, 0.6], lr=torch.tensor(0.01)),
}


def resumed(layout, folder, edit):
    model, trainer = start(layout, folder, enable_progress_bar=False)
    model.on_load_checkpoint = lambda checkpoint: edit(checkpoint["optimizer_states"][0])
    trainer.fit(model, loader(layout, 8), ckpt_path=folder / "first.ckpt")
    return model.state_dict()


def edited(layout, folder):
    model, trainer = start(layout, folder, max_epochs=1, enable_progress_bar=False)
    trainer.fit(model, loader(layout, 8))
    trainer.save_checkpoint(folder / "first.ckpt")
    return {name: resumed(layout, folder, edit) for name, edit in EDITS.items()}


@on_ranks(4)
def check_edited(folder, want):
    same(edited("dp=4", folder), want)
    writes = (lambda own: own["exp_avg"].zero_(), lambda own: own["exp_avg"].data.zero_())
    for edit in (*writes, lambda own: own.update(exp_avg=own["exp_avg"] / 2)):
        with pytest.raises(ShardwiseError, match=r"'exp_avg'.*on_train_start"):
            resumed("dp=4", folder, lambda saved, edit=edit: edit(saved["state"][1]))


def test_a_hook_may_edit_the_optimizers_state(tmp_path):
    check_edited(tmp_path / "got", edited(None, tmp_path / "want"))


@on_ranks(4)
def check_ddp(package, folder, want):
    library = importlib.import_module(package)

    class Regressor(library.LightningModule):
        def training_step(self, batch):
            return self.net(batch[0]).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    model = Regressor()
    model.net = shardwise.fully_shard(Classifier().net.eval())
    model.bias = nn.Parameter(torch.zeros(()))  # DDP wants a parameter of its own
    options = {"logger": False, "enable_checkpointing": False, "max_epochs": 1}
    trainer = library.Trainer(accelerator="cpu", strategy="ddp_find_unused_parameters_true", devices=4, **options)
    trainer.fit(model, loader("dp=4", 8))
    os.environ["WORLD_SIZE"] = "4"  # which the stock strategy removes
    same(model.net.state_dict(), want)
    with pytest.raises(ShardwiseError, match="ShardwiseStrategy"):
        trainer.save_checkpoint(folder / "shards")


@pytest.mark.parametrize("package", ["lightning", "pytorch_lightning"])
def test_ddp_trains_a_fully_sharded_model_and_refuses_to_save_it(package, tmp_path):
    net = Classifier().net.eval()
    net(Rows(8).x).square().mean().backward()
    torch.optim.SGD(net.parameters(), 0.1).step()
    check_ddp(package, tmp_path, net.state_dict())


def requeue_at_a_signal(folder):
    class Signalled(Classifier):
        def on_before_optimizer_step(self, optimizer):
            if self.global_rank == 1 and self.global_step == 1:
                signal.raise_signal(signal.SIGUSR1)

    rank = os.environ["RANK"]
    os.environ.update(SLURM_NTASKS="2", SLURM_NTASKS_PER_NODE="2", SLURM_JOB_ID="7")
    os.environ.update(SLURM_PROCID=rank, SLURM_LOCALID=rank, SLURM_NODEID="0")
    model, trainer = start("dp=4", folder, Signalled(), max_epochs=1, devices=2, plugins=[SLURMEnvironment()])
    with mock.patch("lightning.pytorch.trainer.connectors.signal_connector.call", return_value=0) as scontrol:
        trainer.fit(model, loader(None, 64))
    return [call.args[0] for call in scontrol.call_args_list]


@pytest.mark.slow
def test_slurms_requeue_saves_between_two_batches(tmp_path):
    assert on_new_ranks(requeue_at_a_signal, 2, tmp_path) == [[["scontrol", "requeue", "7"]], []]
    assert folders.read_outline(tmp_path / "hpc_ckpt_1.ckpt", torch.load)["global_step"] == 2


class Resumable(DataLoader):
    """Its state is the order of its rows."""

    def state_dict(self):
        return {"order": list(self.sampler)}

    def load_state_dict(self, state):
        self.sampler[:] = state["order"]


def resume_a_loader(layout, folder):
    for steps, order, path in ((2, range(15, -1, -1), None), (4, range(16), folder / f"{layout}.ckpt")):
        model, trainer = start(layout, folder, max_steps=steps, limit_val_batches=0)
        model.net[2].p = 0
        trainer.fit(model, Resumable(Rows(16), 8 // PARTS[layout], sampler=list(order)), ckpt_path=path)
        trainer.save_checkpoint(folder / f"{layout}.ckpt")
    return dict(model.state_dict())


@on_ranks(4)
def check_resumed_loader(folder, want):
    same(resume_a_loader("dp=2,tp=2", folder), want)


def test_a_loaders_own_state_resumes(tmp_path):
    check_resumed_loader(tmp_path, resume_a_loader(None, tmp_path))
