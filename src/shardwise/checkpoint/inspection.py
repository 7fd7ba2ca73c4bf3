"""`shardwise inspect PATH`: lists a checkpoint, and verifies every byte of it."""

from __future__ import annotations

import argparse
import math
import reprlib
from collections.abc import Iterator
from typing import Any

from shardwise.base.text import counted, printable, show_bytes, show_type
from shardwise.checkpoint.errors import CheckpointOSError
from shardwise.checkpoint.format import manifest, reading
from shardwise.checkpoint.format.manifest import whole_box
from shardwise.checkpoint.format.values import Path, Reference, label
from shardwise.checkpoint.huggingface import weights
from shardwise.checkpoint.locating import locate
from shardwise.checkpoint.progress import Progress


def add_command(commands: Any) -> None:
    summary = "list a checkpoint, and verify its checksums"
    parser = commands.add_parser("inspect", help=summary, description=summary)
    parser.add_argument("path", help="a checkpoint, or a Hugging Face model's folder")
    parser.add_argument("--no-verify", action="store_true", help="check that the files are there, and read no data")
    parser.set_defaults(handler=_run)


def _run(options: argparse.Namespace) -> int:
    try:
        inspect(options.path, verify=not options.no_verify)
    except BrokenPipeError:  # as with `| head`
        return 1
    except CheckpointOSError:
        raise
    except OSError as error:
        raise CheckpointOSError(str(error)) from error
    return 0


def inspect(path: str, verify: bool) -> None:
    source = locate(path)
    folder, saved = (source, manifest.read(source)) if source.is_dir() else (source.parent, weights.read(source))
    origin = (
        f"format version {saved.version}, saved by {counted(saved.ranks, 'rank')}" if saved.version else "safetensors"
    )
    print(f"{source}: {origin}")
    rows = [(printable(key), text) for key, text in _rows(saved.state, (), saved)]
    width = min(max((len(key) for key, _ in rows), default=0), 72)
    for key, text in rows:
        print(f"  {key:{width}}  {text}")
    total = sum(math.prod(stored.shape) * stored.dtype.itemsize for stored in saved.tensors.values())
    print(f"{counted(len(saved.tensors), 'tensor')}, {show_bytes(total)}, in {counted(len(saved.files), 'file')}")
    if saved.forks:
        print(f"Differing by rank, shown as on the first: {printable(', '.join(saved.forks))}")
    reading.check_sizes(folder, saved.files)
    if verify and saved.version:
        reader = reading.Reader(folder)
        for name, stored in saved.tensors.items():
            reader.add(name, stored, whole_box(stored.shape), None)
        with Progress("Verifying", reader.size) as progress:
            reader.check(progress.advance)
        print("OK: every checksum matches.")
    else:
        print("The files are all there. " + ("No data was read." if saved.version else "They have no checksums."))


def _rows(value: Any, path: Path, saved: manifest.Manifest) -> Iterator[tuple[str, str]]:
    if isinstance(value, Reference):
        stored = saved.tensors[value.name]
        yield label(path), f"{show_type(stored)} in {counted(len(stored.shards), 'shard')}"
    elif isinstance(value, dict) and value:
        for key, item in value.items():
            yield from _rows(item, (*path, key), saved)
    elif isinstance(value, list | tuple) and any(isinstance(item, dict | Reference) for item in value):
        yield from _rows(dict(enumerate(value)), path, saved)
    else:
        yield label(path), printable(reprlib.repr(value))
