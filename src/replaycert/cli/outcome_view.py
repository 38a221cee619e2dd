"""An outcome, for a person to read."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

from replaycert.abi.abi import count_prompt_phases
from replaycert.abi.action import Action
from replaycert.certs.gates import Certificate, Judgement
from replaycert.certs.misses import AT_A_LIMIT
from replaycert.certs.outcome import Outcome
from replaycert.certs.utility import Utility
from replaycert.cli.reply_view import marked_reply, steered_steps
from replaycert.reading.wording import settings_of
from replaycert.terminal.output import (
    EXIT_CODES,
    FAILED,
    NEGATIVE,
    SUCCESS,
    printable,
    printable_lines,
)

COLOURS = {SUCCESS: "bold green", NEGATIVE: "bold yellow", FAILED: "bold red"}
LABEL_WIDTH = 20
NARROWEST_REPLY = 20
UNSTEERED_REPLY_TOKENS = 48


def print_outcome(
    outcome: Outcome, unsteered: str | None = None, was_streamed: bool = False
) -> None:
    console = Console(highlight=False, soft_wrap=True)
    headline = Text.assemble((outcome.status, COLOURS[EXIT_CODES[outcome.status]]))
    if outcome.reason:
        headline.append(printable(f" ({outcome.reason}): {outcome.detail}"))
    console.print(headline)
    if outcome.rule is None:
        for label, answer in _answers(outcome, unsteered).items():
            _print_fact(console, label, answer)
    else:
        for label, reply in _replies(outcome, unsteered, was_streamed).items():
            _print_lines(console, label, reply)
    for label, value in _facts(outcome).items():
        _print_fact(console, label, value)
    if outcome.certificate:
        console.print()
        if outcome.status == "abstained":
            console.print("The last proposal:")
        console.print(_gates(outcome.certificate, outcome), soft_wrap=False)
    if outcome.status == "certified" and not outcome.protocol.custom:
        console.print(f"\nTo release the text: replaycert commit {outcome.run_id}")


def _print_fact(console: Console, label: str, value: Text | str) -> None:
    console.print(Text.assemble((label.ljust(LABEL_WIDTH), "dim"), value))


def _print_lines(console: Console, label: str, text: Text) -> None:
    lines = text.wrap(console, max(console.width - LABEL_WIDTH, NARROWEST_REPLY))
    for number, line in enumerate(lines):
        line.rstrip()
        _print_fact(console, "" if number else label, line)


def _answers(outcome: Outcome, unsteered: str | None) -> dict[str, Text]:
    answers = {}
    if unsteered is not None:
        answers["without the action"] = Text(printable(unsteered.strip()))
    if outcome.text is not None:
        answers["with the action"] = said = Text(printable(outcome.text), "bold")
        caveat = Utility.kind_of(outcome.protocol).caveat
        if caveat:
            said.append(f"  ({caveat})", "not bold dim")
        if outcome.continuation:
            said.append(printable(outcome.continuation), "not bold")
            said.append(f"  (uncertified after {outcome.text!r})", "not bold dim")
    return answers


def _replies(outcome: Outcome, unsteered: str | None, was_streamed: bool) -> dict[str, Text]:
    """A reply that was streamed is shown again only to mark what was steered."""
    replies = {}
    if unsteered is not None:
        caveat = f"  (up to {UNSTEERED_REPLY_TOKENS} tokens)", "dim"
        replies["without the action"] = Text.assemble(printable_lines(unsteered.strip()), caveat)
    if outcome.reasoning and not was_streamed:
        replies["reasoning"] = Text(printable_lines(outcome.reasoning))
    if outcome.text is not None and outcome.steered:
        replies["with the action"] = marked_reply(outcome.text, outcome.steered)
        replies["steered"] = steered_steps(outcome.steered, len(outcome.reply_ids or ()))
    elif outcome.text is not None and not was_streamed:
        replies["reply"] = marked_reply(outcome.text, ())
    return replies


def _facts(outcome: Outcome) -> dict[str, str]:
    protocol, tier = outcome.protocol, outcome.tier
    finder = protocol.tiers[tier - 1].finder if 0 < tier <= len(protocol.tiers) else "no search"
    facts = {"tier": printable(f"{tier} ({finder})")}
    if outcome.action:
        facts["energy"] = _energy(outcome, outcome.action)
    if outcome.subject_token is not None:
        facts["subject"] = f"token {outcome.subject_token} of the prompt, counted from 0"
    utility = protocol.utility if outcome.rule is None else "rule"
    facts["protocol"] = printable(f"{protocol.name} ({utility})")
    if settings := settings_of(outcome.sampling):
        facts["sampling"] = settings
    facts["run"] = outcome.run_id
    return facts


def _energy(outcome: Outcome, action: Action) -> str:
    """Beside the tightest limit on all of it, and any other limit that it stands at."""
    caps = _energy_caps(outcome, action)
    tightest = min(caps, key=caps.__getitem__)
    line = f"{action.energy:.3g} of at most {caps[tightest]:g} ({tightest})"
    sizes = outcome.protocol.limits.sizes(action, _tokens(outcome), outcome.protocol.positions)
    reached = [
        f"{name} {cap:g}"
        for name, (size, cap) in sizes.items()
        if name != tightest and AT_A_LIMIT * cap <= size <= cap
    ]
    return f"{line}; at the limit {' and '.join(reached)}" if reached else line


def _tokens(outcome: Outcome) -> int:
    return outcome.certificate.tokens if outcome.certificate else 0


def _energy_caps(outcome: Outcome, action: Action) -> dict[str, float]:
    limits, rule = outcome.protocol.limits, outcome.rule
    if rule is not None:
        own = {} if rule.max_energy is None else {"max_energy": rule.max_energy}
        return {"reply_energy": limits.energy_of_reply(_tokens(outcome))} | own
    target_ids = outcome.candidate_ids[outcome.candidates.index(outcome.target)]
    to_answer = action.values[count_prompt_phases(outcome.protocol.positions) :]
    if not to_answer.size or (len(target_ids) == 1 and not to_answer.any()):
        return {"energy": limits.energy, "prompt_energy": limits.prompt_energy}
    return {"energy": limits.energy}


def _gates(certificate: Certificate, outcome: Outcome) -> Table:
    table = Table("gate", "FP32", "BF16", "needs", box=None, pad_edge=False)
    halves = certificate.fp32, certificate.bf16
    own = {each.name: f">= {each.threshold:g}" for half in halves for each in half.conditions}
    for gate in certificate.gates:
        cells = (_judged(half, gate) for half in halves)
        table.add_row(Text(gate), *cells, own.get(gate) or _needs(gate, outcome))
    return table


def _judged(judgement: Judgement, gate: str) -> Text:
    passed = judgement.gates.get(gate)
    if passed is None:
        return Text("n/a", "dim")
    value = {
        "permutation": judgement.permutation_shift,
        "margin": judgement.margin,
        "effect_peak": judgement.effect_lead,
        "emits": judgement.emits_lead,
        "obeys": judgement.emits_lead,
        **{each.name: each.lead for each in judgement.conditions},
    }.get(gate)
    figure = "" if value is None else f" {value:.2g}" if gate == "permutation" else f" {value:+.3f}"
    return Text.assemble(("pass", "green") if passed else ("MISS", "red"), figure)


def _needs(gate: str, outcome: Outcome) -> str:
    if gate == "push" and outcome.rule:
        return f"<= {outcome.rule.most_push:g}"
    threshold = getattr(outcome.protocol.gates, "margin" if gate == "obeys" else gate, None)
    if threshold is None:
        return ""
    if gate == "permutation":
        return f"<= {threshold:g}"
    return f">= {threshold:g}" if threshold else "> 0"
