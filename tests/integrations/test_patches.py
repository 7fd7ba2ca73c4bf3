import pkgutil
import subprocess
import sys

import pytest

from shardwise.integrations.patches import PATCHES


@pytest.mark.parametrize("patch", PATCHES, ids=lambda patch: patch.target)
def test_the_pinned_library_has_the_target(patch):
    assert pkgutil.resolve_name(patch.target).__code__.co_name == "patched"
    assert callable(pkgutil.resolve_name(patch.wrapper))


def test_importing_shardwise_loads_no_optional_package():
    packages = {patch.target.partition(":")[0].partition(".")[0] for patch in PATCHES} - {"torch"}
    script = f"import sys, shardwise; assert not {packages} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=True, capture_output=True).stdout == b""
