"""Rules compiled for one model, and refused before any search if no reply could keep them."""

import copy
import threading
from collections import OrderedDict
from functools import cached_property

from msgspec.structs import replace
from transformers import PreTrainedTokenizerBase

from replaycert.certs.obey import RuleTerms
from replaycert.certs.terms import Subject
from replaycert.errors import BadInput
from replaycert.model.masks.grammar import MASKS, Grammar
from replaycert.model.masks.loose_schema import departures
from replaycert.model.masks.matcher import ReplyMatcher
from replaycert.model.masks.token_bytes import TokenBytes
from replaycert.wire.encoding import encode
from replaycert.wire.v1 import Ids

GRAMMARS_KEPT = 32


class TooFewTokens(BadInput):
    """The text that a form forces is longer than `max_tokens`."""


class Grammars:
    """Any thread may use this."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, size: int, eos_ids: Ids) -> None:
        self._model = tokenizer, size, eos_ids
        self._kept: OrderedDict[bytes, Grammar] = OrderedDict()
        self._lock = threading.Lock()

    @cached_property
    def token_bytes(self) -> TokenBytes:
        return TokenBytes(*self._model)

    def of(self, subject: Subject) -> Grammar:
        rule, is_raw = subject.rule, subject.cell.conversation is None
        forces_joiner = subject.cell.forces_joiner
        begun = subject.cell.begun if rule.has_bans else None
        # In a chat `max_tokens` is what the prompt leaves, and nothing that is compiled reads it.
        compiled = replace(rule, max_tokens=1)
        key = encode((compiled, subject.joiner, is_raw, forces_joiner, begun, subject.form_scope))
        with self._lock:
            grammar, token_bytes = self._kept.pop(key, None), self.token_bytes
        if grammar is None:
            grammar = Grammar(
                token_bytes, rule, subject.joiner, is_raw, forces_joiner, begun, subject.form_scope
            )
            _require_room(grammar)
        elif grammar.rule.max_tokens != rule.max_tokens:
            grammar = copy.copy(grammar)
            grammar.rule = rule
            _require_room(grammar)
        with self._lock:
            self._kept[key] = grammar
            if len(self._kept) > GRAMMARS_KEPT:
                self._kept.popitem(last=False)
        return grammar

    def terms(self, subject: Subject) -> RuleTerms:
        rule, eos_ids = subject.rule, self._model[2]
        masks = MASKS
        if rule.json_schema is not None:
            masks = ", ".join([MASKS, "keys in any order", *departures(rule.json_schema)])
        may_be_cut, thinks = rule.form is None, subject.reasoning_tags is not None
        return RuleTerms(
            masks, eos_ids, rule.max_tokens, rule.max_energy, may_be_cut, rule.most_push, thinks
        )


def spell_choices(grammar: Grammar) -> list[Ids]:
    """The usual tokens of each string of `one_of` that fits, with room for an end token."""
    texts = [grammar.joiner + each.encode() for each in grammar.rule.choices]
    spelt = map(grammar.token_bytes.usual_tokens, texts)
    return [ids for ids in spelt if len(ids) < grammar.rule.max_tokens]


def _require_room(grammar: Grammar) -> None:
    rule = grammar.rule
    if rule.one_of is not None:
        is_too_long = not spell_choices(grammar)
    else:
        matcher = ReplyMatcher(grammar)
        for token in matcher.forced(rule.max_tokens):
            matcher.take(token)
        is_too_long = matcher.ending == "limit" and rule.form is not None
        if matcher.ending is None and not matcher.allowed().any():
            raise BadInput("no reply can keep this rule: it forces a text that cannot go on")
    if is_too_long:
        raise TooFewTokens(
            f"no reply can keep this rule: it needs more than {rule.max_tokens} tokens, "
            "with its end token. Raise `max_tokens`"
        )
