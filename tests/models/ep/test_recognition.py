"""Which stacks tokens may travel to. This needs no ranks."""

import functools
import random
import types

import numpy as np
import pytest
import torch
from torch import nn

import shardwise
from shardwise.models.ep import recognition
from tests.models import zoo
from tests.models.ep.test_experts import LimitedStack, NoisyStack, Stack, Unregistered


def doubt_about(stack):
    ((_, _, doubt),) = recognition.candidates(stack)
    return doubt


def registered(base, **members):
    return shardwise.register_expert_stack(type(base.__name__, (base,), members))


def test_a_registration_covers_the_code_of_its_class_only():
    assert "register_expert_stack" in doubt_about(Unregistered(3))
    assert doubt_about(registered(Unregistered)(3)) is None
    assert doubt_about(Unregistered(3))
    assert doubt_about(type("Renamed", (Stack,), {"extra_repr": lambda self: "mine"})(3)) is None
    assert doubt_about(LimitedStack(3)) == "its kept is not that of Stack"
    for name in ("forward", "kept"):
        stack = Stack(3)
        setattr(stack, name, functools.partial(getattr(stack, name)))
        assert doubt_about(stack) == f"its {name} is not that of Stack"


@pytest.mark.parametrize("wrong", [nn.Linear(2, 2), int])
def test_only_a_class_of_modules_can_be_registered(wrong):
    with pytest.raises(TypeError, match=r"takes a subclass of nn\.Module"):
        shardwise.register_expert_stack(wrong)


def test_a_false_promise_that_shows_on_few_tokens_is_caught():
    def recording(self, *args):
        self.load = args[2].sum()
        return Stack.forward(self, *args)

    def counting_to_three(self, tokens, choices, weights):
        return Stack.forward(self, tokens, choices, weights) + 0 * self.bias[2]

    noisy = registered(NoisyStack)
    stacks = nn.ModuleList([noisy(3, rate=0.0), noisy(3)]).eval()
    assert [doubt is None for *_, doubt in recognition.candidates(stacks)] == [True, False]
    assert "not the sum" in doubt_about(registered(LimitedStack)(3))
    assert "sets load" in doubt_about(registered(Stack, forward=lambda self, a, b, c: recording(self, a, b, c))(3))
    assert "only some of its experts" in doubt_about(registered(Stack, forward=counting_to_three)(3))
    assert "a 3-D parameter" in doubt_about(registered(nn.Linear)(2, 2))


@pytest.mark.parametrize("capacity", [128, 10_000])
def test_a_large_capacity_is_caught(capacity):
    def limited(self, tokens, choices, weights):
        return Stack.forward(self, tokens, choices, weights * (torch.arange(len(tokens)) < capacity)[:, None])

    assert "a capacity" in doubt_about(registered(Stack, forward=limited)(3))


def changing(change, base=Stack):
    """A registered class whose weights go through `change(self, choices, weights)`."""
    return registered(base, forward=lambda self, a, b, c: base.forward(self, a, b, change(self, b, c)))


def within(capacity, choices):
    return (nn.functional.one_hot(choices.flatten()).cumsum(0).gather(1, choices.view(-1, 1)) <= capacity).view_as(
        choices
    )


CHANGES = {
    "a capacity of twice the mean": lambda self, choices, x: x * within(2 * choices.numel() / self.count, choices),
    "a capacity in evaluation": lambda self, choices, x: x if self.training else x * within(100, choices),
    "an expert that is told by its number": lambda self, choices, x: x * (choices != 1),
    "a rare draw": lambda self, choices, x: x * (torch.rand(()) > 1e-6),
    "a draw in evaluation": lambda self, choices, x: x * (self.training or torch.rand(()) > 1e-6),
    "a draw of Python's": lambda self, choices, x: x * (random.random() > 1e-6),
    "a draw of NumPy's": lambda self, choices, x: x * (np.random.rand() > 1e-6),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_false_promise_that_seldom_shows_is_caught(name):
    assert ("draws" if "draw" in name else "not the sum") in doubt_about(changing(CHANGES[name])(4))


class Wide(nn.Module):
    def __init__(self, capacity):
        super().__init__()
        self.width, self.capacity, self.weight = 256, capacity, nn.Parameter(torch.ones(2, 256, 256))

    def forward(self, tokens, choices, weights):
        outputs = (tokens.view(-1, self.width) @ self.weight)[choices, torch.arange(len(tokens))[:, None]]
        return (outputs * (weights * within(self.capacity, choices))[..., None]).sum(1)


def test_a_stack_that_knows_its_width_is_narrowed_too():
    assert "a capacity" in doubt_about(registered(Wide)(10_000))
    assert doubt_about(registered(Wide)(float("inf"))) is None


def test_a_stack_that_keeps_more_than_its_parameters_is_left_out():
    scaled, varied = Stack(4), Stack(4)
    scaled.register_buffer("scale", torch.ones(4))
    varied.activations = nn.ModuleList([nn.ReLU(), nn.Tanh(), nn.Tanh(), nn.ReLU()])
    assert "a buffer" in doubt_about(scaled) and "a list" in doubt_about(varied)
    noisy = Stack(4)
    noisy.generator = torch.Generator()
    assert "a random generator" in doubt_about(noisy)


def test_the_trial_leaves_no_trace():
    stack, state = Stack(3).eval(), torch.get_rng_state()
    assert doubt_about(stack) is None
    assert not stack.training and torch.equal(state, torch.get_rng_state())


@pytest.fixture
def experts():
    return zoo.build("mixtral", num_hidden_layers=1).model.layers[0].mlp.experts


@pytest.mark.parametrize("method", ["forward", "_apply_gate"])
@pytest.mark.parametrize("where", ["subclass", "instance", "class"])
def test_transformers_experts_count_until_a_method_is_replaced(experts, monkeypatch, method, where):
    stock = type(experts)
    experts.__class__ = type("Mine", (stock,), {"describe": lambda self: "mine"})
    assert doubt_about(experts) is None
    original = getattr(stock, method)
    look_alike = functools.wraps(original)(lambda *args: original(*args))
    if where == "instance":
        setattr(experts, method, types.MethodType(look_alike, experts))
    else:
        monkeypatch.setattr(stock if where == "class" else type(experts), method, look_alike)
    assert method in doubt_about(experts)


def test_transformers_experts_count_only_with_a_known_activation(experts):
    from transformers.activations import ACT2FN

    for name in set(ACT2FN) - {"prelu", "xielu"}:  # which have parameters
        experts.act_fn = ACT2FN[name]
        assert doubt_about(experts) is None, name
    experts.act_fn = nn.Softmax(0)
    assert "Softmax" in doubt_about(experts)
    del experts.act_fn
    experts.act_fn = lambda x: x - x.mean(0)
    assert "lambda" in doubt_about(experts)


def test_the_attributes_of_transformers_experts_promise_nothing():
    stack = Unregistered(3)
    stack.num_experts, stack.has_gate, stack.is_transposed = 3, False, False
    assert doubt_about(stack)
