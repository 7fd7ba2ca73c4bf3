"""Choosing a mesh for the job's own ranks, for `parallelize` without one."""

from __future__ import annotations

import json
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.base.arguments import Args, Kwargs
from shardwise.base.errors import ShardwiseError, ShardwiseValueError
from shardwise.base.text import counted, show_bytes
from shardwise.comm.collectives.attempts import attempt
from shardwise.comm.job import world
from shardwise.comm.mesh.device_mesh import DeviceMesh, init_device_mesh
from shardwise.models import inputs
from shardwise.models.blocks import usual_batch_dim
from shardwise.models.data.microbatches import named
from shardwise.models.plan import make_plan
from shardwise.models.tp import probe
from shardwise.planner import report
from shardwise.planner.choice import ORDER
from shardwise.planner.hardware import Hardware
from shardwise.planner.measuring import measure
from shardwise.planner.search import Search, Space
from shardwise.planner.workload import Workload

_USUAL_LENGTH = 1024  # tokens, without an example
_COMPARED = 4


def choose_mesh(model: nn.Module, options: Kwargs) -> tuple[DeviceMesh, str, bool]:
    """The mesh, the reason in words, and whether the step should fit. `options` are those of `parallelize`.

    All ranks measure their hardware, and the first decides, so noise in the measurements cannot divide them.
    """
    if options["split_points"] is not None or options["stages_per_rank"] != 1:
        raise ShardwiseValueError(
            "split_points and stages_per_rank need a mesh with a dim named 'pp'. Without a mesh, parallelize chooses "
            "one for the unchanged loop, which has no pipeline. `shardwise plan` also considers pipelines."
        )
    needed = {"tp": options["sequence_parallel"] or options["overrides"], "dp": options["zero_stage"] != 3}
    make_plan(model, init_device_mesh("meta", (1, 1), mesh_dim_names=("dp", "tp")), **options)  # refuses what is wrong
    device = _device_for(model)
    everyone = init_device_mesh(device, (world.join(device).size,), mesh_dim_names=("dp",))
    decision: dict[str, Any] = {"mesh": {"dp": 1}, "reason": "The job has one rank.", "fits": True}
    if everyone.size() > 1:
        hardware, group = measure(everyone), everyone.everyone

        def decide() -> bytes:
            return b"" if everyone.rank else json.dumps(_decide(model, options, hardware, everyone.size())).encode()

        _, answers = attempt(decide, lambda x: group.exchange(x, "to choose a mesh"), group.ranks, report=bytes)
        decision = json.loads(answers[0])
    sizes = {name: decision["mesh"].get(name, 1) for name in ORDER if name in decision["mesh"] or needed.get(name)}
    mesh = init_device_mesh(device, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    return mesh, decision["reason"], decision["fits"]


def _device_for(model: nn.Module) -> torch.device:
    """The kind that the model is on already, or else the host's accelerator if it has one."""
    placed = next((x.device for x in model.parameters() if x.device.type not in ("cpu", "meta")), None)
    found = placed or torch.accelerator.current_accelerator(check_available=True)
    return torch.device(found.type if found and (placed or found.type != "mps") else "cpu")  # ranks cannot share "mps"


def _decide(model: nn.Module, options: Kwargs, hardware: Hardware, ranks: int) -> dict[str, Any]:
    settled = {name: options[name] for name in ("mixed_precision", "overrides", "example_inputs", "batch_dim")}
    try:
        example = _Example(model, options, ranks)
        space = Space(
            activation_checkpointing=[options["activation_checkpointing"]],
            sequence_parallel=[bool(options["sequence_parallel"])],
            zero_stage=options["zero_stage"],
            length=example.length,
            microbatches=1,
            pipelines=False,
            # On a toy input `tp` wins even where it shards nothing, and on the real batch it would lose.
            tensor_parallel=not example.is_toy or bool(options["sequence_parallel"] or options["overrides"]),
        )
        workload = Workload(model, example.rows, example.on_meta, hardware, **settled)
        found = Search(workload, ranks, space).best(_COMPARED)
        if not (found[0].fits or space.tensor_parallel):
            found = Search(workload, ranks, space._replace(tensor_parallel=True)).best(_COMPARED)
    except Exception as error:  # the model's own code ran, on copies that it may not expect
        cause = error if isinstance(error, ShardwiseError) else repr(error)
        reason = f"Chose dp={ranks}, which suits most models, since no dry run could compare the meshes. {cause}"
        return {"mesh": {"dp": ranks}, "reason": reason, "fits": True}
    best = found[0]
    lines = [
        f"Chose {best.choice.mesh_in_words()} for {counted(ranks, f'{hardware.name} rank')}, as "
        f"{'the fastest mesh that fits' if best.fits else 'the mesh that needs least memory'} for a step of AdamW on "
        f"{example}. {report.verdict(best)}",
        *(
            f"  {each.choice.mesh_in_words()}: about {report.show_seconds(each.step_seconds)} and "
            f"{show_bytes(each.peak_bytes)} ({report.time_in_words(each)})"
            for each in found
        ),
    ]
    return {"mesh": dict(best.choice.mesh), "reason": "\n".join(lines), "fits": best.fits}


class _Example:
    """A batch like those that the model will get: the user's, or a guess with a row for each rank."""

    def __init__(self, model: nn.Module, options: Kwargs, ranks: int) -> None:
        self._is_guessed = options["example_inputs"] is None
        self._dim = usual_batch_dim(model) if options["batch_dim"] is None else options["batch_dim"]
        self._call = _guess(model) if self._is_guessed else probe.as_call(options["example_inputs"])
        self.is_toy = self._is_guessed and not _takes_only_tokens(self._call[1])
        lead = inputs.leading(inputs.tensors_in([("", self._call[0]), *named(self._call[1])]))
        if lead is None or not lead.numel():
            raise ShardwiseValueError("The example has no tensor with rows.")
        self._dim = min(self._dim, lead.ndim - 1)
        self._given_rows = lead.shape[self._dim]
        self.rows = ranks if self._is_guessed else self._given_rows
        self._shape = self._resized(lead, self.rows).shape
        self.length = lead.shape[1 - self._dim] if lead.ndim == (3 if lead.is_floating_point() else 2) else 0

    def _resized(self, x: Tensor, rows: int) -> Tensor:
        """Its first row, repeated."""
        dim = min(self._dim, x.ndim - 1)
        if not x.ndim or x.shape[dim] != self._given_rows:
            return x
        return x.narrow(dim, 0, 1).expand(*x.shape[:dim], rows, *x.shape[dim + 1 :])

    def on_meta(self, rows: int) -> tuple[Args, Kwargs]:
        def twin(x: Tensor) -> Tensor:
            shape = self._resized(torch.empty(x.shape, device="meta"), rows).shape
            if type(x) is not Tensor or not x.is_cpu or x.is_floating_point():
                return torch.empty(shape, dtype=x.dtype, device="meta")
            return self._resized(x, rows).contiguous().to("meta")  # so the dry run knows the values of a mask

        return probe.copy_of(self._call, twin)

    def __str__(self) -> str:
        shape = " x ".join(map(str, self._shape))
        return f"a batch of {shape}{' (a guess: pass example_inputs= for yours)' if self._is_guessed else ''}"


def _takes_only_tokens(kwargs: Kwargs) -> bool:
    return kwargs.keys() - {"use_cache", "labels"} == {"input_ids"}


def _guess(model: nn.Module) -> tuple[Args, Kwargs]:
    call = probe.rehearse(model, None)
    if call is None:
        raise ShardwiseValueError("No guessed input fits the model. Pass example_inputs=.")
    args, kwargs = call
    if not _takes_only_tokens(kwargs):
        return args, kwargs
    config: Any = getattr(model, "config", None)
    length = min(_USUAL_LENGTH, getattr(config, "max_position_embeddings", None) or _USUAL_LENGTH)
    tokens = torch.ones(1, length, dtype=torch.long, device="cpu")
    predicts_tokens = getattr(model, "can_generate", bool)()
    return args, kwargs | {"input_ids": tokens} | ({"labels": tokens, "use_cache": False} if predicts_tokens else {})
