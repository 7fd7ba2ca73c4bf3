"""A value comes back as it was, or its save is refused."""

import collections
import enum
import pathlib
import time
import types
import typing

import numpy as np
import pytest
import torch
from torch import nn

import shardwise
from shardwise import Shard, ShardwiseError
from tests.checkpoint.format.test_format import VERSION_1
from tests.checkpoint.state.test_resuming import Holder
from tests.oracle import place, same
from tests.ranks import on_ranks


class Position(typing.NamedTuple):
    epoch: typing.Any
    index: typing.Any


class Names(list):
    pass


class Settings(dict):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.__dict__ = self


class Ring(list):
    def __init__(self, items=(), at=0):
        super().__init__(items)
        self.at = at


class Slotted(dict):
    __slots__ = ("note",)


class Frozen(dict):
    def update(self, items):
        raise PermissionError


class Image(torch.Tensor):
    pass


def having(value, **attributes):
    for name, item in attributes.items():
        setattr(value, name, item)
    return value


def seen(value):
    """All that a program could tell values apart by."""
    if isinstance(value, torch.Tensor):
        return type(value), value.dtype, value.requires_grad, value.tolist()
    if isinstance(value, np.ma.MaskedArray):
        return type(value), seen(value.data), seen(value.mask), repr(value.fill_value), value.hardmask
    if isinstance(value, np.ndarray):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, collections.abc.Mapping):
        extras = [getattr(value, name, None) for name in ("default_factory", "_metadata")]
        return type(value), extras, [(seen(key), seen(item)) for key, item in value.items()]
    if isinstance(value, list | tuple | set | frozenset | collections.deque):
        return type(value), getattr(value, "maxlen", None), list(map(seen, value))
    return type(value), value


KEPT = {
    "named tuple": lambda n: Position(n, Position(n, torch.ones(2) * n)),
    "named tuples as keys": lambda n: [{Position(n, 1): 2}, {Position(n, 1)}, collections.Counter([torch.Size([n])])],
    "size": lambda n: torch.Size([n, 2]),
    "result of max": lambda n: torch.full((2, 2), n).max(0),
    "ordered": lambda n: collections.OrderedDict(b=n, a=collections.OrderedDict()),
    "state dict": lambda n: nn.BatchNorm1d(2).state_dict(),
    "defaultdict": lambda n: collections.defaultdict(list if n else int, {1: [n]}),
    "counter": lambda n: collections.Counter(a=n),
    "deque": lambda n: collections.deque([Position(n, n), torch.ones(1) * n], 3),
    "subclass": lambda n: Names([n]),
    "frozen": lambda n: Frozen(a=n),
    "user dict": lambda n: collections.UserDict(a=n),
    "read-only": lambda n: types.MappingProxyType({"a": n, "b": torch.ones(1) * n}),
    "masked": lambda n: np.ma.array([[n, 2.0]], mask=[[0, n]], fill_value=7, hard_mask=True),
    "masked bytes": lambda n: [np.ma.array([n], np.int8, mask=[0]), np.ma.array(["a"]), np.ma.array(1.0, mask=n)],
    "parameter": lambda n: [nn.Parameter(torch.ones(1) * n), torch.ones(1).requires_grad_()],
    "paths": lambda n: [pathlib.PurePosixPath("a"), pathlib.PureWindowsPath(f"c:/{n}")],
    "long integer": lambda n: -(10**5000) * n,
    "surrogates": lambda n: {"\ud83d" + "\ude00": "\ud83d" * n + "\ude00"},
}


@pytest.mark.parametrize("placeholder", ["its like", "None", "in an object"])
@pytest.mark.parametrize("name", KEPT)
def test_it_comes_back_as_it_was(tmp_path, name, placeholder):
    make, wrap = KEPT[name], Holder if placeholder == "in an object" else dict
    shardwise.save(wrap(x=make(1)), tmp_path)
    state = wrap(x=None if placeholder == "None" else make(0))
    shardwise.load(state, tmp_path)
    assert seen(getattr(state, "held", state)["x"]) == seen(make(1))


REFUSED = {
    "attributes": Ring([1], at=3),
    "attributes beside tensors": Ring([torch.ones(1)], at=3),
    "slots": having(Slotted(), note=1),
    "attribute of an OrderedDict": having(collections.OrderedDict(), note=1),
    "hidden fields": time.gmtime(0),
    "chain": collections.ChainMap({1: 2}, {1: 3}),
    "set": type("Tags", (set,), {})(),
    "deque": type("Queue", (collections.deque,), {})(),
    "modules in a deque": collections.deque([nn.Linear(1, 1)]),
    "bytes": type("Blob", (bytes,), {})(),
    "enum": enum.IntEnum("Phase", "train")(1),
    "matrix": np.ones((1, 1)).view(np.matrix),
    "records": np.zeros(1, [("a", "i4")]),
    "metadata": np.zeros(1, np.dtype("f4", metadata={"unit": "m"})),
    "the masked constant": np.ma.masked,
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_would_lose_a_part_is_refused(tmp_path, name):
    with pytest.raises(ShardwiseError, match=r"Cannot save 'x\.0'") as caught:
        shardwise.save({"x": [REFUSED[name]]}, tmp_path / "w")
    assert isinstance(caught.value, TypeError) and not list(tmp_path.iterdir())


def tally():
    return collections.defaultdict(lambda: collections.defaultdict(lambda: 5))


def test_code_comes_from_the_state(tmp_path):
    saved = {"settings": Settings(a=Settings(b=1)), "tally": tally(), "image": torch.ones(1).as_subclass(Image)}
    saved["tally"]["a"]["b"] += 1
    shardwise.save(saved, tmp_path)
    state = dict.fromkeys(saved)
    with pytest.raises(ShardwiseError, match=r"(?s)Put any Settings there.*that factory there.*Image"):
        shardwise.load(state, tmp_path)
    assert shardwise.load(state, tmp_path, strict=False).mismatched_keys and state == dict.fromkeys(saved)
    state = {"settings": (settings := Settings()), "tally": tally(), "image": torch.zeros(1).as_subclass(Image)}
    shardwise.load(state, tmp_path)
    assert settings.a.b == 1 and state["tally"]["a"]["b"] == 6 and state["tally"]["a"]["c"] == 5 and state["image"]


def test_a_named_tuple_without_its_class_keeps_its_fields_and_other_fields_are_refused(tmp_path):
    shardwise.save({"at": collections.namedtuple("Local", "index epoch")(1, 2)}, tmp_path)
    shardwise.load(state := {"at": None}, tmp_path)
    assert repr(state["at"]) == "Local(index=1, epoch=2)"
    for item in (0, torch.zeros(1)):
        with pytest.raises(ShardwiseError, match=r"has the fields \['epoch', 'index'\]"):
            shardwise.load({"at": Position(item, 0)}, tmp_path)


def test_a_tuple_of_version_1_takes_the_class_of_its_placeholder():
    six = collections.namedtuple("Six", "a b c d e f")
    with pytest.warns(UserWarning):
        shardwise.load(state := {"values": [six(*range(6))]}, VERSION_1, strict=False, random_state=False)
    assert state["values"][0].a == 0.9


def test_a_placeholder_of_another_class_is_refilled_and_replaced(tmp_path):
    shardwise.save({"x": collections.OrderedDict(a=1)}, tmp_path)
    shardwise.load(state := {"x": (alias := {})}, tmp_path)
    assert type(state["x"]) is collections.OrderedDict and alias == state["x"] == {"a": 1}


def test_new_tensors_keep_their_ties(tmp_path):
    shardwise.save(dict.fromkeys("ab", torch.ones(1)), tmp_path)
    shardwise.load(state := dict.fromkeys("ab"), tmp_path)
    assert state["a"] is state["b"]


def test_numpys_global_generator_comes_back_as_its_own_kind(tmp_path):
    before = np.random.get_bit_generator()
    try:
        np.random.set_bit_generator(np.random.PCG64(1))
        shardwise.save({}, tmp_path)
        want = np.random.rand()
        np.random.set_bit_generator(np.random.MT19937())
        shardwise.load({}, tmp_path)
        assert np.random.rand() == want
    finally:
        np.random.set_bit_generator(before)


def test_the_stages_of_a_pipeline_merge_their_ordered_dicts(tmp_path):
    @on_ranks(3)
    def save(mesh, folder):
        x = Position(mesh.rank, place(torch.arange(4.0), mesh, Shard(0)))
        own = {"stages": collections.OrderedDict({f"{mesh.rank}": mesh.rank}), "at": x}
        own |= {"some": Position(mesh.rank, 0)} if mesh.rank else {}
        shardwise.save(own, folder)
        loaded = dict.fromkeys(own) | {"at": Position(None, x.index * 0)}
        shardwise.load(loaded, folder)
        same(loaded, own)
        full = shardwise.full_state_dict({"at": x})
        assert mesh.rank or type(full["at"]) is Position

    save(tmp_path)
    with pytest.warns(UserWarning, match="first rank's"):
        shardwise.load(state := dict.fromkeys(["stages", "at", "some"]), tmp_path, strict=False)
    assert seen(state["stages"]) == seen(collections.OrderedDict({"0": 0, "1": 1, "2": 2}))


def test_one_list_in_several_places_takes_each_saved_value(tmp_path):
    saved = {"train": [1.0], "same": [1.0], "valid": [2.0]}
    shardwise.save(saved, tmp_path)
    state = dict.fromkeys(saved, own := [])
    shardwise.load(state, tmp_path)
    assert state == saved and state["train"] is state["same"] is own


@pytest.mark.parametrize("counts", [(1, 2), (0, 2), (1, 0), (1, 1)])
def test_one_dict_with_tensors_in_several_places_takes_each_saved_value(tmp_path, counts):
    saved = {name: {"t": torch.ones(()), "n": n, "all": [n]} for name, n in zip("ab", counts)}
    shardwise.save(saved, tmp_path)
    state = dict.fromkeys(saved, own := {"t": torch.zeros(()), "n": 0, "all": []})
    shardwise.load(state, tmp_path)
    assert state == saved and state["a"] is own and (state["b"] is own) == (counts[0] == counts[1])
