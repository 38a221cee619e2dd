"""About how much memory a run needs, and how much work is begun at once."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from transformers import PreTrainedConfig

from replaycert.certs.terms import Subject
from replaycert.errors import BadInput
from replaycert.model.source import Source
from replaycert.wire.v1 import PORTS, Ids

T = TypeVar("T")

SMALL_SEARCH_BYTES = 128 * 2**20
"""Nothing is asked of a search that needs less."""
BYTES_IN_BOTH_PRECISIONS = 4 + 2
BYTES_IN_FLOAT64 = 8
ACTIVATIONS = 12
"""Roughly what a block keeps of one row for the backward pass, in widths of the residual."""
ACTION_COPIES = 6
"""Roughly how many float64 actions of a whole reply a finder and its probe keep."""

# Past these sizes a shared pass is no quicker for each run, and only takes more memory.
ROWS_TOGETHER = 160
PROMPT_TOKENS_TOGETHER = 1500
RUNS_TOGETHER = 32
ROWS_OF_A_REPLY = 16


class Size(NamedTuple):
    """Of a run, or of a part of a study's step."""

    rows: int
    prompt: Ids = ()
    """One that is to be read for it."""

    @classmethod
    def of(cls, subject: Subject) -> "Size":
        return cls(ROWS_OF_A_REPLY if subject.cell.rule else subject.rows, subject.prompt_ids)


def fit_together(sizes: Sequence[Size]) -> bool:
    prompts = {size.prompt for size in sizes}
    return len(sizes) == 1 or (
        len(sizes) <= RUNS_TOGETHER
        and sum(size.rows for size in sizes) <= ROWS_TOGETHER
        and (len(prompts) == 1 or sum(map(len, prompts)) <= PROMPT_TOKENS_TOGETHER)
    )


def in_batches(items: Iterable[T], size_of: Callable[[T], Size]) -> Iterator[list[T]]:
    """In order, as many at a time as fit together."""
    group: list[T] = []
    for item in items:
        if not fit_together([*map(size_of, group), size_of(item)]):
            yield group
            group = []
        group.append(item)
    if group:
        yield group


def working_bytes(source: Source, subject: Subject) -> int:
    """What a search holds between its steps: its snapshots, and its probe's graphs."""
    config = source.config
    past_of_a_token = sum(map(_keys_and_values, config.per_layer_config))
    snapshots, rule = len(subject.prompt_ids) * past_of_a_token, subject.cell.rule
    if rule is not None:  # no graph outlives its step, but the reply's past and writes do
        pasts = 2 * snapshots + rule.max_tokens * past_of_a_token
        steered = 0 if rule.any_text else rule.max_tokens
        actions = ACTION_COPIES * steered * PORTS * config.hidden_size
        return int(pasts * BYTES_IN_BOTH_PRECISIONS + actions * BYTES_IN_FLOAT64)
    pasts = 2 * snapshots  # a graph copies the past
    return int(pasts * BYTES_IN_BOTH_PRECISIONS + subject.rows * bytes_of_a_row(source))


def _keys_and_values(block: PreTrainedConfig) -> int:
    """How many numbers one block keeps of a token. In Gemma 4, blocks differ."""
    heads = getattr(block, "num_key_value_heads", None) or block.num_attention_heads
    width = getattr(block, "head_dim", None) or block.hidden_size // block.num_attention_heads
    return int(2 * heads * width)


def bytes_of_a_row(source: Source) -> int:
    """What the probe's graphs keep for one token of the answers."""
    config = source.config
    kept = 2 * config.vocab_size + config.num_hidden_layers * ACTIVATIONS * config.hidden_size
    return int(kept * BYTES_IN_BOTH_PRECISIONS)


def require_room(source: Source, subject: Subject) -> None:
    """By the machine's size and not its load, so that a repeated cohort has the same cells."""
    needed = working_bytes(source, subject)
    if needed > SMALL_SEARCH_BYTES and needed > source.most_spare_bytes:
        sizes = f"a prompt of {len(subject.prompt_ids):,} tokens"
        if subject.cell.rule:
            sizes += f" and a reply of up to {subject.cell.rule.max_tokens:,}"
        else:
            sizes += f" and answers of {subject.rows:,}"
        raise BadInput(
            f"it cannot fit in memory: {sizes} need about {needed / 1e9:.1f} GB, and "
            f"{source.device} has {max(source.most_spare_bytes, 0) / 1e9:.1f} GB beside the model"
        )
