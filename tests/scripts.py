"""Runs a script whose work is done in `shardwise.spawn`, without paying for two more imports of torch."""

import contextlib
import runpy
import sys
from unittest import mock


def run_spawning_script(path, *arguments, folder):
    """As `__main__` of this process, so that its ranks come from the fork server that the tests share."""
    with contextlib.chdir(folder), mock.patch.object(sys, "argv", [str(path), *map(str, arguments)]):
        try:
            runpy.run_path(str(path), run_name="__main__")
        except SystemExit as ending:
            assert not ending.code, f"{path} exited with {ending.code!r}"
