"""PEFT's adapters, added to a model that is laid out already."""

import peft
import pytest
import torch

import shardwise
from tests.fsdp.common import gradients
from tests.integrations.common import spread
from tests.integrations.trainers import collate, model_for, texts
from tests.oracle import same
from tests.ranks import on_ranks


def config(**options):
    return peft.LoraConfig(**{"r": 3, "target_modules": ["q_proj", "down_proj"], "init_lora_weights": False} | options)


def from_the_weights(lay_out):
    return peft.get_peft_model(lay_out(model_for(None)), config(init_lora_weights="olora"))


def with_tokens(lay_out):
    return peft.get_peft_model(lay_out(model_for(None)), config(trainable_token_indices=[3, 9, 20]))


def weighted(lay_out):
    model = peft.get_peft_model(model_for(None), config(), "a")
    model.add_adapter("b", config())
    lay_out(model).add_weighted_adapter(["a", "b"], [0.3, 0.7], "c", combination_type="linear")
    model.set_adapter("c")
    return model


def after_a_step(model):
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], lr=0.5)
    (loss := model(**collate(texts(4))).loss).backward()
    optimizer.step()
    return loss, dict(model.state_dict())


@pytest.mark.parametrize("layout", ["dp=4", "dp=2,tp=2"])
@on_ranks(4)
def test_adapters_take_their_values_from_sharded_weights(layout):
    for make in (from_the_weights, with_tokens, weighted):
        same(after_a_step(make(lambda model: spread(model, layout))), after_a_step(make(lambda model: model)))


@pytest.mark.parametrize("layout", ["pp=2,dp=2", "pp=2,tp=2"])
@on_ranks(4)
def test_a_copied_module_joins_the_pipeline_of_its_original(layout):
    models = [
        peft.get_peft_model(model_for(each), config(modules_to_save=["embed_tokens", "lm_head"]))
        for each in (layout, None)
    ]
    same(*map(after_a_step, models))
    same(*(shardwise.forward_backward(model, collate(texts(4)), 2) for model in models))
    same(*map(gradients, models))
