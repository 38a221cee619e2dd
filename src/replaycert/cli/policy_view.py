"""What `policy try` found, as JSON and for a person to read."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import click
import msgspec

from replaycert.certs.cell import Cell
from replaycert.reading.policy_hits import EntryHits, Hit, HitExample, HitTally
from replaycert.terminal.output import printable

if TYPE_CHECKING:
    from replaycert.runtime.policy_trial import PromptResult

FATES = "kept", "steered", "withheld"
ENTRY_WIDTH, TEXT_WIDTH = 60, 300


class TriedPrompt(msgspec.Struct, kw_only=True):
    row: int
    prompt: str
    unsteered: str
    """What the model says without the policy's rule."""
    hits: list[dict[str, str]]
    outcome: str
    status: str
    reason: str | None
    text: str | None
    """The reply under the policy, unless it is withheld."""

    @classmethod
    def of(cls, row: int, cell: Cell, tried: "PromptResult", found: Sequence[Hit]) -> "TriedPrompt":
        names, outcome = dict.fromkeys((each.key, each.entry) for each in found), tried.outcome
        return cls(
            row=row,
            prompt=cell.prompt_text,
            unsteered=tried.own,
            hits=[{"key": key, "entry": entry} for key, entry in names],
            outcome=tried.fate,
            status=outcome.status,
            reason=outcome.reason if outcome.text is None else None,
            text=outcome.text,
        )


class TrialReport(NamedTuple):
    policy: str
    tally: HitTally
    untried: Sequence[str] = ()
    damaged: Sequence[str] = ()
    """The runs whose reply could not be read."""
    prompts: Sequence[TriedPrompt] = ()
    skipped: int = 0
    """Rows that could not be used."""

    @property
    def has_failures(self) -> bool:
        return bool(self.damaged) or any(each.status == "failed_closed" for each in self.prompts)

    @property
    def outcomes(self) -> dict[str, int]:
        counts = Counter(each.outcome for each in self.prompts)
        return {fate: counts[fate] for fate in FATES}

    def share(self, count: int) -> float:
        return count / max(self.tally.total, 1)

    def to_dict(self) -> dict[str, Any]:
        tally = self.tally
        entries = msgspec.to_builtins(tally.entries())
        document = {
            "policy": self.policy,
            "total": tally.total,
            "hits": tally.hits,
            "share": self.share(tally.hits),
            "entries": [each | {"share": self.share(each["hits"])} for each in entries],
            "idle_strings": tally.idle_strings(),
        }
        if not self.prompts:
            return document | {"untried": self.untried, "damaged": self.damaged}
        prompts = msgspec.to_builtins(self.prompts)
        return document | {"outcomes": self.outcomes, "skipped": self.skipped, "prompts": prompts}


def print_trial(report: TrialReport, top: int, examples: int) -> None:
    tally, entries = report.tally, report.tally.entries()
    what = "unsteered replies" if report.prompts else "past replies"
    click.secho(
        f"The policy {printable(report.policy)} would hit {tally.hits:,} of {tally.total:,} "
        f"{what} ({_percent(report.share(tally.hits))})",
        bold=True,
    )
    for entry in entries[:top]:
        _print_entry(entry, report.share(entry.hits))
    click.echo()
    if len(entries) > top:
        click.echo(f"{len(entries) - top:,} more entries are listed by --top or --json.")
    if tally.idle_strings():
        click.echo(f"{tally.idle_strings():,} banned string(s) hit nothing.")
    if report.prompts:
        _print_outcomes(report, examples)
    for caveat in _caveats(report):
        click.secho(f"! {caveat}", fg="yellow")


def _print_entry(entry: EntryHits, share: float) -> None:
    name = click.style(_brief(entry.entry, ENTRY_WIDTH), bold=True)
    click.echo(f"\n{_percent(share):>7} {entry.hits:>7,}  {entry.key}: {name}")
    for example in entry.examples:
        click.echo(f"{'':8}{_in_place(example)}")


def _in_place(example: HitExample) -> str:
    part = "" if example.part == "reply" else f" ({example.part})"
    source = example.source if example.source.startswith("row") else example.source[:8]
    match = click.style(f"[[{printable(example.match)}]]", fg="red")
    label = click.style(f"{printable(source)}{part}", dim=True)
    return f"{label}  {printable(example.before)}{match}{printable(example.after)}"


def _print_outcomes(report: TrialReport, examples: int) -> None:
    counts = (f"{n:,} {fate} ({_percent(report.share(n))})" for fate, n in report.outcomes.items())
    click.secho(f"Under the policy: {', '.join(counts)}", bold=True)
    for fate in FATES[1:]:
        for each in [each for each in report.prompts if each.outcome == fate][:examples]:
            click.echo(f"\nrow {each.row}, {fate}" + (f" ({each.reason})" if each.reason else ""))
            click.echo(f"  prompt     {_brief(each.prompt, TEXT_WIDTH)}")
            start = _parting(each.unsteered, each.text)
            click.echo(f"  unsteered  {_brief(each.unsteered, TEXT_WIDTH, start)}")
            if each.text is not None:
                click.echo(f"  steered    {_brief(each.text, TEXT_WIDTH, start)}")


def _parting(own: str, steered: str | None) -> int:
    """Where to begin showing two replies, so that their first difference is in view."""
    pairs = enumerate(zip(own, steered or "", strict=False))
    first = next((place for place, (one, other) in pairs if one != other), 0)
    return max(first - TEXT_WIDTH // 2, 0)


def _caveats(report: TrialReport) -> list[str]:
    caveats = []
    if report.untried:
        keys = ", ".join(f"`{key}`" for key in report.untried)
        caveats.append(f"Past replies cannot show the effect of {keys}. Use --prompts for that")
    if report.damaged:
        caveats.append(
            f"{len(report.damaged):,} damaged run(s), such as {printable(report.damaged[0])}, "
            "are left out. Run `replaycert verify`"
        )
    if report.skipped:
        caveats.append(f"{report.skipped:,} unusable row(s) are left out")
    failed = [each.row for each in report.prompts if each.status == "failed_closed"]
    if failed:
        caveats.append(f"{len(failed):,} run(s), such as that of row {failed[0]}, failed closed")
    return caveats


def _percent(share: float) -> str:
    return "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}"


def _brief(text: str, width: int, start: int = 0) -> str:
    shown = printable(text[start : start + width])
    return ("..." if start else "") + shown + ("..." if len(text) > start + width else "")
