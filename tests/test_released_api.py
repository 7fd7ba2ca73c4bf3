"""A program written against a release keeps working."""

import json
import pathlib

import pytest

from tests import released_api

RELEASES = sorted(pathlib.Path(__file__).with_name("released").glob("*.json"))
BY_POSITION = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def breaks(old, new):
    """Why a call that fitted the arguments `old` may not fit `new`."""
    now = {name: (position, kind, default) for position, (name, kind, default) in enumerate(new)}
    for position, (name, kind, default) in enumerate(old):
        if name not in now:
            yield f"{name} is gone"
        elif kind in BY_POSITION and now[name][:2] not in ((position, kind), (position, BY_POSITION[1])):
            yield f"{name} has moved"
        elif default is not None and now[name][2] != default:
            yield f"the default of {name} has changed"
    for name, kind, default in new:
        if default is None and not kind.startswith("VAR_") and all(name != known for known, *_ in old):
            yield f"{name} is new and required"


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_all_that_was_released_is_still_there(release):
    released, today = json.loads(release.read_text("utf-8")), released_api.describe()
    assert [name for name in released if name not in today] == []
    assert [(name, why) for name, old in released.items() if old for why in breaks(old, today[name] or [])] == []


@pytest.mark.parametrize(
    ("after", "count"),
    [
        (lambda x, y=1, z=2, *, w=3: 0, 0),
        (lambda x: 0, 1),
        (lambda y=1, x=0: 0, 2),
        (lambda x, *, y=1: 0, 1),
        (lambda x, y=2: 0, 1),
        (lambda x, y=1, *, z: 0, 1),
    ],
)
def test_what_counts_as_a_break(after, count):
    assert len(list(breaks(released_api.arguments(lambda x, y=1: 0), released_api.arguments(after)))) == count


def test_the_manuals_old_import_of_the_planner_works():
    from shardwise.plan.planner import plan

    from shardwise.reshard import planner

    assert RELEASES and plan is planner.plan
