"""Every user of the walker sees each kind of state, wherever the program keeps it."""

import collections
import copy
import functools
import random
import types

import numpy as np
import pytest
import torch
from torch import nn

from shardwise.integrations.variables import Variables
from shardwise.models.changes import State, global_streams
from shardwise.models.data.contents import Contents
from shardwise.models.pp.reach import Reach, first_change
from shardwise.models.surroundings import Surroundings, follow

# How to make it, how to advance it, and how to read it
KINDS = {
    "an item": (lambda: [0, 0], lambda x: x.__setitem__(1, 5), list),
    "a long list": (lambda: [0] * 50, lambda x: x.append(1), list),
    "a lost key": (lambda: {"a": 1}, lambda x: x.pop("a"), dict),
    "a full ring": (lambda: collections.deque([1, 2], 2), lambda x: x.append(3), list),
    "a set": (lambda: {1}, lambda x: x.symmetric_difference_update({1, 2}), set),
    "a new attribute": (types.SimpleNamespace, lambda x: setattr(x, "calls", 1), lambda x: dict(vars(x))),
    "an array": (lambda: np.zeros(3), lambda x: x.fill(1), list),
    "Python's generator": (random.Random, lambda x: x.random(), lambda x: copy.deepcopy(x).random()),
    "NumPy's generator": (np.random.default_rng, lambda x: x.random(), lambda x: copy.deepcopy(x).random()),
    "PyTorch's generator": (torch.Generator, lambda x: torch.rand(1, generator=x), lambda x: x.get_state().tolist()),
}
TENSORS = {
    "a tensor": (lambda: torch.zeros(2000), lambda x: x.add_(1), torch.Tensor.tolist),
    "a tensor's data": (lambda: torch.zeros(2), lambda x: x.data.add_(1), torch.Tensor.tolist),
}


class Callable:
    def __init__(self, state, advance):
        self.state, self.advance = state, advance

    def __call__(self):
        self.advance(self.state)


class Settings(dict):
    __init__, __call__ = Callable.__init__, Callable.__call__


def in_a_class(state, advance):
    return type("Shared", (), {"state": state, "__call__": lambda self: advance(self.state)})()


def in_a_property(state, advance):
    return type("Lazy", (), {"state": property(lambda _: state), "__call__": lambda self: advance(self.state)})()


def in_a_function(state, advance):
    def function():
        advance(function.state)

    function.state = state
    return function


PLACES = [
    Callable,
    Settings,
    in_a_class,
    in_a_property,
    in_a_function,
    lambda state, advance: lambda: advance(state),
    lambda state, advance: lambda x=state: advance(x),
    lambda state, advance: functools.partial(lambda x: advance(x), state),
    lambda state, advance: eval("lambda: advance(state)", {"state": state, "advance": advance}),
]


@pytest.mark.parametrize("kind", KINDS | TENSORS)
def test_a_change_is_noticed_by_all_that_follow_code_and_can_be_taken_back(kind):
    make, advance, read = (KINDS | TENSORS)[kind]
    for place in PLACES:
        function = place(state := make(), advance)
        reach, contents, variables = Reach([function], ()), Contents(function), Variables(function)
        before, value = reach.now(), read(state)
        assert not (first_change(before, reach.now()) or contents.has_changed() or variables.has_changed())
        function()
        assert first_change(before, reach.now()) and contents.has_changed() and variables.has_changed()
        variables.restore()
        assert read(state) == value and not variables.has_changed()


@pytest.mark.parametrize("holder", [Callable, Settings])
@pytest.mark.parametrize("kind", KINDS)
def test_a_change_to_a_modules_surroundings_reaches_its_twin(kind, holder):
    make, advance, read = KINDS[kind]
    module, twin, state = nn.Module(), nn.Module(), make()
    module.step, twin.step = holder(state, advance), holder(copy.deepcopy(state), advance)
    before = Surroundings((), {"": module})
    module.step()
    (change,) = *before.changes(), *before.new_states()
    type(change)(follow(before.paths[id(change[0])], (), twin), *change[1:]).apply()
    assert read(twin.step.state) == read(state)


def test_a_loss_is_not_advanced_by_what_its_code_does_not_name():
    trainer = Callable([], len)
    trainer.progress = 0
    reach = Reach([trainer], ())
    before = reach.now()
    trainer.progress += 1
    assert first_change(before, reach.now()) is None


def test_the_global_streams_are_read_again_after_any_draw_and_only_then():
    """Every second normal deviate is a spare one, which leaves the Mersenne Twister as it was."""
    draws = [random.random, random.gauss, np.random.rand, np.random.randn]
    own = np.random.get_bit_generator()
    try:
        for bits in (np.random.MT19937(0), np.random.PCG64(0), own):
            np.random.set_bit_generator(bits)
            for draw in [each for each in draws for _ in range(3)]:
                before, drawn = global_streams(), draw()
                assert global_streams() != before
                for state in before:
                    state.apply()
                assert global_streams() == before and draw() == drawn
    finally:
        np.random.set_bit_generator(own)
    assert all(State.of(owner).value is value for owner, value in global_streams())
