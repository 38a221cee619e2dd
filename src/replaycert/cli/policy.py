"""`policy try`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import click

from replaycert.cli import log_options
from replaycert.cli.log_options import PeriodOptions
from replaycert.cli.remote import is_given
from replaycert.errors import BadInput, EvidenceError
from replaycert.terminal import options
from replaycert.terminal.cell_options import CellOptions, reading_options
from replaycert.terminal.output import FAILED, SUCCESS, print_json
from replaycert.terminal.records import with_records

if TYPE_CHECKING:
    from replaycert.cli.policy_view import TrialReport
    from replaycert.rules.policy import Policy
    from replaycert.runtime.policy_trial import PolicyTrial

FOR_A_STORE = "key", "day", "since", "until"
FOR_PROMPTS = (
    *("columns", "answers_from", "template", "chat", "raw", "system", "tools"),
    *("chat_template_kwargs", "skip_unusable", "encoding", "seed", "protocol", "list_separator"),
)


@dataclass(frozen=True)
class ModelOptions:
    model: str
    revision: str | None
    device: str
    protocol: str

    @contextmanager
    def trial(self, draft: "Policy") -> "Iterator[PolicyTrial]":
        from replaycert.defaults import require_findable
        from replaycert.formats.protocol_file import load_protocol
        from replaycert.terminal.startup import import_engine

        protocol = load_protocol(self.protocol)
        require_findable(self.model)
        import_engine()
        from replaycert.runtime.policy_trial import open_trial

        with open_trial(draft, self.model, self.revision, self.device, protocol) as trial:
            yield trial


@dataclass(frozen=True)
class LogOptions:
    store: Path | None
    key: str | None
    when: PeriodOptions


@click.group()
def policy() -> None:
    """Try a policy before it goes live.

    \b
    Example:
      replaycert policy try draft.toml --store replaycert-store
    """


@policy.command("try")
@click.argument("policy_file", metavar="POLICY", type=options.FILE)
@click.option("--store", type=options.FOLDER, help="Try it on this store's or export's replies.")
@click.option("--key", help="The verifier key, or a file that holds it. An export needs it.")
@log_options.period
@click.option("--prompts", "file", type=options.FILE, help="One a line, or any file of cells.")
@click.option("--raw", is_flag=True, help="Do not send the prompts as chat messages.")
@reading_options
@click.option(
    "--top", type=click.IntRange(0), default=20, show_default=True, help="Entries to print."
)
@click.option(
    "--examples", type=click.IntRange(0), default=3, show_default=True, help="For each entry."
)
@options.model
@options.device
@options.protocol
@options.output
@with_records
def try_policy(
    policy_file: Path,
    log: LogOptions,
    prompts: CellOptions,
    raw: bool,
    top: int,
    examples: int,
    model: ModelOptions,
    as_json: bool,
) -> int:
    """Say what share of past replies, or of replies to some prompts, each entry would hit.

    Nothing is logged. A store needs no model, unless the policy has topics. There, --limit takes
    the newest replies.

    \b
    Example:
      replaycert policy try draft.toml --store replaycert-store --since 2026-03-01
      replaycert policy try draft.toml --prompts questions.txt
    """
    from replaycert.cli.policy_view import print_trial
    from replaycert.formats.policy_file import read_policy

    if (log.store is None) != is_given("file"):
        raise click.UsageError("Give either --store or --prompts.")
    _refuse_given(*((FOR_PROMPTS, "--prompts") if log.store else (FOR_A_STORE, "--store")))
    if raw and prompts.chat:
        raise click.UsageError("Give --chat or --raw, not both.")
    draft = read_policy(policy_file)
    if log.store:
        report = _over_log(draft, log.store, log, prompts.limit, model, examples)
    else:
        report = _over_prompts(draft, prompts, raw, model, examples)
    if as_json:
        print_json(report.to_dict())
    else:
        print_trial(report, top, examples)
    return FAILED if report.has_failures else SUCCESS


def _refuse_given(names: tuple[str, ...], source: str) -> None:
    for parameter in click.get_current_context().command.params:
        if parameter.name in names and is_given(parameter.name):
            raise click.UsageError(f"{parameter.opts[0]} goes with {source}.")


def _over_log(
    draft: "Policy",
    folder: Path,
    log: LogOptions,
    limit: int | None,
    model: ModelOptions,
    examples: int,
) -> "TrialReport":
    from replaycert.audit.checkpoint import Verifier
    from replaycert.cli.policy_view import TrialReport
    from replaycert.reading.past_replies import PastReplies
    from replaycert.reading.policy_hits import HitTally, flagged_by, found_in_past, untried_on_a_log
    from replaycert.terminal.progress import progress_bar
    from replaycert.verify.signed_log import open_log

    key, period = options.text_or_file(log.key), log.when.parse()
    tally, bans, damaged = HitTally(draft, examples), draft.rule.bans, []
    with ExitStack() as stack:
        advance = stack.enter_context(progress_bar("Reading the log"))
        opened = stack.enter_context(open_log(folder, Verifier.parse(key) if key else None))
        replies = PastReplies(opened, period, limit)
        if not replies:
            within = " in that period" if period.is_bounded else ""
            raise BadInput(f"{folder} holds no replies{within}. Try the policy with --prompts")
        trial = stack.enter_context(model.trial(draft)) if draft.topics else None
        for done, reply in enumerate(replies):
            if trial or done % 1000 == 0:
                advance(done, len(replies), "Trying")
            try:
                found = found_in_past(bans, replies, reply)
                cell = replies.subject_of(reply).cell if trial else None
            except EvidenceError:
                damaged.append(reply.run_id)
                continue
            if trial and cell:
                found += flagged_by(trial.topics_of(cell), cell)
            tally.add(reply.run_id, found)
    return TrialReport(draft.name, tally, untried=untried_on_a_log(draft), damaged=damaged)


def _over_prompts(
    draft: "Policy", prompts: CellOptions, raw: bool, model: ModelOptions, examples: int
) -> "TrialReport":
    from msgspec.structs import replace

    from replaycert.cli.policy_view import TrialReport, TriedPrompt
    from replaycert.reading.policy_hits import HitTally, flagged_by, found_in_reply
    from replaycert.terminal.progress import progress_bar

    cells = prompts.read(prompts_only=True)
    cells.require_usable(prompts.skip_unusable)
    tally, rows = HitTally(draft, examples), []
    with progress_bar(f"Loading {model.model}") as advance, model.trial(draft) as trial:
        if trial.can_chat and not raw:
            cells = cells.converted(lambda cell: replace(cell, chat=True))
        cells = cells.checked(trial.request)
        cells.require_usable(prompts.skip_unusable)
        for row, cell, tried in zip(cells.rows, cells.cells, trial.run(cells.cells), strict=True):
            found = found_in_reply(draft.rule.bans, tried.subject, tried.own)
            found += flagged_by(tried.topics, cell)
            tally.add(f"row {row}", found)
            rows.append(TriedPrompt.of(row, cell, tried, found))
            advance(len(rows), len(cells.cells), "Trying")
    return TrialReport(draft.name, tally, prompts=rows, skipped=len(cells.unusable))
