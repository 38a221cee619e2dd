"""Which runs a reader asks for. Every time is in UTC, unless it states its own offset."""

import re
from collections.abc import Sequence
from datetime import UTC, date, datetime, timedelta

import msgspec

from replaycert.audit.period import Period
from replaycert.audit.run_index import RunStatus
from replaycert.audit.stored_run import SHORTEST_PREFIX
from replaycert.errors import BadInput
from replaycert.wire.encoding import Record

STATUSES = "committed", "certified", "abstained", "rejected", "failed_closed", "open"
DAYS_AGO = {"today": 0, "yesterday": 1}
DAY = 86_400_000
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
LATEST_TIME = 2**47
MAX_CHARACTERS = 1000


class Filters(Record, frozen=True, kw_only=True):
    """A run must pass all of them."""

    period: Period = Period()
    """In which the run started."""
    statuses: tuple[RunStatus, ...] = ()
    cell_id: str | None = None
    policy: str | None = None
    """Its name, or the beginning of its digest."""
    study: str | None = None
    """The beginning of its id."""
    steered: bool = False
    token: str | None = None
    """The name of the token that asked. Several may have had it in turn."""
    token_id: str | None = None
    """For a reader who may see one token's runs, and nothing else of the log."""
    search: str | None = None
    """Text that its prompt or its reply holds, in any case."""

    @classmethod
    def parse(
        cls,
        period: Period,
        statuses: Sequence[str] = (),
        cell_id: str | None = None,
        policy: str | None = None,
        study: str | None = None,
        steered: bool = False,
        token: str | None = None,
        search: str | None = None,
    ) -> "Filters":
        for status in statuses:
            if status not in STATUSES:
                raise BadInput(f"a status is one of {', '.join(STATUSES)}, not {status[:40]!r}")
        if search == "":
            raise BadInput("`search` needs some text to look for")
        texts = {"id": cell_id, "policy": policy, "token": token, "search": search}
        for name, text in texts.items():
            if text is not None and not _is_storable(text):
                raise BadInput(f"`{name}` is UTF-8 text of {MAX_CHARACTERS:,} characters at most")
        if study is not None and not is_prefix(study):
            raise BadInput(
                f"a study is named by {SHORTEST_PREFIX} or more hexadecimal digits of its id, "
                f"not by {study[:40]!r}"
            )
        return cls(
            period=period,
            statuses=msgspec.convert(list(dict.fromkeys(statuses)), tuple[RunStatus, ...]),
            cell_id=cell_id,
            policy=policy,
            study=study and study.lower(),
            steered=steered,
            token=token,
            search=search,
        )

    @property
    def needs_text(self) -> bool:
        """Whether it asks for something that a redacted export or an erased run lacks."""
        return self.cell_id is not None or self.search is not None

    @property
    def is_about_runs(self) -> bool:
        """Whether it asks for something that no study has."""
        has_name = self.policy is not None or self.token is not None
        return has_name or self.needs_text or bool(self.statuses) or self.steered

    def in_words(self) -> list[str]:
        """Each condition, to follow "runs that"."""
        said = []
        if self.period.is_bounded:
            said.append(f"started {self.period}")
        if self.steered:
            said.append("were steered")
        if self.statuses:
            said.append(f"are {' or '.join(self.statuses)}")
        if self.cell_id is not None:
            said.append(f"have the id {self.cell_id!r}")
        if self.search is not None:
            said.append(f"hold the text {self.search!r}")
        if self.policy is not None:
            said.append(f"are bound to the policy {self.policy!r}")
        if self.token is not None:
            said.append(f"came from the token {self.token!r}")
        if self.study is not None:
            said.append(f"belong to the study {self.study}")
        return said


def parse_period(day: str | None, since: str | None, until: str | None) -> Period:
    """A date stands for its whole day: `since` takes the day's beginning, and `until` its end."""
    if day is not None:
        if since is not None or until is not None:
            raise BadInput("`day` is a whole period, so give it without `since` and `until`")
        if _date(day) is None:
            raise BadInput(f"`day` is a date like 2026-03-14, today or yesterday, not {day[:40]!r}")
        since = until = day
    first = None if since is None else _time("since", since, into_day=0)
    end = None if until is None else _time("until", until, into_day=DAY)
    if first is not None and end is not None and end <= first:
        raise BadInput("the period is empty: `until` must come after `since`")
    return Period(first, end)


def is_prefix(text: str) -> bool:
    return re.fullmatch(f"[0-9a-fA-F]{{{SHORTEST_PREFIX},64}}", text) is not None


def _time(name: str, text: str, into_day: int) -> int:
    day = _date(text)
    try:
        moment = datetime.fromisoformat(day.isoformat() if day else text)
    except ValueError as error:
        raise BadInput(
            f"`{name}` is a date like 2026-03-14 or a time like 2026-03-14T09:30, not {text[:40]!r}"
        ) from error
    time = (moment.replace(tzinfo=moment.tzinfo or UTC) - EPOCH) // timedelta(milliseconds=1)
    if day:
        time += into_day
    return min(max(time, 0), LATEST_TIME)


def _date(text: str) -> date | None:
    if text in DAYS_AGO:
        return datetime.now(UTC).date() - timedelta(days=DAYS_AGO[text])
    try:
        return date.fromisoformat(text)
    except ValueError:
        return None


def _is_storable(text: str) -> bool:
    return len(text) <= MAX_CHARACTERS and text.encode(errors="replace").decode() == text
