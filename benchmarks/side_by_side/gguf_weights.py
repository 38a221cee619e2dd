"""A BF16 checkpoint as a GGUF file, with the same bits in every matrix."""

import json

import gguf
import torch
from safetensors.torch import load_file

FAMILIES = {"llama": "llama", "smollm3": "smollm3", "granitemoehybrid": "granite"}
"""Of Granite 4, only the models with no experts and no recurrent blocks."""


def write_gguf(folder, path):
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] not in FAMILIES or config.get("rope_scaling"):
        raise ValueError(f"only {', '.join(FAMILIES)} with plain rotary positions can be written")
    writer = gguf.GGUFWriter(path, FAMILIES[config["model_type"]])
    add_settings(writer, config)
    add_vocabulary(writer, json.loads((folder / "tokenizer.json").read_text()))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in tensors_in(folder):
        if weight.dtype != torch.bfloat16:
            raise ValueError(f"{name} is {weight.dtype}, not BF16")
        if name.endswith("q_proj.weight"):
            weight = pair_halves(weight, config["num_attention_heads"])
        elif name.endswith("k_proj.weight"):
            weight = pair_halves(weight, config["num_key_value_heads"])
        their_name = names.get_name(name, try_suffixes=[".weight"])
        if weight.dim() == 1:  # llama.cpp takes a norm's gain only in FP32
            writer.add_tensor(their_name, weight.float().numpy())
        else:
            raw = weight.view(torch.uint8).numpy()
            writer.add_tensor(their_name, raw, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def tensors_in(folder):
    """Named as a Llama's are."""
    for path in sorted(folder.glob("model*.safetensors")):
        for name, weight in load_file(path).items():
            if "shared_mlp.input_linear" in name:
                for part, half in zip(("gate", "up"), weight.chunk(2), strict=True):
                    yield name.replace("shared_mlp.input_linear", f"mlp.{part}_proj"), half
            else:
                yield name.replace("shared_mlp.output_linear", "mlp.down_proj"), weight


def add_settings(writer, config):
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    if "logits_scaling" in config:
        writer.add_attention_scale(config["attention_multiplier"])
        writer.add_embedding_scale(config["embedding_multiplier"])
        writer.add_residual_scale(config["residual_multiplier"])
        writer.add_logit_scale(config["logits_scaling"])


def add_vocabulary(writer, tokenizer):
    """llama.cpp is given ids, so this need only be complete enough to load."""
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    bpe = tokenizer["model"]
    ids = bpe["vocab"] | {each["content"]: each["id"] for each in tokenizer["added_tokens"]}
    writer.add_token_list(sorted(ids, key=ids.get))
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in bpe["merges"]]
    writer.add_token_merges(merges)


def pair_halves(weight, heads):
    """transformers rotates a head's first half with its second, and llama.cpp neighbouring rows."""
    return weight.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2).contiguous()
