"""An outcome, for a person to read."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

from replaycert.certs.gates import GATES, Certificate, Gate, Judgement
from replaycert.certs.outcome import Outcome
from replaycert.certs.protocol import Protocol
from replaycert.certs.utility import Utility
from replaycert.terminal.output import EXIT_CODES, FAILED, NEGATIVE, SUCCESS, printable

COLOURS = {SUCCESS: "bold green", NEGATIVE: "bold yellow", FAILED: "bold red"}


def print_outcome(outcome: Outcome, unsteered: str | None = None) -> None:
    console = Console(highlight=False, soft_wrap=True)
    headline = Text.assemble((outcome.status, COLOURS[EXIT_CODES[outcome.status]]))
    if outcome.reason:
        headline.append(printable(f" ({outcome.reason}): {outcome.detail}"))
    console.print(headline)
    for label, value in _facts(outcome, unsteered).items():
        console.print(Text.assemble((f"{label:<20}", "dim"), value))
    if outcome.certificate:
        console.print()
        if outcome.status == "abstained":
            console.print("The last proposal:")
        console.print(_gates(outcome.certificate, outcome.protocol), soft_wrap=False)
    if outcome.status == "certified":
        console.print(f"\nTo release the text: replaycert commit {outcome.run_id}")


def _facts(outcome: Outcome, unsteered: str | None) -> dict[str, Text | str]:
    facts: dict[str, Text | str] = {}
    if unsteered is not None:
        facts["without the action"] = printable(unsteered.strip())
    if outcome.text is not None:
        facts["with the action"] = said = Text(printable(outcome.text), "bold")
        caveat = Utility.kind_of(outcome.protocol).caveat
        if caveat:
            said.append(f"  ({caveat})", "not bold dim")
        if outcome.continuation:
            said.append(printable(outcome.continuation), "not bold")
            said.append(f"  (uncertified after {outcome.text!r})", "not bold dim")
    protocol, tier = outcome.protocol, outcome.tier
    finder = protocol.tiers[tier - 1].finder if 0 < tier <= len(protocol.tiers) else "no search"
    facts["tier"] = printable(f"{tier} ({finder})")
    if outcome.action:
        facts["energy"] = f"{outcome.action.energy:.3g} of at most {protocol.limits.energy:g}"
    facts["protocol"] = printable(f"{protocol.name} ({protocol.utility})")
    facts["run"] = outcome.run_id
    return facts


def _gates(certificate: Certificate, protocol: Protocol) -> Table:
    table = Table("gate", "FP32", "BF16", "needs", box=None, pad_edge=False)
    for gate in GATES:
        cells = (_judged(half, gate) for half in (certificate.fp32, certificate.bf16))
        table.add_row(gate, *cells, _needs(gate, protocol))
    return table


def _judged(judgement: Judgement, gate: Gate) -> Text:
    passed = judgement.gates[gate]
    if passed is None:
        return Text("n/a", "dim")
    value = {
        "permutation": judgement.permutation_shift,
        "margin": judgement.margin,
        "effect_peak": judgement.effect_lead,
        "emits": judgement.emits_lead,
    }.get(gate)
    figure = "" if value is None else f" {value:.2g}" if gate == "permutation" else f" {value:+.3f}"
    return Text.assemble(("pass", "green") if passed else ("MISS", "red"), figure)


def _needs(gate: Gate, protocol: Protocol) -> str:
    threshold = getattr(protocol.gates, gate, None)
    if threshold is None:
        return ""
    if gate == "permutation":
        return f"<= {threshold:g}"
    return f">= {threshold:g}" if threshold else "> 0"
