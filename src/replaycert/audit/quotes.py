"""Which later runs hold a run's last message or its reply, as each turn of a conversation does."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from replaycert.audit.store import Store
from replaycert.audit.stored_run import StoredRun
from replaycert.audit.text_index import BLANK, folded
from replaycert.errors import EvidenceError

SHORTEST_QUOTE = 12
"""In bytes. A shorter text, such as "yes", is in many runs by chance."""
MOST_SEARCHES = 8
"""So many texts are looked for anywhere. More are looked for where a message begins."""
KEY_BYTES = 32
ROWS_AT_ONCE = 10_000


class Quotes:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._texts: dict[bytes, int] = {}
        """Each with the position of the first run that had it."""

    def note(self, run: StoredRun) -> None:
        """Before it is erased."""
        position = self._store.entries_of(run.id)[0][0]
        with suppress(EvidenceError):
            cell = run.subject.cell
            reply = run.release.text if run.release else run.partial_text
            _, answer = run.subject.parts_of(reply or "")
            for text in cell.messages[-1].text if cell.messages else cell.prompt, answer:
                quote = folded((text or "").strip())
                if len(quote) >= SHORTEST_QUOTE:
                    self._texts[quote] = min(position, self._texts.get(quote, position))

    def later_runs(self) -> list[str]:
        found = self._anywhere() if len(self._texts) <= MOST_SEARCHES else self._as_messages()
        return self._store.index.ids_at(list(set(found)))

    def _anywhere(self) -> Iterator[int]:
        query = "SELECT run FROM texts WHERE position > ?1 AND run > ?1 AND instr(text, ?2)"
        for text, position in self._texts.items():
            yield from (run for (run,) in self._store.select(query, position, text))

    def _as_messages(self) -> Iterator[int]:
        """One pass, however many texts there are."""
        by_key = defaultdict(list)
        for text in self._texts:
            by_key[text[:KEY_BYTES]].append(text)
        lengths = set(map(len, by_key))
        for run, message in self._messages():
            begun = (text for length in lengths for text in by_key.get(message[:length], ()))
            if any(run > self._texts[text] and message.startswith(text) for text in begun):
                yield run

    def _messages(self) -> Iterator[tuple[int, bytes]]:
        query = "SELECT position, run, text FROM texts WHERE position > ? ORDER BY position LIMIT ?"
        after = min(self._texts.values())
        while rows := self._store.select(query, after, ROWS_AT_ONCE):
            for _, run, text in rows:
                yield from ((run, each.lstrip()) for each in text.strip(BLANK).split(BLANK))
            after = rows[-1][0]
