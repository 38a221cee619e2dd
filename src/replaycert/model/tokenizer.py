"""Reading a tokenizer, and its identity."""

import json
from pathlib import Path

from transformers import AutoTokenizer, GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase

from replaycert.errors import BadInput
from replaycert.wire.encoding import hasher
from replaycert.wire.v1 import Ids

V1_TOKENIZER_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
)
"""Format version 1 knows a tokenizer by the bytes of those of these that exist."""
TOKENIZER_FILES = (*V1_TOKENIZER_FILES, "chat_template.json", "additional_chat_templates/*.jinja")
"""All that transformers would read if it were cached, so all of it is fetched."""
PASSING_SETTINGS = "padding", "truncation", "version"


def read_tokenizer(folder: Path, config: PreTrainedConfig) -> PreTrainedTokenizerBase:
    if not any((folder / name).exists() for name in V1_TOKENIZER_FILES):
        raise BadInput("it has no tokenizer files, such as tokenizer.json")
    # Where mistral-common is installed, transformers would prefer its very different tokenizer.
    tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
        folder, config=config, trust_remote_code=False, mistral_format=False
    )
    require_fast(tokenizer)
    return tokenizer


def require_fast(tokenizer: PreTrainedTokenizerBase) -> None:
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise BadInput(
            f"its tokenizer is a {type(tokenizer).__name__}, and we need one of the `tokenizers` "
            "library, as tokenizer.json gives"
        )


def stated_eos_ids(
    tokenizer: PreTrainedTokenizerBase, generation: GenerationConfig, size: int
) -> Ids:
    """The tokenizer's own comes first."""
    stated = generation.eos_token_id
    eos_ids = tokenizer.eos_token_id, *(stated if isinstance(stated, list) else [stated])
    return tuple(end for end in dict.fromkeys(eos_ids) if isinstance(end, int) and 0 <= end < size)


def hash_tokenizer(tokenizer: PreTrainedTokenizerBase, generation: GenerationConfig) -> bytes:
    """What the loaded tokenizer does, whatever its files were, and the tokens that end a text."""
    rules = json.loads(tokenizer.backend_tokenizer.to_str())
    for name in PASSING_SETTINGS:  # the last call left these
        rules.pop(name, None)
    eos_ids = generation.eos_token_id
    described = {
        "rules": rules,
        "template": tokenizer.chat_template,
        "special": {name: getattr(tokenizer, name) for name in ("bos_token", "eos_token")},
        "splits_special": tokenizer.split_special_tokens,
        "ends": sorted({*eos_ids} if isinstance(eos_ids, list) else {eos_ids} - {None}),
    }
    return hasher("tokenizer").update(json.dumps(described, sort_keys=True).encode()).digest()
