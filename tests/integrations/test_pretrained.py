import copy
import json
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import shardwise
from shardwise import ShardwiseError
from shardwise.checkpoint.huggingface import one_writer
from tests.integrations.common import LAYOUTS, lora, prompted, spread
from tests.models import zoo
from tests.oracle import same
from tests.ranks import on_ranks


def unet():
    import diffusers

    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    return diffusers.UNet2DModel(8, block_out_channels=(4, 8), layers_per_block=1, norm_num_groups=2, **blocks)


def contents(folder):
    """Every file, with weights as their tensors."""
    from safetensors.torch import load_file

    readers = {".safetensors": load_file, ".bin": lambda file: torch.load(file, weights_only=True)}
    files = [file for file in folder.rglob("*") if file.is_file()]
    return {str(x.relative_to(folder)): readers.get(x.suffix, lambda file: file.read_text())(x) for x in files}


def fields(text):
    """PEFT writes its target modules from a set, whose order a copy may change."""
    found = json.loads(text)
    return found | {"target_modules": sorted(found.get("target_modules", ()))}


def assert_same_files(folder, reference):
    got, want = contents(folder), contents(reference)
    assert got.keys() == want.keys()
    for name, content in want.items():
        if isinstance(content, dict):
            same(got[name], content, rtol=0, atol=0)
        elif name.endswith(".json"):
            assert fields(got[name]) == fields(content)


def save_plain(reference, folder, **options):
    if dist.get_rank() == 0:
        reference.save_pretrained(folder, **options)
    dist.barrier()


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.parametrize("layout", LAYOUTS)
@on_ranks(4)
def test_a_model_saves_the_files_that_one_process_does(layout, family, tmp_path):
    reference = zoo.build(family)
    model = spread(copy.deepcopy(reference), layout)
    model.save_pretrained(tmp_path / "ours", max_shard_size="20KB")
    save_plain(reference, tmp_path / "plain", max_shard_size="20KB")
    assert_same_files(tmp_path / "ours", tmp_path / "plain")
    same(type(reference).from_pretrained(tmp_path / "ours").state_dict(), reference.state_dict())
    same(model.state_dict(), reference.state_dict())


@pytest.mark.parametrize("kind", ["adapter", "diffusers"])
@pytest.mark.parametrize("layout", ["fully_shard", "dp=2,tp=2"])
@on_ranks(4)
def test_adapters_and_diffusers_models_open_again(layout, kind, tmp_path):
    base = zoo.build("llama") if kind == "adapter" else unet()
    reference = lora(copy.deepcopy(base), modules_to_save=["norm"]) if kind == "adapter" else base
    model = spread(copy.deepcopy(reference), layout)
    for name, options in {"safe": {}, "pickled": {"safe_serialization": False}}.items():
        model.save_pretrained(tmp_path / name, is_main_process=dist.get_rank() == 1, **options)
        save_plain(reference, tmp_path / f"plain-{name}", **options)
        assert_same_files(tmp_path / name, tmp_path / f"plain-{name}")
    shardwise.save(model, tmp_path / "export", format="huggingface")
    assert_same_files(tmp_path / "export", tmp_path / "plain-safe")
    arguments = (base, tmp_path / "export") if kind == "adapter" else (tmp_path / "export",)
    same(type(reference).from_pretrained(*arguments).state_dict(), reference.state_dict())


@pytest.mark.parametrize("kind", ["p-tuning", "prefix"])
@pytest.mark.parametrize("layout", ["fully_shard", "dp=2,tp=2", "tp=4", "pp=2,dp=2"])
@on_ranks(4)
def test_a_prompt_encoder_saves_what_it_computes(layout, kind, tmp_path):
    reference = prompted(zoo.build("llama"), kind)
    model = spread(copy.deepcopy(reference), layout)
    model.save_pretrained(tmp_path / "ours")
    shardwise.save(model, tmp_path / "export", format="huggingface")
    save_plain(reference, tmp_path / "plain")
    got = [contents(tmp_path / name)["adapter_model.safetensors"] for name in ("plain", "ours", "export")]
    same(got[1:], got[:1] * 2)


@on_ranks(4)
def test_each_weight_is_gathered_once_and_let_go(tmp_path):
    model, gathered, most = spread(zoo.build("mixtral"), "dp=4"), [], [0]

    def counted(tensor, rank, gather=one_writer.on_rank):
        whole = gather(tensor, rank)
        gathered.append(weakref.ref(whole.untyped_storage()))
        most.append(sum(storage() is not None for storage in gathered))
        return whole

    with mock.patch.object(one_writer, "on_rank", counted), shardwise.trace() as trace:
        model.save_pretrained(tmp_path, state_dict=model.state_dict())
    assert len(gathered) == len(model.state_dict()) and max(most) <= 2
    assert (trace.bytes_received > 0) == (dist.get_rank() == 0)


@on_ranks(4)
def test_one_rank_alone_saves_what_it_holds_whole(tmp_path):
    reference = zoo.build("llama")
    model = spread(copy.deepcopy(reference), "tp=4")
    full = shardwise.full_state_dict(model)
    adapted = lora(model)  # whose adapters are plain
    if dist.get_rank() == 0:
        adapted.save_pretrained(tmp_path / "adapter")
        assert len(contents(tmp_path / "adapter")["adapter_model.safetensors"]) == 8
        model.save_pretrained(tmp_path / "model", state_dict=full)
        same(type(reference).from_pretrained(tmp_path / "model").state_dict(), reference.state_dict())
    dist.barrier()


@on_ranks(4)
def test_a_model_on_other_ranks_than_the_first_is_saved(tmp_path):
    reference, mesh = zoo.build("llama"), shardwise.DeviceMesh("cpu", [3, 2], mesh_dim_names=("tp",))
    if mesh.get_coordinate() is not None:
        shardwise.parallelize(copy.deepcopy(reference), mesh).save_pretrained(tmp_path)
    dist.barrier()
    same(type(reference).from_pretrained(tmp_path).state_dict(), reference.state_dict())


@on_ranks(4)
def test_a_failed_save_raises_on_all_ranks_and_keeps_the_old_file(tmp_path):
    reference = zoo.build("llama")
    model = spread(copy.deepcopy(reference), "fully_shard")
    model.save_pretrained(tmp_path)
    model.lm_head.weight.data.zero_()
    with mock.patch("os.fsync", side_effect=OSError(28, "No space")), pytest.raises(ShardwiseError, match="No space"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.glob(".*")) and isinstance(model, shardwise.FSDPModule)
    same(type(reference).from_pretrained(tmp_path).state_dict(), reference.state_dict())
    same(model.lm_head.weight, torch.zeros_like(reference.lm_head.weight))


@on_ranks(4)
def test_files_name_the_class_from_before_fully_shard(tmp_path):
    import diffusers

    pipeline = diffusers.DDPMPipeline(spread(unet(), "fully_shard"), diffusers.DDPMScheduler())
    pipeline.save_pretrained(tmp_path)
    lora(spread(zoo.build("llama"), "fully_shard")).save_pretrained(tmp_path / f"adapter {dist.get_rank()}")
    dist.barrier()
    assert not [file for file in tmp_path.rglob("*.json") if "FSDP" in file.read_text()]
    same(pipeline.unet.state_dict(), diffusers.DDPMPipeline.from_pretrained(tmp_path).unet.state_dict())


@on_ranks(4)
def test_writers_of_one_file_refuse_shards_and_take_replicas(mesh, tmp_path):
    from huggingface_hub import save_torch_state_dict
    from safetensors.torch import load, save, save_file

    x = shardwise.distribute_tensor(torch.arange(3.0), mesh, [shardwise.Shard(0)])
    for write in (
        save,
        lambda tensors: save_file(tensors, tmp_path / "file"),
        lambda tensors: save_torch_state_dict(tensors, tmp_path, safe_serialization=False),
    ):
        with pytest.raises(ShardwiseError, match=r"'x'.*shardwise.save"):
            write({"x": x})
    assert not list(tmp_path.iterdir())
    same(load(save({"x": x.redistribute(mesh, [shardwise.Replicate()])})), {"x": torch.arange(3.0)})
