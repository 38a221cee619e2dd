"""A rule compiled for one tokenizer, by llguidance, which refuses what it cannot enforce."""

import json
import re
from functools import cached_property
from importlib.metadata import version
from itertools import chain

from llguidance import LLMatcher

from replaycert.errors import BadInput
from replaycert.model.masks.any_order import AnyOrder
from replaycert.model.masks.banned import BanMatcher
from replaycert.model.masks.call_grammars import CallGrammars
from replaycert.model.masks.key_states import KeyReading, KeyState
from replaycert.model.masks.lark import compiled, json_rule, literal
from replaycert.model.masks.listed_numbers import ListedNumbers
from replaycert.model.masks.loose_schema import (
    has_any,
    lists_large_numbers,
    loosened,
)
from replaycert.model.masks.reasoning_masks import ReasoningMasks
from replaycert.model.masks.stops import Stops
from replaycert.model.masks.token_bytes import Mask, TokenBytes
from replaycert.rules.form_scope import FormScope
from replaycert.rules.near_spellings import NearSpellings, near_spellings_of
from replaycert.rules.overruns import overrun
from replaycert.rules.rule import Rule
from replaycert.rules.schema_drafts import LENGTH_BOUNDS

MASKS = f"llguidance {version('llguidance')}"
GAP_BEFORE_AN_ANSWER = r"/[ \t\r\n]{1,16}/"
DEAD_END = "NoExtension"


class Grammar:
    def __init__(
        self,
        token_bytes: TokenBytes,
        rule: Rule,
        joiner: str,
        is_raw: bool,
        forces_joiner: bool = True,
        begun: str | None = None,
        form_scope: FormScope | None = None,
    ) -> None:
        self.token_bytes = token_bytes
        self.rule = rule
        self.joiner = joiner.encode()
        self.form_scope = form_scope = form_scope or FormScope(self.joiner)
        reasoning_tags, has_form = form_scope.reasoning_tags, rule.form is not None
        has_form = has_form or bool(rule.calls and rule.calls.required)
        self.reasoning_masks = (
            ReasoningMasks(token_bytes, reasoning_tags, has_form) if reasoning_tags else None
        )
        self.is_a_choice = rule.one_of is not None and not reasoning_tags
        """Whether the whole reply is one of some strings, which can be weighed at its start."""
        forced = joiner if forces_joiner and not form_scope.begun else ""
        self.forced_joiner = forced.encode()
        self.is_raw = is_raw
        """After a raw prompt a newline also ends the reply, once the rule accepts it."""
        self.is_free = rule.any_text and not forced
        """Nothing is forbidden, so no LLMatcher follows the reply, and no step needs a write."""
        self.banned = (
            BanMatcher(rule, self.joiner, begun, bool(reasoning_tags)) if rule.has_bans else None
        )
        self.begun = (begun or "").encode()
        """Under a ban, the text that the caller put in the assistant's mouth."""
        self.stops = Stops(token_bytes, rule.stop, form_scope) if rule.stop else None
        self.listed_numbers: ListedNumbers | None = None
        if rule.json_schema is not None and lists_large_numbers(rule.json_schema):
            self.listed_numbers = ListedNumbers(token_bytes, rule.json_schema)
        self.bounds_lengths = has_any(rule.json_schema or {}, LENGTH_BOUNDS)
        self.any_order: AnyOrder | None = None
        if rule.json_schema is not None:
            self.any_order = AnyOrder(token_bytes, loosened(rule.json_schema))
        if rule.calls and is_raw:
            raise BadInput("a rule's `calls` need a conversation, and not a raw prompt")
        if rule.calls and form_scope.begun:
            raise BadInput("no tool can be called once the assistant's message has begun its JSON")
        self.calls = CallGrammars(token_bytes, rule) if rule.calls else None
        self._start, cause = compiled(token_bytes, _lark(rule, forced, self.any_order, form_scope))
        if cause.startswith(DEAD_END):
            raise BadInput("no reply can keep this rule: it matches nothing that it allows")
        if cause:
            if "lookarounds" in cause:
                cause += ". It may hold no word boundary, and `^` or `$` only at its very ends"
            raise BadInput(f"the rule's `{rule.form}` cannot be enforced: {cause}")
        if form_scope.begun and self.any_order:
            self._go_on_from_begun(self.any_order)

    def _go_on_from_begun(self, order: AnyOrder) -> None:
        begun, usual_tokens = (
            _without_needless_escapes(self.form_scope.begun),
            self.token_bytes.usual_tokens,
        )
        whole = begun + self.joiner
        tokens = list(usual_tokens(whole))
        kept = self._start.validate_tokens(tokens)
        cause = None
        if kept < len(tokens):
            fit = b"".join(self.token_bytes.of[token] for token in tokens[:kept])
            cause = f"it does not fit past character {len(fit.decode(errors='ignore'))} of its JSON"
        elif KeyState(order, KeyReading("value", None)).after(whole) is None:
            cause = "it repeats a key, or has one too many or too few"
        elif refusal := overrun(self.rule.json_schema or {}, whole.decode()):
            cause = refusal.cause
        if cause:
            raise BadInput(
                f"the rule's `json_schema` cannot go on from the assistant's begun message: {cause}"
            )
        self._start.consume_tokens(list(usual_tokens(begun)))

    def ll_matcher(self) -> LLMatcher:
        return self._start.deep_copy()

    @cached_property
    def near_spellings(self) -> NearSpellings:
        return near_spellings_of(self.rule)

    @cached_property
    def banned_choices(self) -> set[bytes]:
        """The strings of `one_of` that a ban takes away, each after the joiner."""
        tail = self.banned.after(b"") if self.banned else None
        texts = (self.joiner + each.encode() for each in self.rule.choices)
        return {text for text in texts if tail and tail.match(text, ends=True)}

    @cached_property
    def enders(self) -> Mask:
        """Every token that may end a reply, whatever it has said."""
        lines = self.token_bytes.newlines.values() if self.is_raw else []
        return self.token_bytes.mask_of([*self.token_bytes.eos_ids, *chain.from_iterable(lines)])

    @cached_property
    def bare_enders(self) -> list[int]:
        """Those that add nothing to its text."""
        lines = self.token_bytes.newlines.get(b"", []) if self.is_raw else []
        return [*self.token_bytes.eos_ids, *lines]


def _lark(rule: Rule, joiner: str, any_order: AnyOrder | None, form_scope: FormScope) -> list[str]:
    before = literal(joiner) + " " if joiner else ""
    if form_scope.reasoning_tags and rule.form:
        before = f"{GAP_BEFORE_AN_ANSWER}? "
    if any_order is not None:
        body = json_rule(any_order.schema, rule.json_schema or {})
        return [f"start: {before}body", f"body: {body}"]
    if rule.one_of is not None:
        body = " | ".join(map(literal, rule.choices))
    elif rule.regex is None:
        body = "/(?s:.*)/"
    else:
        body = _regex(rule.regex)
    return ["start: REPLY", f"REPLY: {before}BODY", f"BODY: {body}"]


def _without_needless_escapes(text: bytes) -> bytes:
    """A caller may spell a character in a way that the masks do not offer the model."""

    def respelt(escape: re.Match[bytes]) -> bytes:
        character = json.loads(b'"%b"' % escape[0])
        return json.dumps(character, ensure_ascii=False)[1:-1].encode(errors="replace")

    return re.sub(rb"\\[\\/]|(?:\\u[0-9a-fA-F]{4})+", respelt, text)


def _regex(pattern: str) -> str:
    """As llguidance itself quotes one."""
    [grammar] = json.loads(LLMatcher.grammar_from_regex(pattern))["grammars"]
    return str(grammar["lark_grammar"]).removeprefix("start: ")
