"""Tiny real transformers models with seeded random weights, and a tokenizer of whole words."""

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

HIDDEN = 256
WORDS = """the a of is sky sea sun moon red green blue grey cat dog fox owl one two three four
north south east west big small old new yes no""".split()  # noqa: SIM905
TEMPLATE = (
    "{{ bos_token }}{{ strftime_now('%d') }}"
    "{% for m in messages %}{{ m.role[0] }}: {{ m.content }}\n{% endfor %}a:\n{{ '' }}"
)
ATTENTION = {"num_key_value_heads": 2, "head_dim": 16}
HALF_SLIDING = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"] * 2}
FAMILIES = {
    "llama": ATTENTION,
    "qwen2": ATTENTION | HALF_SLIDING | {"use_sliding_window": True},
    "qwen3": ATTENTION | HALF_SLIDING | {"use_sliding_window": True},
    "mistral": ATTENTION | {"sliding_window": 8},
    "gemma2": ATTENTION
    | HALF_SLIDING
    | {"final_logit_softcapping": 12.0, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16},
    "granite": {
        "num_key_value_heads": 2,
        "logits_scaling": 0.8,
        "residual_multiplier": 0.5,
        "embedding_multiplier": 2.0,
        "attention_multiplier": 0.2,
    },
    "gpt2": {},
    "gpt_neox": {},
}


def make_tokenizer():
    whole = ["Answer", *(f"Ġ{word}" for word in WORDS)]
    pieces = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    merges = []
    for word in whole:
        for end in range(2, len(word) + 1):
            if word[:end] not in pieces:
                pieces.append(word[:end])
                merges.append((word[: end - 1], word[end - 1]))
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(r"\d"), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def make_config(tokenizer, family, **settings):
    return AutoConfig.for_model(
        family,
        **{
            "vocab_size": len(tokenizer) + 2,
            "hidden_size": HIDDEN,
            "intermediate_size": 96,
            "num_hidden_layers": 4,
            "num_attention_heads": 4,
            "max_position_embeddings": 600,
            "initializer_range": 0.1,
            "tie_word_embeddings": False,
            "bos_token_id": 0,
            "eos_token_id": 1,
            "pad_token_id": None,
        }
        | FAMILIES.get(family, {})
        | settings,
    )


def save_model(folder, family="llama", seed=0, saved_as=torch.float32, **settings):
    tokenizer = make_tokenizer()
    config = make_config(tokenizer, family, **settings)
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(config)
        # Whole words get the loudest rows of the head, so the model speaks in words.
        words = tokenizer.convert_tokens_to_ids([f"Ġ{word}" for word in WORDS])
        head = model.get_output_embeddings().weight
        head *= 0.25
        head[words] *= 6
    model.to(saved_as).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
