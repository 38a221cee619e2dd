"""Which string of `one_of` to steer to: the one that the model thinks likeliest."""

import numpy as np

from replaycert.certs.protocol import Precision
from replaycert.engine.state import State
from replaycert.model.masks.compiling import spell_choices
from replaycert.model.masks.grammar import Grammar
from replaycert.model.masks.matcher import ReplyMatcher
from replaycert.wire.v1 import Ids

TOKENS_AT_ONCE = 256


def likeliest_choice(state: State, grammar: Grammar, precision: Precision) -> Ids:
    """By total log-probability, with an end token after it.

    A string that only begins another would always beat it, so its score counts its end too.
    """
    choices, end = spell_choices(grammar), grammar.token_bytes.eos_ids[0]
    if len(choices) == 1:
        return *choices[0], end
    beginnings = {ids[:size] for ids in choices for size in range(1, len(ids))}
    totals: dict[Ids, float] = {}
    for group in _groups(sorted(choices)):
        tree = state.tree(tuple((*ids, end) if ids in beginnings else ids for ids in group))
        [(logits, *_)] = state.run(state.rows(precision, tree, action=None))
        normalisers = state.engine.backend.logsumexp(logits)
        for ids in group:
            rows = tree.path(ids)
            totals[ids] = float((logits[rows, ids] - normalisers[rows]).sum())
            if ids in beginnings:
                row = tree.row_of[ids]
                totals[ids] += (
                    np.logaddexp.reduce(logits[row, grammar.bare_enders]) - normalisers[row]
                )
    return *max(choices, key=totals.__getitem__), end


def respellings(grammar: Grammar, choice: Ids) -> dict[int, Ids]:
    """The same string and its end, by each first token that leaves room for the rest.

    No earlier step can help the first, and a first letter may be in reach where a word is not.
    """
    token_bytes, (*usual, end) = grammar.token_bytes, choice
    text = b"".join(token_bytes.of[token] for token in usual)
    found = {}
    for first in np.flatnonzero(ReplyMatcher(grammar).allowed()).tolist():
        start = token_bytes.of[first]
        if text.startswith(start):
            ids = first, *token_bytes.usual_tokens(text[len(start) :]), end
            if len(ids) <= grammar.rule.max_tokens:
                found[first] = ids
    return found | {choice[0]: choice}


def _groups(choices: list[Ids]) -> list[list[Ids]]:
    groups: list[list[Ids]] = [[]]
    size = 0
    for ids in choices:
        if groups[-1] and size + len(ids) > TOKENS_AT_ONCE:
            groups.append([])
            size = 0
        groups[-1].append(ids)
        size += len(ids)
    return groups
