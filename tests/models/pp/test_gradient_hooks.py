"""Gradient hooks on a pipeline are right, or raise."""

import copy
import itertools

import pytest

import shardwise
from shardwise import ShardwiseError, forward_backward
from tests.models.pp import programs
from tests.models.pp.programs import gradients
from tests.oracle import same
from tests.ranks import on_ranks


class Model(programs.Plain):
    depth, hooks = 2, ()

    def body(self, x):
        for block, hook in itertools.zip_longest(self.blocks, self.hooks):
            x = block(x)
            if hook:
                x.register_hook(hook)
        return x


def on_parameters(model, hooks):
    for block, hook in zip(model.blocks, hooks):
        block.up.weight.register_hook(hook)


def on_activations(model, hooks):
    model.hooks = hooks


def on_modules(model, hooks):
    for block, hook in zip(model.blocks, hooks):
        block.register_full_backward_hook(
            lambda _, of_input, __, hook=hook: (x := hook(of_input[0]), (x,))[x is not None]
        )


def shared():
    state = {"scale": 1}
    return lambda gradient: gradient * state["scale"], lambda gradient: state.update(scale=2)


def separate():
    def counting(state):
        return lambda gradient: state.update(calls=state["calls"] + 1) or gradient * 3

    return counting({"calls": 0}), counting({"calls": 0})


def logging():
    log = []
    return [lambda gradient: log.append(gradient.shape)] * 2


@pytest.mark.parametrize("register", [on_parameters, on_activations, on_modules])
@on_ranks(2, names=("pp",))
def test_a_hook_must_not_depend_on_state_that_another_stage_changes(mesh, register):
    batch = programs.batch()
    runs = (lambda model: model(**batch)["loss"].backward(), lambda model: forward_backward(model, batch, 3))
    for hooks, is_early, run in itertools.product((separate, logging, shared), (False, True), runs):
        model = copy.deepcopy(reference := Model())
        register(reference, hooks())
        if is_early:
            register(model, hooks())
        shardwise.parallelize(model, mesh, split_points=["blocks.1"])
        if not is_early:
            register(model, hooks())
        if hooks is shared:
            with pytest.raises(ShardwiseError, match="shares Python state"):
                run(model)
        else:
            run(model)
            run(reference)
            same(gradients(model), gradients(reference))


@on_ranks(2, 2, names=("pp", "dp"))
def test_with_another_axis_a_hook_from_before_parallelize_raises_on_all_ranks(mesh):
    on_parameters(model := Model(), separate())
    with pytest.raises(ShardwiseError, match="Register them after"):
        shardwise.parallelize(model, mesh)
