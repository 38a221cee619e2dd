"""Each run's `id`, prompt and reply, as rows to search. No signature covers them.

SQLite leaves copies of a row behind when it moves one between pages, even with `secure_delete`.
It moves none in a table that only grows at its end, so these rows are appended in the order of
the log, and are erased by being overwritten at the same length.
"""

import json
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from blake3 import blake3

from replaycert.audit.blobs import Blobs
from replaycert.certs.cell import Cell
from replaycert.certs.entries import CommitAttempt, Decision, Entry, Segment, Start
from replaycert.errors import EvidenceError

BLANK = b"\xff"
"""No UTF-8 holds it. It stands between two messages, and fills a row that was erased."""

PositionedEntries = Sequence[tuple[int, Entry]]
"""The entries of one run, each after its position in the log."""


class TextRow(NamedTuple):
    """Of one entry."""

    position: int
    run: int
    """The position of its run's start."""
    salt: bytes
    """For a start, a hash of its subject's salt. Only runs that share this can share a blob."""
    cell: bytes | None
    """For a start, the cell's `id`."""
    text: bytes

    @property
    def blanked(self) -> "TextRow":
        cell = self.cell and BLANK * len(self.cell)
        salt, text = BLANK * len(self.salt), BLANK * len(self.text)
        return self._replace(salt=salt, cell=cell, text=text)


def folded(text: str) -> bytes:
    """Turkish has two more letters i, which case folding keeps apart."""
    lower = text.casefold().replace("i\u0307", "i").replace("\u0131", "i")
    return unicodedata.normalize("NFC", lower).encode()


def text_rows(placed: PositionedEntries, blobs: Blobs, first: int = 0) -> list[TextRow]:
    """Of the entries from the position `first` on. A damaged blob, or an erased run, gives none."""
    run, start = placed[0]
    rows: list[TextRow] = []
    if blobs.of(start.id).is_redacted:
        return rows
    segments = [entry for _, entry in placed if isinstance(entry, Segment)]
    for position, entry in (each for each in placed if each[0] >= first):
        with suppress(EvidenceError):
            if isinstance(entry, Start):
                subject = blobs.subject(entry.terms.subject, entry.version)
                cell, salt = subject.cell, blake3(subject.salt).digest(8)
                cell_id = None if cell.id is None else str(cell.id).encode()
                prompt = BLANK.join(map(folded, filter(None, _said_in(cell))))
                rows.append(TextRow(position, run, salt, cell_id, prompt))
            elif (
                isinstance(entry, Decision | CommitAttempt) and entry.verdict.status != "certified"
            ):
                sources = (
                    [entry] if isinstance(entry, CommitAttempt) and entry.release else segments
                )
                releases = filter(None, map(blobs.release, sources))
                reply = "".join(each.text + each.continuation for each in releases)
                if reply:
                    rows.append(TextRow(position, run, b"", None, folded(reply)))
    return rows


def has_match(rows: Sequence[TextRow], cell_id: str | None, search: str | None) -> bool:
    """What `TextIndex.matching` asks of a store."""
    has_id = cell_id is None or any(row.cell == cell_id.encode() for row in rows)
    return has_id and (search is None or any(folded(search) in row.text for row in rows))


def _said_in(cell: Cell) -> Iterator[str | None]:
    yield cell.prompt
    for message in cell.messages or ():
        yield message.reasoning_content
        for call in message.tool_calls or ():
            given = call.function.arguments
            yield given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
        yield message.text


class TextIndex:
    """It is written only within a transaction of its store."""

    def __init__(self, select: Callable[..., list[Any]]) -> None:
        self._select = select

    def add(self, rows: Sequence[TextRow]) -> None:
        for row in rows:
            self._select("INSERT INTO texts VALUES (?, ?, ?, ?, ?)", *row)

    def blank(self, positions: Sequence[int]) -> None:
        for row in (each.blanked for each in self.at(positions)):
            statement = "UPDATE texts SET salt = ?, cell = ?, text = ? WHERE position = ?"
            self._select(statement, row.salt, row.cell, row.text, row.position)

    def at(self, positions: Sequence[int]) -> list[TextRow]:
        query = "SELECT position, run, CAST(salt AS BLOB), CAST(cell AS BLOB), CAST(text AS BLOB)"
        query += " FROM texts WHERE position IN (SELECT value FROM json_each(?)) ORDER BY position"
        return [TextRow(*row) for row in self._select(query, json.dumps(positions))]

    def matching(self, cell_id: str | None, search: str | None) -> list[int]:
        """The positions of the runs that have this `id` and hold this text. Give one or both."""
        queries: dict[str, bytes] = {}
        if cell_id is not None:
            queries["SELECT run FROM texts WHERE cell = ?"] = cell_id.encode()
        if search is not None:
            queries["SELECT run FROM texts WHERE instr(text, ?)"] = folded(search)
        return [run for (run,) in self._select(" INTERSECT ".join(queries), *queries.values())]

    def require_true(self, placed: PositionedEntries, blobs: Blobs) -> int:
        """Returns how many rows these entries have."""
        found, (position, start) = self.at([at for at, _ in placed]), placed[0]
        due = text_rows(placed, blobs)
        if start.id in blobs.erased:
            due = [row.blanked._replace(run=position) for row in found]
        if found != due:
            detail = f"the store's index misdescribes the text of the run {start.id}"
            raise EvidenceError("index", f"{detail}; run `log reindex`", position)
        return len(found)
