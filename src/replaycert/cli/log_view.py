"""A list of runs, one run and one study, for a person to read."""

from collections import Counter
from collections.abc import Sequence

import click

from replaycert.cli.reply_view import brief_rule, marked_reply
from replaycert.reading.assurance import Assurance
from replaycert.reading.audited_run import AuditedRun, ListedRun
from replaycert.reading.filters import Filters
from replaycert.reading.listing import RunList, Unverified
from replaycert.reading.selection import Totals
from replaycert.reading.studies import ListedStudy
from replaycert.reading.wording import demands_of, standard_of, turns_of
from replaycert.rules.policy import Policy
from replaycert.terminal.output import print_facts, printable

PROMPT_WIDTH = 48
REPLY_WIDTH = 160
LONGEST_SPEAKER = 24

FactRows = list[tuple[str, str]]


def print_list(found: RunList, filters: Filters) -> None:
    """The summary goes to standard error, so that a pipe gets the list alone."""
    for study in found.studies:
        line = f"{study.study_id}  {study.time}  study: {study.kind} of {study.cells:,} cells"
        click.echo(printable(f"{line}, {_verdict(study)}"))
    for run in found.runs:
        click.echo(printable(_line(run)))
        text = run.partial_text if run.text is None else run.text
        if filters.steered and text is not None:
            reply = marked_reply(text, run.steered or ()).plain
            cut = reply if len(reply) <= REPLY_WIDTH else f"{reply[: REPLY_WIDTH - 3]}..."
            click.echo(printable(f"    {cut}"))
    facts = [("runs that", ", and ".join(filters.in_words()))] if filters.in_words() else []
    facts += _totals(found.totals)
    if filters.policy is not None and not found.totals.runs:
        facts.append(("", "--policy takes a name or a digest, as `verify` lists them"))
    shown = len(found.runs) + len(found.unverified)
    if shown < found.totals.runs:
        facts.append(("listed", f"{len(found.runs):,} of them; --limit N or --all lists more"))
    click.echo(err=True)
    print_facts(*facts, *_assurance(found.verified), *_failures(found.unverified), err=True)


def print_failures(unverified: Sequence[Unverified]) -> None:
    if unverified:
        print_facts(*_failures(unverified), err=True)


def print_run(audited: AuditedRun, assurance: Assurance) -> None:
    from replaycert.cli.outcome_view import print_outcome

    run, outcome = audited.listed(), audited.outcome
    facts = _asked(audited)
    facts += [("started", run.time), ("model", run.model.name)]
    if run.token:
        facts.append(("token", run.token))
    if run.study:
        facts.append(("study", run.study))
    facts.append(("entries", ", ".join(map(str, audited.positions))))
    for trial in audited.run.summaries:
        result = f"missed {trial.failed}" if trial.failed else "passed"
        facts.append((f"tier {trial.tier}", f"{trial.source}: {result}"))
    print_facts(*facts, *_as_it_went(audited), *_assurance(assurance))
    click.echo()
    if outcome:
        print_outcome(outcome)
    elif run.status == "open":
        click.echo("open: the run has no verdict yet")
    else:
        click.echo(printable(f"{_status(run)}  {_push(run)}".strip()))


def print_study(study: ListedStudy, assurance: Assurance) -> None:
    facts = [
        ("study", f"{study.study_id}: {study.kind}"),
        ("sealed", f"{study.time}, with {study.cells:,} cells"),
        ("model", study.model),
        ("test", "(withheld)" if study.needs is None else standard_of(study.status, study.needs)),
        ("verdict", f"{_verdict(study)}, {'recomputed' if study.recomputed else 'as signed'}"),
    ]
    if study.runs:
        facts.append(
            ("runs", f"{study.runs:,}; `log list --study {study.study_id[:8]}` lists them")
        )
    print_facts(*facts, *_assurance(assurance))


def _line(run: ListedRun) -> str:
    prompt = run.prompt or ""
    if len(prompt) > PROMPT_WIDTH:
        prompt = f"...{prompt[3 - PROMPT_WIDTH :]}"
    asked = f"{prompt} -> {brief_rule(run.rule) if run.rule else run.target}"
    said = _why_no_text(run.erased) if run.withheld else asked
    whose = f"[{run.token}] " if run.token else ""
    return f"{run.run_id}  {run.time}  {_status(run):<22} {_push(run):<26} {whose}{said}"


def _why_no_text(is_erased: bool) -> str:
    return "(erased)" if is_erased else "(text withheld)"


def _status(run: ListedRun) -> str:
    status = run.status + (f" ({run.reason})" if run.reason else "")
    return f"{status}, partly released" if _is_partial(run) else status


def _is_partial(run: ListedRun) -> bool:
    return run.segments > 0 and run.status != "committed"


def _as_it_went(audited: AuditedRun) -> FactRows:
    """What a rule's reply was admitted and released in."""
    run, facts = audited.listed(), []
    tiers = Counter(admission.tier for admission in audited.admissions or ())
    if tiers:
        counts = ", ".join(f"{count:,} at tier {tier}" for tier, count in sorted(tiers.items()))
        facts.append(("admitted", f"proposals that took the reply past a miss: {counts}"))
    if run.segments:
        rest = "the rest was not" if _is_partial(run) else "its commit released the whole"
        facts.append(("segments", f"{run.segments:,} certified and released, and {rest}"))
    if run.partial_text is not None:
        lines = marked_reply(run.partial_text, run.steered or ()).plain.split("\n")
        facts += [("" if number else "released", line) for number, line in enumerate(lines)]
    return facts


def _push(run: ListedRun) -> str:
    if not run.energy:
        return ""
    steps = run.steered_steps
    tokens = "" if steps is None else f", {steps} token{'' if steps == 1 else 's'}"
    return f"energy {run.energy:.3g}{tokens}"


def _verdict(study: ListedStudy) -> str:
    return study.status + (f" ({', '.join(study.reasons)})" if study.reasons else "")


def _asked(audited: AuditedRun) -> FactRows:
    cell, policy, terms = audited.cell, audited.policy, audited.terms.policy
    facts: FactRows = []
    if cell is None:
        facts.append(("prompt", _why_no_text(audited.is_erased)))
    else:
        if cell.id is not None:
            facts.append(("id", str(cell.id)))
        for speaker, text in turns_of(cell):
            # A role is the caller's text too, and must not pass for one of our labels.
            label = f"{printable(speaker)}:" if cell.conversation else speaker
            lines = text.split("\n")
            if len(label) > LONGEST_SPEAKER:
                label, lines = "message:", [label, *lines]
            facts += [(label if number == 0 else "", line) for number, line in enumerate(lines)]
        facts.append(
            ("rule", brief_rule(cell.rule)) if cell.rule else ("target", cell.stripped_target)
        )
    if terms:
        facts.append(("policy", f"{terms.name} {terms.digest.hex()[:16]}"))
    if policy:
        facts.append(("", f"every reply must {'; '.join(demands_of(policy.rule))}"))
        if policy.append:
            follows = "after any text but a form or a call, and not the model's"
            facts.append(("append", f"{follows}: {policy.append.strip()}"))
        facts += [("topic", each) for each in _topic_scores(audited, policy)]
        fallback = audited.run.fallback
        if fallback:
            facts.append(("fallback", f"the operator's text, not the model's: {fallback}"))
    return facts


def _topic_scores(audited: AuditedRun, policy: Policy) -> list[str]:
    screened = audited.run.screened
    scored = zip(policy.topics, screened.fp32, screened.bf16, strict=False) if screened else ()
    return [
        f"{topic.name}: {max(scores):.2f}, flagged above {topic.head.threshold:.2f}"
        for topic, *scores in scored
    ]


def _totals(totals: Totals) -> FactRows:
    statuses = ", ".join(f"{runs:,} {status}" for status, runs in totals.statuses.items())
    steered = f"{totals.steered:,}"
    if totals.steered:
        mean, most = totals.energy / totals.steered, totals.most_energy
        steered += f", with energy {mean:.3g} on average, {most:.3g} at most"
        steered += f" and {totals.energy:,.3f} in all"
    return [("total", f"{totals.runs:,}" + (statuses and f": {statuses}")), ("steered", steered)]


def _assurance(assurance: Assurance) -> FactRows:
    facts = [("verified", what) for what in assurance.checked]
    return facts + [("not checked", what) for what in assurance.not_checked]


def _failures(unverified: Sequence[Unverified]) -> FactRows:
    return [("NOT VERIFIED", f"{each.id}: {each.error}") for each in unverified]
