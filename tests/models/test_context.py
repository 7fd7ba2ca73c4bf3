import pytest
import torch

import shardwise
from tests.models import zoo
from tests.models.compare import check_generation, check_training, twins
from tests.ranks import on_ranks


def mesh_of(**sizes):
    return shardwise.init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def saved_bytes(model, ids):
    """Of all that autograd keeps for backward, less the parameters."""
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(input_ids=ids, labels=ids).loss.backward()
    return sum(storage.nbytes() for storage in storages.values()) - sum(p.numel() * 4 for p in model.parameters())


@pytest.mark.parametrize(
    ("name", "sizes", "options"),
    [
        ("llama", {"dp": 2, "cp": 2}, {"activation_checkpointing": True}),
        ("gemma", {"cp": 2, "tp": 2}, {"sequence_parallel": True}),
        ("bert", {"cp": 4}, {}),
        ("vit", {"dp_replicate": 2, "cp": 2}, {}),
        ("nn.Transformer", {"cp": 4}, {"activation_checkpointing": True}),
    ],
    ids=str,
)
@on_ranks(4)
def test_training_equals_one_process(name, sizes, options):
    check_training(*twins(zoo.build(name), mesh_of(**sizes), **options), [zoo.batch(name), zoo.batch(name)])


@on_ranks(4, names=("cp",))
def test_any_length_without_padding_and_generation(mesh):
    model, reference = twins(zoo.build("llama", num_hidden_layers=1), mesh)
    texts = [torch.randint(3, zoo.VOCABULARY, (2, length)) for length in (2, 13)]  # shorter than the mesh, and odd
    check_training(model, reference, [{"input_ids": ids, "labels": ids} for ids in texts])
    check_generation(model, reference, {"input_ids": texts[1]})


@on_ranks(4, names=("cp",))
def test_saved_memory_falls_with_the_number_of_ranks(mesh):
    reference, ids = zoo.build("llama", num_key_value_heads=6), torch.randint(3, zoo.VOCABULARY, (2, 512))
    on_four, on_two = (saved_bytes(twins(reference, on)[0], ids) for on in (mesh, mesh_of(dp=2, cp=2)["cp"]))
    assert on_four / on_two < 0.51  # a half, but for small tensors that stay whole, such as the labels
    # A rank also keeps a copy of its own rows of attention's result, which one process does not.
    assert 4 * on_four / saved_bytes(reference, ids) == pytest.approx(1, rel=0.1)
