"""Replacing what a folder holds in one step, whenever the process or the machine may stop.

Each save writes files under new names, and commits by renaming one of them. A folder that does not exist yet is
built beside its place and renamed, so that it appears whole. Only files with names of our pattern are ever deleted.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardwise.base.errors import ShardwiseTypeError, ShardwiseValueError
from shardwise.checkpoint.errors import CheckpointError
from shardwise.checkpoint.format import manifest
from shardwise.checkpoint.format.tensor_file import new_file

_OURS = re.compile(r"shardwise-[0-9a-f]{16}(-[0-9]{5,}\.safetensors|\.partial)")


def parse_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ShardwiseTypeError(f"The state comes first and the path second. Got a {type(path).__name__} as the path.")
    text = os.fspath(path)
    if not text or re.match(r"[a-z0-9]+://", text):
        raise ShardwiseValueError(f"{text!r} is no path of a folder. Mount remote storage, or copy the folder to it.")
    return Path(text).expanduser().absolute()


def is_ours(name: str) -> bool:
    return _OURS.fullmatch(name) is not None


class Draft:
    """One save in progress. Its `fields` make the same draft on other ranks."""

    def __init__(self, target: str, folder: str, token: str) -> None:
        self.fields = [target, folder, token]
        self.target, self.folder, self.token = Path(target), Path(folder), token

    @staticmethod
    def begin(target: Path) -> Draft:
        target = target.resolve()
        if target.exists() and not target.is_dir():
            raise NotADirectoryError(errno.ENOTDIR, "A checkpoint is a folder, and this is a file", str(target))
        draft = Draft(str(target), str(target if target.exists() else _beside(target)), secrets.token_hex(8))
        draft.clear_leftovers()
        _make_folder(draft.folder)
        return draft

    def data_file(self, rank: int) -> Path:
        return self.folder / f"shardwise-{self.token}-{rank:05}.safetensors"

    @property
    def _partial(self) -> Path:
        return self.folder / f"shardwise-{self.token}.partial"

    def put(self, name: str, data: bytes) -> None:
        with new_file(self._partial) as file:
            file.write(data)
        _sync(self.folder)  # the files that this one names must be there first
        os.replace(self._partial, self.folder / name)
        _sync(self.folder)

    @contextlib.contextmanager
    def staging(self) -> Iterator[Path]:
        """An empty folder. When the block ends, each file in it takes the place of its namesake, the largest first."""
        self._partial.mkdir()
        yield self._partial
        for file in sorted(filter(Path.is_file, self._partial.rglob("*")), key=lambda file: -file.stat().st_size):
            place = self.folder / file.relative_to(self._partial)
            _make_folder(place.parent)
            _sync(file)
            os.replace(file, place)
            _sync(place.parent)
        shutil.rmtree(self._partial)

    def publish(self) -> None:
        if self.folder != self.target:
            try:
                os.rename(self.folder, self.target)
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                    raise
                self._move_in()
            _sync(self.target.parent)
        self.clear_leftovers()

    def _move_in(self) -> None:
        """The user has made the folder meanwhile, as by saving a tokenizer there during a background save."""
        for name in sorted(os.listdir(self.folder), key=lambda name: name == manifest.NAME):
            os.replace(self.folder / name, self.target / name)
            _sync(self.target)

    def clear_leftovers(self) -> None:
        """Deletes our files that the checkpoint does not use. What cannot be deleted now waits for the next save."""
        shutil.rmtree(_beside(self.target), ignore_errors=True)
        with contextlib.suppress(OSError, CheckpointError):  # with a manifest that we cannot read, any may be in use
            listed = manifest.read_json(self.target / manifest.NAME) if (self.target / manifest.NAME).exists() else None
            used = set() if listed is None else _files_named(listed)
            for entry in self.target.iterdir():
                if is_ours(entry.name) and entry.name not in used:
                    (shutil.rmtree if entry.is_dir() else os.unlink)(entry)


def _files_named(fields: dict[str, Any]) -> set[str]:
    if fields.get("version") != manifest.VERSION or not manifest.is_intact(fields):
        raise CheckpointError("The manifest is damaged, or of another version.")
    return {file["name"] for file in fields["files"]}


def _beside(target: Path) -> Path:
    return target.parent / f".{target.name[:200]}.shardwise-partial"


def _make_folder(folder: Path) -> None:
    if not folder.exists():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync(folder.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems cannot sync folders
            raise
    finally:
        os.close(descriptor)
