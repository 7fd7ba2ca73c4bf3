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
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardwise.base.errors import ShardwiseTypeError, ShardwiseValueError
from shardwise.checkpoint import manifest
from shardwise.checkpoint.errors import CheckpointError
from shardwise.checkpoint.tensor_file import new_file

_OURS = re.compile(r"shardwise-[0-9a-f]{16}(-[0-9]{5,}\.safetensors|\.partial)")
_UNPUBLISHED = (manifest.NAME, "model.safetensors", "config.json", "generation_config.json")  # in a folder beside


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

    @contextlib.contextmanager
    def replacing(self, name: str) -> Iterator[Path]:
        """A path for `new_file`. It takes the place of `name` when the block ends."""
        partial = self.folder / f"shardwise-{self.token}.partial"
        yield partial
        _sync(self.folder)  # the files that this one names must be there first
        os.replace(partial, self.folder / name)
        _sync(self.folder)

    def put(self, name: str, data: bytes) -> None:
        with self.replacing(name) as path, new_file(path) as file:
            file.write(data)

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
        with contextlib.suppress(OSError):
            for entry in _beside(self.target).iterdir():
                if is_ours(entry.name) or entry.name in _UNPUBLISHED:
                    entry.unlink()
            _beside(self.target).rmdir()
        with contextlib.suppress(OSError, CheckpointError):  # with a manifest that we cannot read, any may be in use
            listed = manifest.read_json(self.target / manifest.NAME) if (self.target / manifest.NAME).exists() else None
            used = set() if listed is None else _files_named(listed)
            for entry in self.target.iterdir():
                if is_ours(entry.name) and entry.name not in used:
                    entry.unlink()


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


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems cannot sync folders
            raise
    finally:
        os.close(descriptor)
