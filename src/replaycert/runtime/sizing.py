"""About how much memory a run needs, and how much work is begun at once."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from transformers import PreTrainedConfig

from replaycert.certs.terms import Subject
from replaycert.errors import BadInput
from replaycert.model.source import BaseSource
from replaycert.rules.rule import USUAL_MAX_TOKENS
from replaycert.wire.v1 import PORTS, Ids
from replaycert.wire.v3 import LATE_PORTS

T = TypeVar("T")

SMALL_SEARCH_BYTES = 128 * 2**20
"""Nothing is asked of a search that needs less."""
MAX_READ_BYTES = 8 * 2**30
"""Of the arrays that one `Runtime.read` gives."""
BYTES_IN_BOTH_PRECISIONS = 4 + 2
BYTES_IN_FLOAT64 = 8
ACTIVATIONS = 12
"""Roughly what a block keeps of one row for the backward pass, in widths of the residual."""
ACTION_COPIES = 6
"""Roughly how many float64 actions of a whole reply a finder and its probe keep."""

STEPS_OF_A_WINDOW = 64
"""Roughly the most that one of our finders holds around a step that missed."""

# Past these sizes a shared pass is no quicker for each run, and only takes more memory.
ROWS_TOGETHER = 160
PROMPT_TOKENS_TOGETHER = 1500
RUNS_TOGETHER = 32
ROWS_OF_A_REPLY = 16


class RunSize(NamedTuple):
    """Of a run, or of a part of a study's step."""

    rows: int
    prompt: Ids = ()
    """One that is to be read for it."""

    @classmethod
    def of(cls, subject: Subject) -> "RunSize":
        return cls(ROWS_OF_A_REPLY if subject.cell.rule else subject.trial_rows, subject.prompt_ids)


def fit_together(sizes: Sequence[RunSize]) -> bool:
    prompts = {size.prompt for size in sizes}
    return len(sizes) == 1 or (
        len(sizes) <= RUNS_TOGETHER
        and sum(size.rows for size in sizes) <= ROWS_TOGETHER
        and (len(prompts) == 1 or sum(map(len, prompts)) <= PROMPT_TOKENS_TOGETHER)
    )


def in_batches(items: Iterable[T], size_of: Callable[[T], RunSize]) -> Iterator[list[T]]:
    """In order, as many at a time as fit together."""
    group: list[T] = []
    for item in items:
        if not fit_together([*map(size_of, group), size_of(item)]):
            yield group
            group = []
        group.append(item)
    if group:
        yield group


def working_bytes(
    source: BaseSource, subject: Subject, ports: int = PORTS + LATE_PORTS, is_whole: bool = False
) -> int:
    """What a run is counted for: its snapshots, and what its finders hold.

    A reply's keys, values and writes are left out. They are taken as its tokens come, and the KV
    cache preempts when it is full. A finder holds the steps around one that missed, unless it
    searches all of a `one_of`, or `is_whole`: a user's own finder or first proposal.
    """
    config, rule = source.config, subject.cell.rule
    snapshots = len(subject.prompt_ids) * _bytes_of_a_token(config)
    if rule is None:
        logits = subject.rows * 2 * config.vocab_size
        kept = subject.trial_rows * config.num_hidden_layers * ACTIVATIONS * config.hidden_size
        return int(snapshots + (logits + kept) * BYTES_IN_BOTH_PRECISIONS)
    steered = rule.max_tokens if is_whole else rule.longest_reply(subject.joiner)
    if not is_whole and rule.one_of is None:
        steered = 0 if rule.any_text else min(steered, STEPS_OF_A_WINDOW)
    return int(snapshots + ACTION_COPIES * steered * ports * config.hidden_size * BYTES_IN_FLOAT64)


def _bytes_of_a_token(config: PreTrainedConfig) -> int:
    return sum(map(_keys_and_values, config.per_layer_config)) * BYTES_IN_BOTH_PRECISIONS


def _keys_and_values(block: PreTrainedConfig) -> int:
    """How many numbers one block keeps of a token. In Gemma 4, blocks differ."""
    heads = getattr(block, "num_key_value_heads", None) or block.num_attention_heads
    width = getattr(block, "head_dim", None) or block.hidden_size // block.num_attention_heads
    return int(2 * heads * width)


def require_room(source: BaseSource, subject: Subject) -> None:
    """By the machine's size and not its load, so that a repeated cohort has the same cells.

    Few replies come near a large `max_tokens`. One that outgrows the memory abstains then.
    """
    reply = min(subject.cell.rule.max_tokens, USUAL_MAX_TOKENS) if subject.cell.rule else 0
    needed = working_bytes(source, subject) + reply * _bytes_of_a_token(source.config)
    if needed > SMALL_SEARCH_BYTES and needed > source.most_spare_bytes:
        sizes = f"a prompt of {len(subject.prompt_ids):,} tokens"
        sizes += (
            f" and a reply of {reply:,}" if reply else f" and answers of {subject.trial_rows:,}"
        )
        raise BadInput(
            f"it cannot fit in memory: {sizes} need about {needed / 1e9:.1f} GB, and "
            f"{source.device} has {max(source.most_spare_bytes, 0) / 1e9:.1f} GB beside the model"
        )


def require_room_to_read(source: BaseSource, tokens: int, logits: int, blocks: int) -> None:
    """Of a prompt's hidden states at so many blocks, and so many rows of its logits."""
    config = source.config
    arrays = 4 * (logits * config.vocab_size + blocks * tokens * config.hidden_size)
    advice = "Ask for fewer `blocks`, or for the last rows' logits with `logits_to_keep`"
    if arrays > MAX_READ_BYTES:
        raise BadInput(
            f"its arrays would take {arrays / 2**30:.1f} GiB, and the limit is "
            f"{MAX_READ_BYTES / 2**30:g}. {advice}"
        )
    needed = 2 * arrays + tokens * _bytes_of_a_token(config)  # the arrays are copied once
    if needed > SMALL_SEARCH_BYTES and needed > source.most_spare_bytes:
        raise BadInput(
            f"it cannot fit in memory: it needs about {needed / 1e9:.1f} GB, and {source.device} "
            f"has {max(source.most_spare_bytes, 0) / 1e9:.1f} GB beside the model. {advice}"
        )
