"""The batch is split however it enters the model."""

import collections
import copy
import dataclasses
import pickle
import types
import warnings
from collections.abc import Mapping

import pytest
import torch
from torch import nn

import shardwise
from shardwise import DTensor, FSDPModule, Replicate, Shard, fully_shard, parallelize
from shardwise.models.data.batches import whole_batches
from tests.models import zoo
from tests.models.compare import check_generation, check_training, twins
from tests.oracle import same
from tests.ranks import on_ranks


def record_inputs(block, name=0):
    """The shapes of what this rank holds of an argument of `block`."""
    seen = []

    def note(module, args, kwargs):
        x = args[name] if isinstance(name, int) else kwargs[name]
        seen.append(tuple((x.to_local() if isinstance(x, DTensor) else x).shape))

    block.register_forward_pre_hook(note, with_kwargs=True)
    return seen


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


WAYS_IN = {
    "backbone": lambda m, ids: m.lm_head(m.model(input_ids=ids).last_hidden_state),
    "forward": lambda m, ids: m.forward(ids).logits,
    "embeddings": lambda m, ids: m(inputs_embeds=m.get_input_embeddings()(ids)).logits,
    "embeddings to the backbone": lambda m, ids: m.model(inputs_embeds=m.model.embed_tokens(ids))[0],
}


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize("way", WAYS_IN)
@on_ranks(2, names=("dp",))
def test_every_way_in_splits_the_batch(mesh, way, by_hand):
    reference, ids = zoo.build("llama"), zoo.batch("llama", 4)["input_ids"]
    model = copy.deepcopy(reference)
    for part in (*model.model.layers, model) if by_hand else ():
        fully_shard(part, mesh=mesh)
    seen = record_inputs((model if by_hand else parallelize(model, mesh)).model.layers[0])
    with whole_batches(model):
        for each in (model, reference):
            WAYS_IN[way](each, ids).sin().mean().backward()
    assert seen[0][0] == 2
    same(gradients(model), gradients(reference))


@on_ranks(2, names=("dp",))
def test_an_encoder_and_mixed_precision(mesh):
    model, reference = twins(zoo.build("t5").eval(), mesh)
    ids, seen = zoo.batch("t5", 4)["input_ids"], record_inputs(model.encoder.block[0])
    same(model.get_encoder()(ids)[0], reference.get_encoder()(ids)[0])
    assert seen[0][0] == 2
    model = parallelize(zoo.build("llama"), mesh, mixed_precision=torch.bfloat16)
    WAYS_IN["backbone"](model, ids).sum().backward()


class Reader(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.read, self.layers = read, nn.Sequential(nn.Linear(3, 3))

    def forward(self, masked_image):
        return self.layers[0](self.read(masked_image))


@dataclasses.dataclass
class Record:
    x: torch.Tensor
    note: object = None


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: torch.Tensor


class View(Mapping):
    def __init__(self, **data):
        self._data = data

    __getitem__, __iter__, __len__ = (lambda s, k: s._data[k]), (lambda s: iter(s._data)), (lambda s: len(s._data))


@on_ranks(2, names=("dp",))
def test_any_container_is_opened_and_left_as_it_was(mesh):
    import transformers

    x = torch.randn(4, 3)
    keyed = [transformers.BatchEncoding({"x": x}), View(x=x), types.MappingProxyType({"x": x})]
    keyed += [collections.OrderedDict(x=x), collections.UserDict(x=x)]
    records = [Record(x), Frozen(x), collections.namedtuple("Pair", "x y")(x, 1), types.SimpleNamespace(x=x)]
    for batches, read in ((keyed, lambda b: b["x"]), (records, lambda b: b.x), ([x], lambda b: b)):
        model, reference = twins(Reader(read), mesh)
        seen = record_inputs(model.layers[0])
        for batch in batches:
            same(model(batch), reference(batch))
            assert seen.pop() == (2, 3) and read(batch) is x
    with pytest.raises(shardwise.ShardwiseError, match="other plain tensors"):
        parallelize(Reader(read), mesh)(Record(x + mesh.get_rank()))


@on_ranks(2, names=("dp",))
def test_the_caller_sees_what_the_model_writes(mesh):
    def read(batch):
        batch.note["calls"].append(1)
        batch.total = batch.x.sum()
        return batch.x.mul_(2)

    x = torch.randn(4, 3)
    ours, theirs = (Record(x.clone(), {"calls": [x]}) for _ in range(2))
    model, reference = twins(Reader(read), mesh)
    same((model(ours), vars(ours)), (reference(theirs), vars(theirs)))
    assert type(ours.x) is torch.Tensor and ours.note["calls"][0] is x


@pytest.mark.parametrize("container", [dict, Record])
@on_ranks(2, names=("dp",))
def test_containers_compile(mesh, container):
    model = Reader((lambda b: b["x"]) if container is dict else (lambda b: b.x))
    model, reference = twins(model, mesh)
    batch = container(x=torch.randn(4, 3))
    same(torch.compile(model, backend="aot_eager")(batch), reference(batch))


@pytest.mark.parametrize("other", ["tp", "cp"])
@pytest.mark.parametrize("rows", [None, (3, 1), (0, 4)])
@pytest.mark.parametrize("packed", [False, True])
@on_ranks(4)
def test_masks_are_built_for_own_rows(other, rows, packed):
    mesh = shardwise.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", other))
    model, reference = twins(zoo.build("llama", use_cache=False), mesh)
    batch = zoo.batch("llama", 4) | {"position_ids": torch.arange(7).repeat(4, 1)}
    if packed:
        del batch["attention_mask"]
        batch["position_ids"][1, 3:] -= 3
    index, given = mesh.get_local_rank("dp"), batch
    if rows:
        given = {k: DTensor.from_local(x.split(rows)[index], mesh, [Shard(0), Replicate()]) for k, x in batch.items()}
    seen = record_inputs(model.model.layers[0], "attention_mask")
    losses = model(**given).loss, reference(**batch).loss
    for loss in losses:
        loss.backward()
    same((losses[0], gradients(model)), (losses[1], gradients(reference)))
    assert seen == [((rows or (2, 2))[index], 1, 7, 7)]


@on_ranks(2, names=("dp",))
def test_a_mask_function_under_vmap(mesh):
    from transformers.masking_utils import create_causal_mask

    mask, config = zoo.batch("llama", 4)["attention_mask"], zoo.build("llama").config
    masks = [
        create_causal_mask(config, torch.ones(4, 7, 2), x, None, or_mask_function=lambda b, h, q, k: k < 2)
        for x in (shardwise.distribute_tensor(mask, mesh, [Shard(0)]), mask)
    ]
    same(*masks)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"cache_implementation": "static"}])
@on_ranks(2, names=("dp",))
def test_generation_with_left_padding(mesh, options):
    batch = zoo.batch("llama")
    inputs = {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"].flip(1)}
    check_generation(*twins(zoo.build("llama"), mesh), inputs, **options)


@on_ranks(2, names=("dp",))
def test_repeated_work_warns_once(mesh):
    class Opaque:
        def __init__(self, rows):
            self.x = torch.ones(rows, 3)

    model = parallelize(Reader(lambda batch: batch.x), mesh)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for batch in (Opaque(1), Record(torch.ones(1, 3)), Record(torch.ones(4, 3))):
            model(batch)
        assert not caught
        model(Opaque(4)), model(Opaque(4))
    assert len(caught) == 1 and "repeat its work" in str(caught[0].message)


@on_ranks(2, names=("dp",))
def test_class_names(mesh):
    model = parallelize(zoo.build("llama"), mesh)
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        for part, name in ((each, "LlamaForCausalLM"), (each.model.layers[0], "LlamaDecoderLayer")):
            assert type(part).__name__ == part._get_name() == name and isinstance(part, FSDPModule)
    check_training(each, model, [zoo.batch("llama")])
    layer = copy.deepcopy(fully_shard(nn.Linear(2, 2), mesh=mesh))
    assert (type(layer).__name__, layer._get_name()) == ("FSDPLinear", "Linear")


@on_ranks(2, names=("dp",))
def test_other_changes_to_arguments_reach_the_caller(mesh):
    def read(batch):
        batch.state.data = batch.state.data + 1
        batch.attack.data.clamp_(-0.1, 0.1)
        batch.hidden.detach_()
        batch.queue.move_to_end("a")
        del batch.once
        return (batch.attack + batch.state) * batch.state.scale

    def run(model):
        torch.manual_seed(0)
        attack, state = torch.randn(4, 3, requires_grad=True), torch.randn(4, 3)
        state.scale, queue = 3, collections.OrderedDict(a=torch.ones(4), b=torch.ones(4))
        batch = types.SimpleNamespace(attack=attack, state=state, hidden=attack * 2, queue=queue, once=1)
        (model(batch).sum() + batch.hidden.sum()).backward()
        assert list(queue) == ["b", "a"] and not hasattr(batch, "once")
        return attack, attack.grad, state

    same(*map(run, twins(Reader(read), mesh)))


@on_ranks(2, names=("dp",))
def test_a_write_to_inputs_that_overlap_is_refused(mesh):
    model, reference = twins(Reader(lambda pair: pair[0].mul_(2) + pair[1]), mesh)
    ours, theirs = torch.ones(4, 6), torch.ones(4, 6)
    same((model((ours[:, :3], ours[:, 3:])), ours), (reference((theirs[:, :3], theirs[:, 3:])), theirs))
    with pytest.raises(shardwise.ShardwiseError, match="shares memory with another input"):
        model((ours[:, :3], ours[:, 2:5]))


@on_ranks(2, names=("dp",))
def test_an_input_under_another_name(mesh):
    class Adding(Reader):
        def forward(self, x):
            return x.add_(1)

    model, state = parallelize(Adding(None), mesh), torch.zeros(4, 3)
    model(state).mul_(2).add_(1)
    same(state, torch.full((4, 3), 3.0))
    for read in (lambda x: state.add_(1) + x, lambda x: x.add_(1) + state.add_(1)):
        with pytest.raises(shardwise.ShardwiseError, match="under another name"):
            parallelize(Reader(read), mesh)(state)
    model, reference = twins(Reader(lambda x: state[2:].zero_().sum() + x), mesh)
    same(model(state[:2]), reference(state[:2]))


@on_ranks(2, names=("dp",))
def test_an_input_that_is_also_a_buffer(mesh):
    class Stateful(Reader):
        def forward(self, x):
            self.state.add_(1)
            x.mul_(2)
            return self.layers[0](x + self.state)

    model = Stateful(None)
    model.register_buffer("state", torch.randn(4, 3))
    with pytest.warns(UserWarning, match="repeat its work"):
        same(*[(each(each.state), each.state) for each in twins(model, mesh)])
