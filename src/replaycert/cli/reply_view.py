"""A rule and its reply, for a person to read."""

from collections.abc import Sequence

from rich.text import Text

from replaycert.certs.outcome import SteeredStep
from replaycert.rules.rule import Rule
from replaycert.terminal.output import printable, printable_lines

OPENS, CLOSES = "«", "»"
STEPS_LISTED = 24
STRINGS_LISTED = 3
STRING_WIDTH = 40


def marked_reply(text: str, steered: Sequence[SteeredStep]) -> Text:
    """Each span of steered tokens stands in marks, which show without colour too."""
    marked, place = Text(style="bold"), 0
    for start, end in _spans(steered):
        marked.append(printable_lines(text[place:start]))
        marked.append(OPENS + printable_lines(text[start:end]) + CLOSES, "cyan")
        place = end
    return marked.append(printable_lines(text[place:]))


def steered_steps(steered: Sequence[SteeredStep], tokens: int) -> Text:
    lines = [f"{len(steered)} of {tokens} tokens, in {OPENS}{CLOSES}"]
    lines += map(_steered_step, steered[:STEPS_LISTED])
    if len(steered) > STEPS_LISTED:
        lines.append(f"and {len(steered) - STEPS_LISTED} more, which --json lists")
    return Text("\n".join(map(printable, lines)))


def brief_rule(rule: Rule) -> str:
    parts = []
    if rule.one_of is not None:
        parts.append(f"one_of {_some(rule.one_of)}")
    if rule.regex is not None:
        parts.append(f"regex {_shortened(rule.regex)}")
    if rule.json_schema is not None:
        parts.append("json_schema")
    if rule.calls:
        parts.append(f"calls {_some(list(rule.calls.tools))}")
    if rule.never:
        parts.append(f"never {_some(rule.never)}")
    if rule.never_words:
        parts.append(f"never_words {_some(rule.never_words)}")
    if rule.never_patterns:
        parts.append(f"never_patterns {_some(rule.never_patterns)}")
    if rule.allow:
        parts.append(f"allow {_some(rule.allow)}")
    if rule.stop:
        parts.append(f"stop {_some(rule.stop)}")
    return "; ".join(["any text", *parts] if rule.any_text else parts)


def _spans(steered: Sequence[SteeredStep]) -> list[tuple[int, int]]:
    """An end token, or the first part of a character, has no text to mark."""
    spans: list[tuple[int, int]] = []
    for step in steered:
        if spans and spans[-1][1] == step.start:
            spans[-1] = spans[-1][0], step.end
        elif step.start < step.end:
            spans.append((step.start, step.end))
    return spans


def _steered_step(step: SteeredStep) -> str:
    if step.token == step.instead:
        return f"step {step.step}: {step.token!r}, which already led"
    own = step.dropped[0] if step.dropped else step.instead
    push = f", a push of {step.push:.2f}" if step.push else ""
    return f"step {step.step}: {step.token!r} instead of {own!r}{push}"


def _some(strings: Sequence[str]) -> str:
    listed = ", ".join(repr(_shortened(each)) for each in strings[:STRINGS_LISTED])
    others = len(strings) - STRINGS_LISTED
    return f"{listed} and {others:,} more" if others > 0 else listed


def _shortened(text: str) -> str:
    return text if len(text) <= STRING_WIDTH else f"{text[: STRING_WIDTH - 3]}..."
