"""`load`: match the state with the checkpoint, check every byte that is needed, and only then change the state."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.base import checks, overlaps
from shardwise.base.errors import ShardwiseError
from shardwise.base.text import listed
from shardwise.checkpoint.background import raise_unseen, wait_for_background_save
from shardwise.checkpoint.coordinator import Coordinator
from shardwise.checkpoint.errors import CheckpointError
from shardwise.checkpoint.format import manifest, reading
from shardwise.checkpoint.format.values import label
from shardwise.checkpoint.huggingface import weights
from shardwise.checkpoint.locating import locate
from shardwise.checkpoint.progress import Progress
from shardwise.checkpoint.state import buffers, objects, targets, unset
from shardwise.checkpoint.state import random_state as generators
from shardwise.checkpoint.state.matching import NO_LAYOUT, Matcher
from shardwise.comm.job.faults import CommunicationError
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.inner import held_by, history, refuse_crossed_writes, writing

_KEYS_SHOWN = 8
_TRIES = 10  # while other jobs replace the checkpoint


class LoadResult(NamedTuple):
    """What a load with `strict=False` skipped. The same on every rank."""

    missing_keys: list[str]  # in the state, and not in the checkpoint
    unexpected_keys: list[str]  # in the checkpoint, and in no rank's state
    mismatched_keys: list[str]  # in both, with another shape, dtype or kind


def load(state: Any, path: str | os.PathLike[str], *, strict: bool = True, random_state: bool = True) -> LoadResult:
    """Fills `state` in place from a checkpoint that any number of ranks saved. Every rank calls it.

    `path` may also be a Hugging Face model's folder or hub name; `state` is then the model. Tensors on the meta
    device are given memory. With `strict=False`, what does not match is skipped and returned, where otherwise it
    raises. With `random_state=False`, the random generators are left alone.

    Raises FileNotFoundError only if nothing was saved at `path`.

    How the state is filled:

    - A tensor on the meta device stays the same object. It gets memory on its mesh's device, or on the host under
      `CPUOffloadPolicy`. A plain one goes to the device that the rest of the state computes on, and one that
      `strict=False` skips stays on the meta device.
    - An object with `state_dict` and `load_state_dict` has the tensors of its present state dict filled in place, and
      is then handed what was saved.
    - Where the state has no tensor, a saved one is made on the host, with its ties, `requires_grad` and the class
      `Parameter`. Any other subclass raises.
    - A named tuple takes its class from the state, or else from a module that is already imported, or else gets a new
      one. Other fields in the state are a mismatch. For a container whose constructor is in Python, or a `defaultdict`
      with your own factory, the state must already hold such a value.
    - On another number of ranks, a random generator that was equal on all ranks is restored on all. One that differed
      is restored on the ranks that the old job had, and left alone on the others.

    Checksums are verified before anything changes, so the data is read twice, except for new optimizer state and meta
    tensors. No lock is taken: if another job's save replaces the files, the load starts again, up to 10 times.

    A hub name is tried only if `state` is the model itself and no folder has that name. Each rank reads only its own
    part of a Hugging Face weight, also of experts that Transformers stacks. For Transformers' other conversions it
    reads one whole weight at a time.
    """
    checks.expect_flags(strict=strict, random_state=random_state)
    return load_some(state, path, strict, random_state)


def load_some(
    state: Any, path: Any, strict: bool, random_state: bool, may_skip: Callable[[str], bool] = lambda _: False
) -> LoadResult:
    """`load`, which is not `strict` about a key that only one side has and that it `may_skip`."""
    failure = wait_for_background_save()
    coordinator = Coordinator(purpose="for loading a checkpoint")
    if failure is not None:
        coordinator.attempt(raise_unseen, failure, "This load might have found an older state, and did nothing. ")
    for tries_left in reversed(range(_TRIES)):
        files_seen = _Files()
        try:
            job, result = _fill(state, path, strict, may_skip, files_seen, coordinator)
            break
        except CommunicationError:
            raise
        except ShardwiseError:
            if not tries_left or not any(coordinator.exchange(files_seen.have_changed())):
                raise
    with torch.no_grad():
        coordinator.attempt(job.finish, random_state)
    return result


class _Files:
    """Tells whether another job has replaced what this load reads. Then the load starts again, on the new files."""

    def __init__(self) -> None:
        self._stamps: dict[Path, tuple[int, ...] | None] = {}

    def watch(self, path: Path) -> None:
        self._stamps.setdefault(path, self._stamp(path))

    def have_changed(self) -> bool:
        return any(self._stamp(path) != stamp for path, stamp in self._stamps.items())

    @staticmethod
    def _stamp(path: Path) -> tuple[int, ...] | None:
        with contextlib.suppress(OSError):
            status = path.stat()
            return status.st_ino, status.st_size, status.st_mtime_ns
        return None


@torch.no_grad()
def _fill(
    state: Any, path: Any, strict: bool, may_skip: Callable[[str], bool], seen: _Files, coordinator: Coordinator
) -> tuple[_Load, LoadResult]:
    """Gives the state's tensors their values."""
    job = coordinator.attempt(_Load, state, path, seen, coordinator)
    result = _compare(job, coordinator, strict, may_skip)
    filled = [tensor for tensor, _ in job.matcher.fills.values()]
    coordinator.attempt(refuse_crossed_writes, filled, filled, "load")
    with contextlib.ExitStack() as writes:
        with coordinator.attempt(job.prepare, coordinator) as progress, contextlib.ExitStack() as files:
            coordinator.attempt(job.check, progress, files)
            for tensor in job.overwritten:
                writes.enter_context(writing(tensor))  # not in an attempt: for a mirror, it communicates
            coordinator.attempt(job.fill, progress)
        for target in job.targets:
            target.finish()
    for tensor, name in (*job.matcher.fills.values(), *job.matcher.made):
        if isinstance(tensor, DTensor):
            history.fill(tensor, f"{job.identity} {name.partition('@')[0]}")
    return job, result


class _Load:
    def __init__(self, state: Any, path: Any, seen: _Files, coordinator: Coordinator) -> None:
        self.source = locate(weights.download_if_hub_name(state, path))
        is_foreign = not self.source.is_dir()
        self.folder = self.source.parent if is_foreign else self.source
        self._seen = seen
        if is_foreign:
            seen.watch(self.source)
            for name in weights.files_of(self.source):
                seen.watch(self.folder / name)
            self.saved = weights.read_for(state, self.source)
            self.identity = weights.fingerprint(self.source)
        else:
            seen.watch(self.folder / manifest.NAME)
            self.saved = manifest.read(self.folder, coordinator.rank, coordinator.size)
            self.identity = self.saved.files[0].name if self.saved.files else ""  # each save draws new names
        reading.check_sizes(self.folder, self.saved.files[coordinator.rank :: coordinator.size])
        self.matcher = Matcher(state, self.saved.tensors, coordinator.size, casts=is_foreign)
        self.matcher.match(state, self.saved.state)
        self.reader = reading.Reader(self.folder)
        self.targets: list[targets.Target] = []
        self._devices = generators.devices_of(tensor for tensor, _ in self.matcher.fills.values())
        self._computed: list[tuple[targets.Target, Any]] = []
        self._buffers = self._recompute_buffers()

    @property
    def overwritten(self) -> list[Tensor]:
        """The user's tensors that have memory already."""
        return [tensor for tensor, _ in (*self.matcher.fills.values(), *self._buffers.values()) if not tensor.is_meta]

    def _recompute_buffers(self) -> dict[int, tuple[Tensor, Tensor]]:
        found = {}
        for module, path in self.matcher.modules:
            for name, buffer, value in buffers.recompute(module):
                if value is not None:
                    found[id(buffer)] = (buffer, value)
                else:
                    self.matcher.mismatch((label((*path, name)),), _NO_VALUES)
        return found

    def prepare(self, coordinator: Coordinator) -> Progress:
        """Gives memory to new tensors, and lists the reads."""
        device = self._device_for_plain_tensors()
        wanted = [(*item, True) for item in self.matcher.fills.values()] + [(*m, False) for m in self.matcher.made]
        for tensor, name, is_live in wanted:
            target, stored = targets.target_of(tensor, device, is_live), self.saved.tensors[name]
            self.targets.append(target)
            if stored.compute is not None:
                self._computed.append((target, stored.compute))
            elif target.box is not None:
                self.reader.add(name, stored, target.box, target.local, target.is_live)
        for buffer, value in self._buffers.values():
            self.targets.append(targets.target_of(buffer, device))
            self._computed.append((self.targets[-1], lambda value=value: value))
        return Progress(f"Loading {self.folder.name}", self.reader.size, coordinator.rank == 0)

    def _device_for_plain_tensors(self) -> torch.device:
        """Where the rest of the state computes."""
        devices = sorted(self._devices | {torch.get_default_device()}, key=str)
        return next((device for device in devices if device.type not in ("cpu", "meta")), torch.device("cpu"))

    def check(self, progress: Progress, files: contextlib.ExitStack[Any]) -> None:
        for tensor, *names in self.matcher.ties:
            box = targets.box_of(tensor)
            if box is not None and not overlaps.same_bits(
                *(reading.read(self.folder, n, self.saved.tensors[n], box) for n in names)
            ):
                raise CheckpointError(
                    f"{names[0]!r} and {names[1]!r} are one tensor in the state, and differ in {self.source}. "
                    "Untie them, or load into a model that was built without the tie."
                )
        self._check_shared_memory()
        self.reader.check(progress.advance, files)

    def _check_shared_memory(self) -> None:
        """For tied tensors that are separate objects, as in a state dict, and for views of one tensor."""
        fills = self.matcher.fills.values()
        tensors, names = [tensor for tensor, _ in fills], [name for _, name in fills]
        for group in overlaps.overlapping(list(map(held_by, tensors))):
            shards = [held_by(tensors[index]) for index in group]
            if len({(names[i], x.storage_offset(), x.stride()) for i, x in zip(group, shards)}) == 1:
                continue  # they were tied when they were saved, too
            if not overlaps.can_hold(shards, [self._value_for(tensors[index], names[index]) for index in group]):
                raise CheckpointError(
                    f"{listed([names[index] for index in group])} share memory in the state, and differ there in "
                    f"{self.source}. Untie them, or load into a model that was built without the tie."
                )

    def _value_for(self, tensor: Tensor, name: str) -> Tensor:
        stored, box = self.saved.tensors[name], targets.box_of(tensor)
        if stored.compute is None:
            return reading.read(self.folder, name, stored, box)  # type: ignore[arg-type]
        value = torch.empty_like(held_by(tensor))
        targets.copy_part(targets.Target(box, value, False, lambda: None), stored.compute())
        return value

    def fill(self, progress: Progress) -> None:
        self.reader.fill(progress.advance)
        for target, compute in self._computed:
            targets.copy_part(target, compute())
        if not self.saved.version and self._seen.have_changed():  # such files keep their names, and have no checksums
            raise CheckpointError(
                f"{self.source} changed while it was read, so the state may hold parts of two models. Load it again "
                "when no job writes there."
            )

    def finish(self, random_state: bool) -> None:
        for step in self.matcher.steps:
            step()
        for module, _ in self.matcher.modules:
            buffers.note_load(module)
            unset.guard(module)
        if random_state:
            generators.restore(self.saved.random, self._devices)


_NO_VALUES = (
    "is a buffer on the meta device that no checkpoint holds. Make it persistent, build it on a real device, or set "
    "it in its module's reset_parameters"
)


def _check_versions(job: _Load, coordinator: Coordinator, strict: bool) -> None:
    """Of a tensor that differed among the saving ranks, "w" is the first one's version, and "w@3" is rank 3's."""
    forked = {name.partition("@")[0] for name in job.saved.tensors if "@" in name and job.saved.version}
    if not forked:
        return
    mine = [
        (tensor, key, name) for tensor, name in job.matcher.fills.values() if (key := name.partition("@")[0]) in forked
    ]
    versions = coordinator.distinct({key: name for _, key, name in mine})

    def check() -> None:
        for tensor, key, name in mine:
            if strict and coordinator.size != job.saved.ranks and isinstance(tensor, torch.nn.Parameter):
                raise CheckpointError(
                    f"The parameter {key!r} differed among the {job.saved.ranks} ranks that saved {job.source}, as "
                    f"between pipeline stages, and this job has {coordinator.size}. Load it on {job.saved.ranks} ranks "
                    "and give each stage its own keys, or pass strict=False to take the first rank's."
                )
            others = {rank for ranks, theirs in versions if theirs.get(key, name) != name for rank in ranks}
            ranks = tensor.device_mesh.grid.ranks if isinstance(tensor, DTensor) else ()
            if coordinator.rank in ranks and (clashing := sorted(others.intersection(ranks))):
                raise CheckpointError(
                    f"Ranks {coordinator.rank} and {clashing[0]} saved different values as {key!r}, and would now "
                    "fill one DTensor with both. Load it on the meshes that it was saved on, or as a plain tensor."
                )

    coordinator.attempt(check)


def _refuse_forks(job: _Load, coordinator: Coordinator) -> None:
    """Buffers pass. Statistics of a rank's own batches have no single value, and DDP too keeps the first rank's."""
    own = [
        label((*path, objects.portable_name(name)))
        for module, path in job.matcher.modules
        for name, _ in module.named_buffers(remove_duplicate=False)
    ]
    views = coordinator.distinct(sorted(set(own).intersection(job.saved.forks)))
    if lost := [key for key in job.saved.forks if not any(key in view for _, view in views)]:
        raise CheckpointError(
            f"These values differed among the {job.saved.ranks} ranks that saved {job.source}, and this job has "
            f"{coordinator.size}: {listed(lost)}. The state is unchanged. Load it on {job.saved.ranks} ranks, or pass "
            "strict=False to take the first rank's. To open on any mesh, save values that all ranks share, such as "
            "a position in the whole data set."
        )


def _compare(job: _Load, coordinator: Coordinator, strict: bool, may_skip: Callable[[str], bool]) -> LoadResult:
    matcher = job.matcher
    strict = any(coordinator.exchange(bool(strict)))  # all ranks raise, or none
    if len(coordinator.distinct(job.saved.version and [file.name for file in job.saved.files])) > 1:
        raise CheckpointError(f"The ranks found different checkpoints; this one is {job.source}. Give all the same.")
    views = [view for _, view in coordinator.distinct([matcher.missing, matcher.unexpected, matcher.mismatched])]
    missing = list(dict.fromkeys(key for view in views for key in view[0]))
    unwanted_by_all = set.intersection(*(set(view[1]) for view in views))
    unexpected = [key for key in views[0][1] if key in unwanted_by_all]
    mismatched = {key: text for view in views for key, text in view[2].items()}
    missing, unexpected = ([key for key in keys if not may_skip(key)] for keys in (missing, unexpected))
    mismatched = {key: text for key, text in mismatched.items() if text != NO_LAYOUT or not may_skip(key)}
    if strict and (missing or unexpected or mismatched):
        lines = [f"{key!r} {text}." for key, text in list(mismatched.items())[:_KEYS_SHOWN]]
        lines += [f"{len(mismatched) - _KEYS_SHOWN} more keys do not match."] * (len(mismatched) > _KEYS_SHOWN)
        lines += [f"Missing from the checkpoint: {listed(missing)}."] * bool(missing)
        lines += [f"Only in the checkpoint: {listed(unexpected)}."] * bool(unexpected)
        raise CheckpointError(
            "\n  ".join([f"{job.source} does not fit the state, which is unchanged.", *lines])
            + "\nPass strict=False to load the rest and skip these."
        )
    _check_versions(job, coordinator, strict)
    if strict and job.saved.forks and not job.saved.allows_forks:
        _refuse_forks(job, coordinator)
    if job.saved.forks and coordinator.rank == 0:
        warnings.warn(
            f"These values differed among the {job.saved.ranks} ranks that saved {job.source}, so this job of "
            f"{coordinator.size} gets the first rank's: {listed(job.saved.forks)}.",
            stacklevel=6,
        )
    return LoadResult(missing, unexpected, list(mismatched))
