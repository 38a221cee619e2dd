"""The supported model families, and where each keeps its blocks and their two updates."""

from typing import Literal, NamedTuple


class Family(NamedTuple):
    name: str
    blocks: str = "model.layers"
    attention: str = "self_attn"
    """The module of a block whose output is the attention update."""
    mlp: str = "mlp"
    update_scale: str | None = None
    """The config field by which a block multiplies those outputs before it adds them."""
    window: Literal["none", "every layer", "by layer type"] = "none"
    kernel: Literal["sdpa", "eager"] = "sdpa"


FAMILIES = {
    "llama": Family("Llama"),
    "qwen2": Family("Qwen2", window="by layer type"),
    "qwen3": Family("Qwen3", window="by layer type"),
    "mistral": Family("Mistral", window="every layer"),
    "gemma2": Family(
        "Gemma 2",
        attention="post_attention_layernorm",
        mlp="post_feedforward_layernorm",
        window="by layer type",
        kernel="eager",  # SDPA cannot soft-cap attention scores
    ),
    "granite": Family("Granite", update_scale="residual_multiplier"),
    "gpt2": Family("GPT-2", blocks="transformer.h", attention="attn"),
    "gpt_neox": Family("GPT-NeoX", blocks="gpt_neox.layers", attention="attention"),
}
