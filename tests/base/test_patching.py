import importlib
import sys

import pytest

from shardwise.base import patching
from shardwise.base.patching import Patch

LIBRARY = """
def double(x):
    return 2 * x

class Counter:
    def add(self, x):
        return x + 1

    @staticmethod
    def negate(x):
        return -x
"""


def labelled(original, *args):
    return "patched", original(*args)


@pytest.mark.parametrize("imported_first", [True, False])
def test_functions_and_methods_are_wrapped_whichever_is_imported_first(imported_first, tmp_path, monkeypatch):
    name = f"patched_library_{imported_first}"
    (tmp_path / f"{name}.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(tmp_path)
    if imported_first:
        importlib.import_module(name)
    targets = ("double", "Counter.add", "Counter.negate", "Counter.removed", "Removed.add")
    patching.install(Patch(f"{name}:{target}", f"{__name__}:labelled", "") for target in targets)
    assert (name in sys.modules) == imported_first

    library = importlib.import_module(name)
    counter = library.Counter()
    assert [library.double(3), counter.add(3), counter.negate(3)] == [("patched", 6), ("patched", 4), ("patched", -3)]
    assert library.double.__name__ == "double" and not hasattr(counter, "removed")
    assert type(library.__loader__) is importlib.machinery.SourceFileLoader
