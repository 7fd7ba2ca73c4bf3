"""`spawn`: run a function on several ranks, from a script, the REPL or a notebook."""

import contextlib
import importlib.machinery
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from shardwise.base.errors import ShardwiseTypeError

T = TypeVar("T")

# Slow to import and safe to fork. If the caller has needed one, the ranks will too, so the fork server imports it once.
_WORTH_PRELOADING = ("torch._dynamo",)
_EXIT_SECONDS = 10.0  # for the ranks' exit handlers


def spawn(fn: Callable[..., T], ranks: int, *args: Any) -> list[T]:
    """Calls `fn(*args)` in `ranks` new processes on this host, and returns the results in order of rank.

    The processes get the variables that torchrun sets, and an equal share of the cores. `fn`, the arguments and the
    results travel by cloudpickle. If a rank raises or dies, the others are stopped, and a `ShardwiseError` shows that
    rank's traceback.
    """
    from shardwise.launch.job import Job  # only launchers pay for these imports

    if not callable(fn):
        raise ShardwiseTypeError(f"spawn(fn, ranks, *args) takes the function first. Got {fn!r}.")
    with Job(ranks, preload=[module for module in _WORTH_PRELOADING if module in sys.modules]) as job:
        with _by_value_unless_importable(fn, *args):
            job.send(fn, *args)
        job.send_no_more()
        results = job.results()
        job.wait_for_exits(_EXIT_SECONDS)
        return results


@contextlib.contextmanager
def _by_value_unless_importable(*objects: Any) -> Iterator[None]:
    """cloudpickle sends a function of any loaded module by name, even if the module was loaded from a bare path."""
    import cloudpickle

    names = {str(getattr(getattr(item, "func", item), "__module__", None)) for item in objects}
    names -= cloudpickle.list_registry_pickle_by_value() | {"__main__"}
    modules = [sys.modules[name] for name in names if name in sys.modules and not _is_importable(name)]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def _is_importable(name: str) -> bool:
    package, _, rest = name.partition(".")
    finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
    spec = next(filter(None, (finder.find_spec(package, None) for finder in finders)), None)
    if spec is not None and rest and spec.origin is None:  # a namespace package is any folder, so look inside
        return (
            importlib.machinery.PathFinder.find_spec(rest.partition(".")[0], spec.submodule_search_locations)
            is not None
        )
    return spec is not None
