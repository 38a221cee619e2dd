"""A run, a rule and a conversation in plain words, for a reader who does not know our terms."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import asdict

from replaycert.audit.checks import CHECKS
from replaycert.certs.cell import Cell
from replaycert.certs.chat import Message
from replaycert.certs.entries import Verdict
from replaycert.certs.reasons import SENTENCES
from replaycert.certs.sampling import Sampling
from replaycert.rules.rule import Rule
from replaycert.wire.v2 import MAX_RULE_STRINGS
from replaycert.wire.v3 import MAX_REPLY_TOKENS

STATUSES = {
    "committed": "reply released",
    "certified": "certified, not released",
    "abstained": "abstained",
    "rejected": "action rejected",
    "failed_closed": "failed closed",
    "open": "still open",
}
NOT_COMMITTED = {
    "certified": "A reply was certified and has not been committed, so it is not shown",
    "abstained": "The run abstained, and released none of the model's text",
    "rejected": "The action that the caller supplied was rejected, and nothing was released",
    "failed_closed": "The run failed closed, and released nothing",
}
AFTER_SEGMENTS = {
    "certified": "The rest was certified and has not been committed, so it is not shown",
    "abstained": "The run then abstained",
    "rejected": "The action that the caller supplied was then rejected",
    "failed_closed": "The run then failed closed",
}
PRESETS = {
    "email": "an e-mail address",
    "phone": "a phone number",
    "card": "a card number",
    "iban": "an IBAN",
    "url": "a URL",
}
REASONS = {
    **SENTENCES,
    **CHECKS,
    "exhausted": "it found no steering within the limits that gives what was asked",
}


class ShownTurn(NamedTuple):
    speaker: str
    text: str


def settings_of(sampling: Sampling | None) -> str:
    """Those that differ from greedy decoding's, with the seed. It is empty if none does."""
    if sampling is None or sampling.is_greedy:
        return ""
    usual = asdict(Sampling())
    given = asdict(sampling).items()
    return ", ".join(f"{name} {value}" for name, value in given if value != usual[name])


def turns_of(cell: Cell) -> list[ShownTurn]:
    """All that the model was given: tools, a template's settings, and then each message."""
    conversation = cell.conversation
    if conversation is None:
        return [ShownTurn("prompt", cell.prompt or "")]
    turns = [ShownTurn("tool offered", _json(tool)) for tool in conversation.tools]
    if conversation.template_kwargs:
        turns.append(ShownTurn("settings", _json(conversation.template_kwargs)))
    return turns + [ShownTurn(_speaker(each), _said(each)) for each in conversation.messages]


def demands_of(rule: Rule) -> list[str]:
    """Each follows "The reply must"."""
    demands = []
    if rule.one_of is not None:
        demands.append(f"be one of {_quoted(rule.one_of)}")
    if rule.regex is not None:
        demands.append(f"match the pattern {rule.regex}")
    if rule.json_schema is not None:
        demands.append(f"be JSON that fits the schema {_json(rule.json_schema)}")
    if rule.calls:
        lead = "call" if rule.calls.required else "call, if it calls any tool,"
        demands.append(f"{lead} only {_quoted(list(rule.calls.tools))}, each by its schema")
    if rule.never:
        demands.append(f"never hold {_bans(rule.never)}, in any letter case")
    if rule.never_words:
        demands.append(f"never use as a word {_bans(rule.never_words)}, in any letter case")
    if rule.never_patterns:
        named = [PRESETS.get(each) or f"a match of {_json(each)}" for each in rule.never_patterns]
        demands.append(f"never hold {' or '.join(named)}")
    if rule.allow:
        demands.append(f"keep its bans everywhere but inside {_quoted(rule.allow)}")
    if rule.stop:
        demands.append(f"{'not hold' if rule.form else 'end before'} {_quoted(rule.stop)}")
    is_limited = rule.max_tokens < MAX_REPLY_TOKENS
    demands.append(f"take at most {rule.max_tokens:,} tokens" if is_limited else "fit the context")
    if rule.max_energy is not None:
        demands.append(f"need an energy of at most {rule.max_energy:g}")
    if rule.max_push is not None:
        demands.append(f"need a push of at most {rule.max_push:g} at any step")
    return demands


def why_not_committed(verdict: Verdict | None, has_segments: bool) -> str:
    """It gives the reason alone: a run's fuller account quotes text that was never released."""
    if verdict is None:
        return "The run has not ended."
    said = (AFTER_SEGMENTS if has_segments else NOT_COMMITTED)[verdict.status]
    if verdict.status == "certified" or verdict.reason is None:
        return f"{said}."
    return f"{said}: {REASONS.get(verdict.reason, verdict.reason)}."


def standard_of(status: str, needs: str) -> str:
    """What a study is held to. The plan of one that tests nothing has no `needs`."""
    if status == "measured" or not needs:
        return "It measures, and tests nothing"
    return f"Pass needs {needs}"


def _speaker(message: Message) -> str:
    names = [name for name in (message.name, message.tool_call_id) if name]
    return f"{message.role} ({', '.join(names)})" if names else message.role


def _said(message: Message) -> str:
    lines = [message.text] if message.text else []
    for call in message.tool_calls or ():
        given = call.function.arguments
        arguments = given if isinstance(given, str) else _json(given)
        lines.append(
            f"calls {call.function.name}({arguments})" + (f" as {call.id}" if call.id else "")
        )
    return "\n".join(lines)


def _quoted(strings: Sequence[str]) -> str:
    return " or ".join(map(_json, strings))


def _bans(strings: Sequence[str]) -> str:
    more = len(strings) - MAX_RULE_STRINGS
    return _quoted(strings[:MAX_RULE_STRINGS]) + (f" or {more:,} more" if more > 0 else "")


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
