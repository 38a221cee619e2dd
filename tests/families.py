"""Tiny configs of families that no code of ours names. Those in `tiny` are tested in more depth."""

from tests import tiny
from tests.tiny import ATTENTION, HALF_SLIDING

GROUPED = {"num_key_value_heads": 2}
WIDE_HEADS = GROUPED | {"head_dim": 64}
GRANITE_4 = GROUPED | {"shared_intermediate_size": 96, "mamba_n_heads": 8, "mamba_d_state": 8}
QWEN_3_5 = GROUPED | {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "short_factor": [1.0 + n / 32 for n in range(32)],
    "long_factor": [4.0] * 32,
    "original_max_position_embeddings": 64,
}

# By name: the model type, its settings, and the kernels that it must turn out to run on.
PORTABLE, STOCK = "portable", "stock"
OTHERS = {
    "gemma3": ("gemma3_text", ATTENTION | HALF_SLIDING, PORTABLE),
    "gemma4": (
        "gemma4_text",
        ATTENTION
        | HALF_SLIDING
        | {
            "global_head_dim": 32,
            "hidden_size_per_layer_input": 8,
            "vocab_size_per_layer_input": 400,
            "num_kv_shared_layers": 2,
            "final_logit_softcapping": 12.0,
        },
        PORTABLE,
    ),
    "smollm3": ("smollm3", ATTENTION, PORTABLE),
    "olmo2": ("olmo2", GROUPED, PORTABLE),
    "olmo3": ("olmo3", GROUPED | HALF_SLIDING, PORTABLE),
    "phi3": ("phi3", GROUPED | {"sliding_window": 8}, PORTABLE),
    "phi3 with longrope": (
        "phi3",
        GROUPED | {"rope_parameters": LONGROPE, "original_max_position_embeddings": 64},
        PORTABLE,
    ),
    "ministral": ("ministral", ATTENTION | HALF_SLIDING, PORTABLE),
    "mistral with layer types": ("mistral", HALF_SLIDING, PORTABLE),
    "granite4": (
        "granitemoehybrid",
        GRANITE_4
        | {
            "layer_types": ["attention"] * 4,
            "num_local_experts": 0,
            "num_experts_per_tok": 0,
            "position_embedding_type": "rope",
            "residual_multiplier": 0.3,
            "attention_multiplier": 0.1,
        },
        PORTABLE,
    ),
    "qwen3 moe": (
        "qwen3_moe",
        ATTENTION | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
        STOCK,
    ),
    "qwen3.5": ("qwen3_5_text", QWEN_3_5, STOCK),
    "granite4 hybrid": (
        "granitemoehybrid",
        GRANITE_4
        | {
            "layer_types": ["mamba", "attention"] * 2,
            "num_local_experts": 4,
            "mamba_chunk_size": 8,
        },
        STOCK,
    ),
    "lfm2": ("lfm2", GROUPED | {"layer_types": ["conv", "full_attention"] * 2}, STOCK),
}
DENSE = {
    "cohere2": ("cohere2", {"sliding_window": 8}, PORTABLE),
    "exaone4": ("exaone4", WIDE_HEADS, PORTABLE),
    "glm4": ("glm4", WIDE_HEADS, PORTABLE),
    "gptj": ("gptj", {"rotary_dim": 16}, PORTABLE),
    "opt": ("opt", {"ffn_dim": 96, "word_embed_proj_dim": tiny.HIDDEN}, PORTABLE),
    "starcoder2": ("starcoder2", WIDE_HEADS | {"sliding_window": 8}, PORTABLE),
    "falcon": ("falcon", {}, STOCK),
    "stablelm": ("stablelm", WIDE_HEADS, STOCK),
    "bloom": ("bloom", {}, STOCK),
    "gpt_neo": (
        "gpt_neo",
        {"attention_types": [[["global", "local"], 2]], "window_size": 8},
        STOCK,
    ),
}
ALL = OTHERS | DENSE


def save(folder, name, **changes):
    kind, settings, _ = ALL[name]
    return str(tiny.save_model(folder, kind, **settings | changes))
