"""The options that say which log is read, and which of its runs."""

from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import click

from replaycert.defaults import STORE, store_path
from replaycert.errors import BadInput
from replaycert.terminal import options

if TYPE_CHECKING:
    from replaycert.audit.period import Period
    from replaycert.audit.store import Store
    from replaycert.reading.evidence import Evidence
    from replaycert.reading.filters import Filters

source = options.together(
    click.option(
        "--store",
        metavar="STORE_OR_EXPORT",
        type=options.FOLDER,
        help=f"A store or an export.  [default: $REPLAYCERT_STORE, or ./{STORE}]",
    ),
    click.option("--key", help="The verifier key, or a file that holds it. An export needs it."),
)
period = options.together(
    click.option("--day", metavar="DATE", help="One day in UTC: 2026-03-14, today or yesterday."),
    click.option("--since", metavar="TIME", help="From this date or time, in UTC."),
    click.option("--until", metavar="TIME", help="Through this date, or before this time, in UTC."),
)
filters = options.together(
    period,
    click.option(
        "--status",
        "statuses",
        metavar="STATUS",
        multiple=True,
        help="committed, certified, abstained, rejected, failed_closed or open. Repeatable.",
    ),
    click.option("--id", "cell_id", metavar="ID", help="Only runs whose cell has this id."),
    click.option("--search", metavar="TEXT", help="Only runs whose prompt or reply holds this."),
    click.option("--policy", metavar="NAME", help="Only this policy, by its name or digest."),
    click.option("--token", metavar="NAME", help="Only runs that a token of this name asked for."),
    click.option("--study", metavar="STUDY_ID", help="Only this study, and its runs."),
    click.option("--steered", is_flag=True, help="Only runs that were steered."),
)


@dataclass(frozen=True)
class SourceOptions:
    store: Path | None
    key: str | None

    def open(self) -> "AbstractContextManager[Evidence]":
        from replaycert.reading.evidence import open_evidence

        return open_evidence(store_path(self.store), options.text_or_file(self.key))


@dataclass(frozen=True)
class PeriodOptions:
    day: str | None
    since: str | None
    until: str | None

    def parse(self) -> "Period":
        from replaycert.reading.filters import parse_period

        return parse_period(self.day, self.since, self.until)


@dataclass(frozen=True)
class FilterOptions:
    when: PeriodOptions
    statuses: tuple[str, ...]
    cell_id: str | None
    policy: str | None
    study: str | None
    steered: bool
    token: str | None
    search: str | None

    def parse(self) -> "Filters":
        from replaycert.reading.filters import Filters

        period = self.when.parse()
        return Filters.parse(
            period,
            self.statuses,
            self.cell_id,
            self.policy,
            self.study,
            self.steered,
            self.token,
            self.search,
        )


def open_store(store: Path | None) -> "closing[Store]":
    from replaycert.audit.store import DATABASE, Store
    from replaycert.verify.signed_log import is_export

    folder = store_path(store)
    if is_export(folder) and not (folder / DATABASE).exists():
        raise BadInput(f"{folder} is an export, and this needs the store that it was made from")
    return closing(Store(folder))
