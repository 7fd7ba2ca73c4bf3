"""Small random models with sizes that do not divide, and a batch for each."""

import torch
from torch import nn

VOCABULARY = 53
DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 24,
    "intermediate_size": 37,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
ENCODER = {"hidden_size": 20, "intermediate_size": 37, "num_hidden_layers": 2, "num_attention_heads": 5}
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
TWO_STACKS = {
    "d_model": 20,
    "decoder_start_token_id": 1,
    **TOKENS,
    **{f"{stack}_layers": 1 for stack in ("encoder", "decoder")},
    **{f"{stack}_attention_heads": 5 for stack in ("encoder", "decoder")},
    **{f"{stack}_ffn_dim": 37 for stack in ("encoder", "decoder")},
}
WHISPER = {"num_mel_bins": 6, "max_source_positions": 8, "max_target_positions": 16, "begin_suppress_tokens": None}
T5 = {"d_model": 20, "d_kv": 6, "d_ff": 37, "num_layers": 2, "num_heads": 3, "decoder_start_token_id": 0}

# By name: the class in Transformers, and its configuration.
FAMILIES = {
    "llama": ("LlamaForCausalLM", {**DECODER, "tie_word_embeddings": True}),
    "qwen3": ("Qwen3ForCausalLM", {**DECODER, "head_dim": 6}),
    "gemma": ("GemmaForCausalLM", {**DECODER, "head_dim": 6, "num_key_value_heads": 1}),
    "phi3": ("Phi3ForCausalLM", DECODER),
    "gpt2": ("GPT2LMHeadModel", {**TOKENS, "n_embd": 20, "n_head": 5, "n_layer": 2, "n_positions": 16}),
    "neox": ("GPTNeoXForCausalLM", {**ENCODER, **TOKENS, "hidden_size": 40}),
    "mixtral": ("MixtralForCausalLM", {**DECODER, "intermediate_size": 40, "num_local_experts": 3}),
    "bert": ("BertForMaskedLM", {**ENCODER, **TOKENS, "max_position_embeddings": 16}),
    "t5": ("T5ForConditionalGeneration", {**TOKENS, **T5}),
    "vit": ("ViTForImageClassification", {**ENCODER, "image_size": 8, "patch_size": 4, "num_labels": 3}),
    "whisper": ("WhisperForConditionalGeneration", {**TWO_STACKS, **WHISPER}),
    "resnet": (
        "ResNetForImageClassification",
        {"embedding_size": 5, "hidden_sizes": [6, 7], "depths": [1, 1], "layer_type": "basic", "num_labels": 3},
    ),
}


class Translator(nn.Module):
    """Around `nn.Transformer`, which puts the sequence first."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, 20), nn.Linear(20, VOCABULARY)
        self.body = nn.Transformer(20, 5, 1, 1, 37)

    def forward(self, source, target):
        mask = nn.Transformer.generate_square_subsequent_mask(len(target))
        logits = self.head(self.body(self.embed(source), self.embed(target), tgt_mask=mask))
        return {"loss": nn.functional.cross_entropy(logits.flatten(0, 1), target.flatten())}


def build(name, **changes):
    if name == "nn.Transformer":
        return Translator()
    import transformers

    kind, options = FAMILIES[name]
    kind = getattr(transformers, kind)
    return kind(kind.config_class(**{**options, **changes}))


def batch(name, rows=3):
    """With padding, and with unequal numbers of labels in the rows."""
    ids = torch.randint(3, VOCABULARY, (rows, 7))
    labels, mask = ids.clone(), torch.ones_like(ids)
    labels[0, 4:], mask[0, 5:] = -100, 0
    if name == "nn.Transformer":
        return {"source": ids.T, "target": ids.T[:5].flip(0)}
    if name in ("vit", "resnet"):
        size = 8 if name == "vit" else 24
        return {"pixel_values": torch.randn(rows, 3, size, size), "labels": torch.randint(3, (rows,))}
    if name == "whisper":
        return {"input_features": torch.randn(rows, 6, 16), "labels": labels}
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}
