import json
import pathlib
import re
import subprocess
import sys

import huggingface_hub
import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file

import shardwise
from shardwise import ShardwiseError
from tests.checkpoint.states import sharded
from tests.oracle import same, whole
from tests.ranks import on_ranks

SIZES = {"vocab_size": 37, "hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 3, "pad_token_id": 0}
DECODER = SIZES | {"intermediate_size": 10, "num_key_value_heads": 3, "bos_token_id": 1, "eos_token_id": 2}
FAMILIES = {
    "llama": DECODER | {"tie_word_embeddings": True},
    "phi3": DECODER,  # packed projections
    "mixtral": DECODER | {"num_local_experts": 11, "intermediate_size": 8},  # stacked on loading
    "gemma": DECODER | {"head_dim": 8},  # a scalar buffer
    "gpt_neox": SIZES | {"intermediate_size": 10, "bos_token_id": 1, "eos_token_id": 2},  # a renamed head
}
TOKENS = torch.arange(1, 13).view(2, 6)


def build(family, device="cpu", seed=0):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family])
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config).eval()


@on_ranks(3)
def load_and_export(mesh, family, source, target):
    model, want = build(family, "meta"), build(family).bfloat16().float()
    shardwise.load(sharded(model, mesh), source)
    same(model.state_dict(), want.state_dict(), rtol=0, atol=0)
    same(dict(model.named_buffers()), dict(build(family).named_buffers()), rtol=0, atol=0)
    shardwise.save(model, target, format="huggingface")


@pytest.mark.parametrize("family", FAMILIES)
def test_from_several_files_of_another_dtype_to_a_sharded_meta_model_and_back(tmp_path, family):
    build(family).bfloat16().save_pretrained(tmp_path / "in", max_shard_size="4KB")
    assert (tmp_path / "in" / "model.safetensors.index.json").exists()
    load_and_export(family, tmp_path / "in", tmp_path / "out")
    opened, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    want = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "in", dtype=torch.float32)
    assert not any(report.values())
    same(opened.state_dict(), want.state_dict(), rtol=0, atol=0)
    same(opened(TOKENS).logits, want(TOKENS).logits)
    published = json.loads((tmp_path / "in" / "model.safetensors.index.json").read_text())["weight_map"]
    assert load_file(tmp_path / "out" / "model.safetensors").keys() == published.keys()


@on_ranks(2, 2)
def test_a_parallelized_model_exports_packed_projections_in_their_order(mesh, tmp_path):
    model = shardwise.parallelize(build("phi3"), mesh)
    assert "Custom" in str(model.model.layers[0].mlp.gate_up_proj.weight.placements)
    shardwise.save(model, tmp_path, format="huggingface")
    assert json.loads((tmp_path / "config.json").read_text())["architectures"] == ["Phi3ForCausalLM"]
    same(load_file(tmp_path / "model.safetensors"), dict(build("phi3").state_dict()), rtol=0, atol=0)
    loaded = shardwise.parallelize(build("phi3", "meta"), mesh)
    shardwise.load({"model": loaded}, tmp_path)
    same(loaded(TOKENS).logits, build("phi3")(TOKENS).logits)


def memory(field):
    return int(re.search(rf"{field}:\s*(\d+)", pathlib.Path("/proc/self/status").read_text())[1]) * 1024


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
@on_ranks(3, names=("tp",), timeout=600)
def test_a_model_goes_from_the_hub_through_training_to_plain_transformers(mesh, tmp_path):
    name, automatic = "HuggingFaceTB/SmolLM2-135M-Instruct", transformers.AutoModelForCausalLM
    try:
        folder = huggingface_hub.snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"{name} is not cached, and cannot be downloaded: {error}")
    with torch.device("meta"):
        model = automatic.from_config(transformers.AutoConfig.from_pretrained(folder), dtype=torch.float32)
    shardwise.parallelize(model, mesh)
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = memory("VmRSS")
    shardwise.load(model, name)
    assert memory("VmHWM") - before < 1.15 * sum(parameter.to_local().nbytes for parameter in model.parameters())
    first = model(TOKENS, labels=TOKENS)
    first.loss.backward()
    torch.optim.SGD(model.parameters(), lr=1e-3).step()
    shardwise.save(model, tmp_path, format="huggingface")
    logits = whole([first.logits, model(TOKENS).logits])
    assert not torch.allclose(*logits, atol=0.1)
    if mesh.rank < 2:
        plain = automatic.from_pretrained([folder, tmp_path][mesh.rank], dtype=torch.float32)
        same(logits[mesh.rank], plain(TOKENS).logits, atol=1e-3)  # float32 sums in another order, over 30 layers
    dist.barrier()
    (tmp_path / "model.safetensors").unlink(missing_ok=True)  # pytest would keep its 500 MB


def test_rotary_tables_are_right_after_to_empty_and_from_our_own_format(tmp_path):
    want = build("llama")
    want.save_pretrained(tmp_path / "theirs")
    shardwise.save(want, tmp_path / "ours")
    emptied, meta = build("llama", "meta").to_empty(device="cpu"), build("llama", "meta")
    emptied.model.rotary_emb.inv_freq.fill_(7)
    for model, name in ((emptied, "theirs"), (meta, "ours")):
        model.tie_weights()
        shardwise.load(model, tmp_path / name)
        same(model(TOKENS).logits, want(TOKENS).logits, rtol=0, atol=0)


def test_a_base_model_loads_into_one_with_a_head_and_reports_the_head(tmp_path):
    want, model = build("phi3"), build("phi3", seed=1)
    want.model.save_pretrained(tmp_path)
    assert shardwise.load(model, tmp_path, strict=False) == (["lm_head.weight"], [], [])
    same(model.model.state_dict(), want.model.state_dict(), rtol=0, atol=0)


def test_a_conversion_that_is_no_stacking_runs_on_whole_tensors(tmp_path, monkeypatch):
    from shardwise.checkpoint.huggingface import conversions

    monkeypatch.setattr(conversions, "_stacked_shards", lambda *_: ())
    want, model = build("mixtral"), build("mixtral", "meta")
    want.save_pretrained(tmp_path)
    shardwise.load(model, tmp_path)
    same(model.state_dict(), want.state_dict(), rtol=0, atol=0)


def test_damaged_folders(tmp_path):
    state, weights, index = {"w": torch.zeros(4)}, tmp_path / "w.safetensors", tmp_path / "model.safetensors.index.json"
    save_file({"w": torch.ones(4)}, weights)
    for listed, pattern in [({"w": "../w.safetensors"}, "outside its folder"), ({"v": weights.name}, "lists 'v'")]:
        index.write_text(json.dumps({"weight_map": listed}))
        with pytest.raises(ShardwiseError, match=pattern):
            shardwise.load(state, tmp_path)
    for data, pattern in [(weights.read_bytes()[:-1], "truncated.*'w'"), (b"version https", "Git LFS")]:
        weights.write_bytes(data)
        with pytest.raises(ShardwiseError, match=pattern):
            shardwise.load(state, weights)
    assert not state["w"].any()


@on_ranks(3)
def test_an_export_that_cannot_be_written_raises_on_every_rank(mesh, tmp_path):
    model = sharded(torch.nn.Linear(4, 4), mesh)
    shardwise.save(model, tmp_path)
    with pytest.raises(ShardwiseError, match="holds a checkpoint"):
        shardwise.save(model, tmp_path, format="huggingface")
    dist.barrier()


def test_importing_shardwise_loads_no_optional_package():
    names = "transformers", "safetensors", "huggingface_hub", "torch.distributed.checkpoint"
    subprocess.run(
        [sys.executable, "-c", f"import sys, shardwise; assert not {set(names)} & set(sys.modules)"], check=True
    )


def test_our_own_format_recomputes_rotary_tables_after_to_empty_and_keeps_edited_ones(tmp_path):
    want, emptied, edited = build("llama"), build("llama", "meta").to_empty(device="cpu"), build("llama")
    shardwise.save(want, tmp_path)
    emptied.model.rotary_emb.inv_freq.fill_(7)  # as garbage
    edited.model.rotary_emb.inv_freq = want.model.rotary_emb.inv_freq / 4
    for model in (emptied, edited):
        shardwise.load(model, tmp_path)
    same(emptied(TOKENS).logits, want(TOKENS).logits, rtol=0, atol=0)
    same(edited.model.rotary_emb.inv_freq, want.model.rotary_emb.inv_freq / 4)


def test_a_load_keeps_rotary_tables_that_have_values(tmp_path):
    """A dynamic table grows with the longest input so far."""
    want, edited, meta = build("llama"), build("llama"), build("llama", "meta")
    want.save_pretrained(tmp_path)
    shardwise.load(meta, tmp_path)
    for model in (want, edited, meta):
        model.model.rotary_emb.inv_freq /= 4
    for model in (edited, meta):
        shardwise.load(model, tmp_path)
        same(model(TOKENS).logits, want(TOKENS).logits, rtol=0, atol=0)
