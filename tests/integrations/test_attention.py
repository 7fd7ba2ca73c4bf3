"""Transformers' attention implementations, other than the two that are made of operators."""

import random
import warnings
from unittest import mock

import pytest
import torch
import transformers
from transformers.integrations import flash_attention
from transformers.models.llama.modeling_llama import eager_attention_forward

import shardwise
from shardwise import Replicate, Shard
from shardwise.integrations import attention_trial
from shardwise.tensor.core.gathering import GatherWarning
from tests import raw_kernels
from tests.models.compare import twins
from tests.oracle import check, layouts, same
from tests.ranks import on_ranks
from tests.tensor.ops.flex.test_flex_attention import with_backward

PADDED = torch.arange(8) < torch.tensor([[8], [5], [8], [3]])


def llama(attention, key_heads=2, **options):
    config = transformers.LlamaConfig(
        vocab_size=16,
        hidden_size=32,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=key_heads,
        initializer_range=0.2,
        use_cache=False,
        **options,
    )
    model = transformers.LlamaForCausalLM(config)
    model.config._attn_implementation = attention
    return model


def spread(reference, **sizes):
    return twins(reference, shardwise.init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes)))


def step(model, **inputs):
    torch.manual_seed(1)
    ids = torch.randint(16, (4, 8))
    loss = model(input_ids=ids, labels=ids, **inputs).loss
    loss.backward()
    return loss, [parameter.grad for parameter in model.parameters()]


def registered(function):
    transformers.AttentionInterface.register(function.__name__, function)
    transformers.AttentionMaskInterface.register(function.__name__, transformers.masking_utils.eager_mask)
    return function.__name__


def fused(module, query, key, value, attention_mask, **options):
    return raw_kernels.FlashAttention.apply(*(x.transpose(1, 2) for x in (query, key, value)), True), None


@pytest.mark.parametrize(
    ("sizes", "shape"),
    [({"dp": 2, "tp": 2}, (2, 8, 2, 8)), ({"cp": 2, "tp": 2}, (2, 8, 2, 8))],
    ids=str,
)
@on_ranks(4)
def test_a_kernel_gets_this_ranks_rows_and_heads_and_whole_sequences(sizes, shape):
    warnings.simplefilter("error", GatherWarning)
    model, reference = spread(llama(registered(fused)), **sizes)
    same(step(reference), step(model))
    assert raw_kernels.launches[-1] == shape


@pytest.mark.parametrize(("sizes", "dropout"), [({"dp": 2, "cp": 2}, 0), ({"dp": 2, "tp": 2}, 0.5)])
@on_ranks(4)
def test_a_function_may_read_the_mask_and_drop_out(sizes, dropout):
    def spelled_out(*args, **kwargs):
        return eager_attention_forward(*args, **kwargs)

    model, reference = spread(llama(registered(spelled_out), attention_dropout=dropout), **sizes)
    same(step(model, attention_mask=PADDED), step(reference, attention_mask=PADDED))


@on_ranks(2, 2)
def test_any_layout_with_a_bias_for_each_head_and_the_modules_group_size(mesh):
    def biased(module, query, key, value, mask, *, s_aux, position_bias):
        return eager_attention_forward(module, query * s_aux.view(-1, 1, 1), key, value, mask + position_bias, 1.0)

    def attend(query, key, value, mask, sinks, bias):
        return function(module, query, key, value, mask, s_aux=sinks, position_bias=bias)

    module = llama("eager").model.layers[0].self_attn
    function = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS[registered(biased)]
    shapes = (3, 4, 5, 2), (3, 2, 5, 2), (3, 2, 5, 2), (3, 1, 5, 5), (4,), (1, 4, 5, 5)
    tensors = [torch.randn(shape, requires_grad=True) for shape in shapes]
    whole, generator = [Replicate()] * 2, random.Random(0)
    check(mesh, attend, *tensors, placements=[[Shard(1)] * 2, *[whole] * 5])
    for _ in range(15):
        check(mesh, attend, *tensors, placements=[generator.choice(layouts(x, mesh)) for x in tensors])


@pytest.mark.parametrize("numbers", ["heads", "rows", "a table"])
@on_ranks(4)
def test_a_function_that_counts_its_heads_or_rows_gets_the_global_tensors(numbers):
    def by_number(module, query, *args, **kwargs):
        rows, heads = (torch.arange(size) + 1 for size in query.shape[:2])
        scale = {"heads": heads, "rows": rows.view(-1, 1), "a table": torch.arange(4)}[numbers]
        return eager_attention_forward(module, query * scale[..., None, None], *args, **kwargs)

    model, reference = spread(llama(registered(by_number)), dp=2, tp=2)
    same(step(model), step(reference))


def late(query):
    return 1 + (torch.arange(query.shape[1]) >= 3)[:, None, None]


# Each changes the query, and leaves a few equal heads and rows equal.
UNLIKE = {
    "the number of heads": lambda module, query, mask: query * query.shape[1] / 4,
    "the number of rows": lambda module, query, mask: query / len(query),
    "late heads": lambda module, query, mask: query * late(query),
    "slightly": lambda module, query, mask: query * (1 + torch.arange(query.shape[1])[:, None, None] / 200),
    "mixed heads": lambda module, query, mask: query + query.mean(1, keepdim=True),
    "mixed rows": lambda module, query, mask: query + query.roll(1, 0),
    "in training": lambda module, query, mask: query * late(query) if module.training else query,
    "in backward": lambda module, query, mask: query.detach() + (query - query.detach()) * late(query),
    "with a mask": lambda module, query, mask: query if mask is None else query * late(query),
    "long": lambda module, query, mask: query * late(query) if query.shape[2] > 7 else query,
    "short": lambda module, query, mask: query * late(query) if query.shape[2] < 6 else query,
}


@on_ranks(4)
def test_so_does_one_that_differs_on_shards_in_any_other_way():
    model, reference = spread(llama("eager"), dp=2, tp=2)
    for change in UNLIKE.values():

        def changed(module, query, key, value, mask, change=change, **options):
            return eager_attention_forward(module, change(module, query, mask), key, value, mask, **options)

        model.config._attn_implementation = reference.config._attn_implementation = registered(changed)
        with torch.no_grad():
            for training, length in ((False, 7), (False, 5), (False, 8)):
                ids = torch.randint(16, (4, length))
                same(*(each.train(training)(ids).logits for each in (model, reference)))
        same(step(model.train()), step(reference.train()))


@pytest.mark.parametrize("scores", [2**24, 100], ids=["whole", "divided"])
@on_ranks(2)
def test_steady_calls_have_no_trial_and_a_checkpoint_does_not_notice_one(scores):
    def counted(module, query, *args, **kwargs):
        seen.append((type(query), *query.shape[:2]))
        return eager_attention_forward(module, query, *args, **kwargs)

    seen, mesh = [], shardwise.init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    model, reference = twins(llama(registered(counted)), mesh, activation_checkpointing="selective")
    with mock.patch.object(attention_trial, "_SCORES", scores):
        same(step(model), step(reference))
    seen.clear()
    model(torch.randint(16, (4, 6)))
    assert seen == [(torch.Tensor, 4, 2)]


@on_ranks(4)
def test_a_function_may_ask_for_the_global_tensors():
    def asking(module, query, *args, **kwargs):
        seen.append(type(query))
        return eager_attention_forward(module, query, *args, **kwargs)

    asking.takes_dtensors, seen = True, []
    model, reference = spread(llama(registered(asking)), tp=4)
    same(step(reference), step(model))
    assert seen[-1] is shardwise.DTensor


@on_ranks(4)
def test_flash_attention_takes_no_row_of_a_batch_for_packed_documents():
    def kernel(query, key, value, mask, *, is_causal, position_ids=None, **options):
        assert position_ids is None or len(query) > 1
        return raw_kernels.FlashAttention.apply(query, key, value, is_causal)

    warnings.simplefilter("error", GatherWarning)
    with mock.patch.object(flash_attention, "_flash_attention_forward", kernel):
        model, reference = spread(llama("flash_attention_2"), dp=4)
        same(step(reference), step(model))
    assert raw_kernels.launches[-1] == (1, 8, 4, 8)


def test_dynamo_follows_the_look_up():
    model, ids = llama("sdpa"), torch.randint(16, (2, 4))
    same(torch.compile(model, backend="eager", fullgraph=True)(ids).logits, model(ids).logits)


@pytest.mark.parametrize(
    ("sizes", "inputs"),
    [
        ({"dp": 2}, {"attention_mask": PADDED}),
        ({"cp": 2}, {"position_ids": torch.arange(8) % torch.tensor([[3], [8], [5], [2]])}),
    ],
    ids=["padding", "documents"],
)
@on_ranks(2)
def test_flex_attention(sizes, inputs):
    """Transformers compiles the mask and the attention. Inductor has no backward for that on the CPU."""
    torch.compiler.reset()
    model, reference = spread(llama("flex_attention"), **sizes)
    with with_backward(), torch.compiler.set_stance(force_backend="eager"):
        same(step(model, **inputs), step(reference, **inputs))


@on_ranks(2)
def test_a_head_is_knocked_out_after_calls_that_left_all_alone():
    def ablating(module, query, *args, head=None, **kwargs):
        output, weights = eager_attention_forward(module, query, *args, **kwargs)
        for index in (head, getattr(module, "ablated", None), getattr(module.config, "ablated", None), *chosen):
            if index is not None:
                output = output * (torch.arange(query.shape[1]) != index)[:, None]
        return output, weights

    for way in ("argument", "module", "config", "closure"):
        chosen, ids = [], torch.randint(16, (2, 4))
        models = spread(llama(registered(ablating)), tp=2)
        same(*(each(ids, head=None).logits for each in models))
        for each in models if way in ("module", "config") else ():
            (each.config if way == "config" else each.model.layers[0].self_attn).ablated = 0
        chosen += [0] * (way == "closure")
        same(*(each(ids, head=0 if way == "argument" else None).logits for each in models))


@pytest.mark.parametrize("sizes", [{"tp": 2}, {"dp": 2}], ids=str)
@on_ranks(2)
def test_a_function_that_keeps_what_it_computes_keeps_the_global_values(sizes):
    ways = [
        lambda module, weights, kept: kept["all"].append(weights.detach()),
        lambda module, weights, kept: kept.update(peak=weights[..., -1, :].max().item()),
        lambda module, weights, kept: kept["total"].add_(weights.detach().square().sum().item()),
    ]
    kept = {}
    for keep in ways:

        def keeping(module, *args, keep=keep, **kwargs):
            output, weights = eager_attention_forward(module, *args, **kwargs)
            keep(module, weights, kept)
            kept["calls"] += 1
            return output, weights

        results = []
        for model in spread(llama(registered(keeping)), **sizes):
            kept.update(all=[], total=torch.zeros(()), calls=0)
            results.append((step(model), dict(kept)))
            kept.clear()
        same(*results)


@on_ranks(2)
def test_a_cache_and_a_counter_cost_neither_the_shards_nor_further_trials():
    def caching(module, query, key, value, mask, **kwargs):
        if (length := query.shape[2]) not in masks:
            masks[length] = torch.full((length, length), -torch.inf).triu(1)
        seen.append(type(query))
        return eager_attention_forward(module, query, key, value, masks[length], **kwargs)

    masks, seen = {}, []
    model, reference = spread(llama(registered(caching)), dp=2)
    step(model), step(model)
    assert seen == [torch.Tensor] * 2
    model.zero_grad()
    same(step(model), step(reference))
