"""The demo, on a tiny model, and the text files that people give it."""

import codecs
import pathlib
import runpy

import pytest

from tests.scripts import run_spawning_script

DEMO = pathlib.Path(__file__).parent.parent / "examples" / "finetune.py"
TEXT = "Grüße aus der Ferne.\nA second line.\n"


@pytest.fixture(scope="module")
def read_text():
    return runpy.run_path(str(DEMO))["read_text"]


@pytest.mark.parametrize(
    "data",
    [TEXT.encode(), codecs.BOM_UTF8 + TEXT.encode(), TEXT.replace("\n", "\r\n").encode("utf-16")],
    ids=["clean", "bom", "utf-16 and crlf"],
)
def test_text_as_people_save_it(read_text, tmp_path, data):
    (tmp_path / "text").write_bytes(data)
    assert read_text(tmp_path / "text") == TEXT


@pytest.mark.parametrize(
    ("data", "cause"),
    [(TEXT.encode("cp1252"), "not UTF-8"), ("plain".encode("utf-16-le"), "NUL"), (None, "Cannot read")],
)
def test_unreadable_text_names_the_cause(read_text, tmp_path, data, cause):
    if data is not None:
        (tmp_path / "text").write_bytes(data)
    with pytest.raises(SystemExit, match=cause):
        read_text(tmp_path / "text")


def test_both_runs_give_the_same_losses(tmp_path, capfd):
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.BPE())
    words.train([str(DEMO.with_name("lighthouse.txt"))], tokenizers.trainers.BpeTrainer(vocab_size=101))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    sizes = {"hidden_size": 24, "intermediate_size": 37, "num_attention_heads": 3, "num_hidden_layers": 1}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=101, **sizes)).save_pretrained(tmp_path)
    run_spawning_script(DEMO, "--model", tmp_path, "--steps", 3, folder=tmp_path)
    printed = capfd.readouterr().out
    assert "loss at step 3" in printed and "The losses are equal" in printed
