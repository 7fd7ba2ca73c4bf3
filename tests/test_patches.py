import pkgutil
import subprocess
import sys

import pytest
import torch

from shardwise import patches

PATCHES = patches.TORCH + patches.LIBRARIES + patches.LIGHTNING


# `pytorch_lightning` is the same code as `lightning` under its older name.
@pytest.mark.parametrize(
    "patch",
    [p for p in PATCHES if not p.target.startswith(("pytorch_l", "lightning_f"))],
    ids=lambda patch: patch.target,
)
def test_the_pinned_library_has_the_target(patch):
    try:
        target = pkgutil.resolve_name(patch.target)
    except (AttributeError, ModuleNotFoundError):
        if patch.target.startswith("torch.") and torch.__version__ < (2, 13):
            pytest.skip("This torch is older than the function.")
        raise
    assert target.__code__.co_name == "patched"
    assert callable(pkgutil.resolve_name(patch.wrapper))


def test_importing_shardwise_loads_no_optional_package():
    packages = {patch.target.partition(":")[0].partition(".")[0] for patch in PATCHES} - {"torch"}
    script = f"import sys, shardwise; assert not {packages} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=True, capture_output=True).stdout == b""
