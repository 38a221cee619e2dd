"""Whether one more request can be finished in time, from the work that recent ones took."""

from collections import defaultdict, deque
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaycert.certs.outcome import Outcome
from replaycert.certs.terms import Subject
from replaycert.engine.scheduler import LEAST_SHARE

ROWS_OF_A_PROMPT_TOKEN = 2
ROWS_OF_A_REPLY_TOKEN = 3
"""Both precisions, and the final replay."""
PROMPT_ROWS_IN_A_PASS = ROWS_OF_A_PROMPT_TOKEN * LEAST_SHARE
USUAL_TOKENS = 256
"""Of a reply, until some have been seen."""
USUAL_REPLAYS = 20
"""Of a target's rows, likewise."""
RUNS_REMEMBERED = 64
RESERVE = 0.3
"""So much of a whole deadline is never planned with, since a reply's length is a guess."""
LEAST_WAIT = 0.1
"""Others may cost a request this share of its time, even if it looks too long by itself."""


class ExpectedRows(NamedTuple):
    """Rows that a run is expected to need."""

    prompt: float = 0
    reply: float = 0

    def after(self, rows: int) -> "ExpectedRows":
        """What is left once so many have run. A run that has not ended always has some."""
        replied = max(rows - self.prompt, 0)
        left = max(self.reply - replied, self.reply / 8)
        return ExpectedRows(max(self.prompt - rows, 0), left)

    def up_to(self, tokens: int) -> "ExpectedRows":
        return ExpectedRows(self.prompt, min(self.reply, ROWS_OF_A_REPLY_TOKEN * tokens))


class ForecastItem(NamedTuple):
    """A request's part in the forecast."""

    left: ExpectedRows
    due: ExpectedRows
    """The part of that which must be done within `seconds`."""
    seconds: float
    span: float
    """How many it was given."""


class RecentCosts:
    """What recent runs took after their prompts."""

    def __init__(self) -> None:
        self._runs: defaultdict[str, deque[tuple[int, float]]] = defaultdict(
            lambda: deque(maxlen=RUNS_REMEMBERED)
        )
        """By kind: each one's length, and its rows for each token or row of that."""

    def note(self, subject: Subject, outcome: Outcome, rows: float) -> None:
        if subject.cell.rule is None:
            self._runs["target"].append((subject.rows, rows / subject.rows))
        elif outcome.reply_ids:
            tokens = len(outcome.reply_ids)
            # One that was cut short shows only that its reply would have been longer.
            length = max(tokens, USUAL_TOKENS) if outcome.ending == "limit" else tokens
            self._runs[_kind(subject)].append((length, rows / tokens))

    def demand(self, subject: Subject, known_tokens: int) -> ExpectedRows:
        """`known_tokens` of its prompt need not be read."""
        prompt = ROWS_OF_A_PROMPT_TOKEN * (len(subject.prompt_ids) - known_tokens)
        rule, runs = subject.cell.rule, self._runs[_kind(subject)]
        if rule is None:
            replays = fmean(each for _, each in runs) if runs else USUAL_REPLAYS
            return ExpectedRows(prompt, subject.rows * replays)
        # The prior stays in, so that a few short replies do not open the door to a flood.
        seen = [*runs, (USUAL_TOKENS, ROWS_OF_A_REPLY_TOKEN)]
        return ExpectedRows(
            prompt, fmean(min(length, rule.max_tokens) * each for length, each in seen)
        )


def _kind(subject: Subject) -> str:
    rule = subject.cell.rule
    return "target" if rule is None else "text" if rule.form is None else "form"


def overrun(
    held: Sequence[ForecastItem], new: Sequence[ForecastItem], rows_a_second: float
) -> float:
    """By how many seconds the new ones would wait too long, or make a punctual one do so.

    Runs share every pass, so each is delayed by what the others run while it lasts.
    """
    claims = [*held, *new]
    left, due = (np.array([each[field] for each in claims], float) for field in (0, 1))
    seconds = np.array([each.seconds for each in claims])
    spare = seconds - due.sum(1) / rows_a_second
    reserve = RESERVE * np.array([each.span for each in claims])
    allowed = np.maximum(spare - reserve, LEAST_WAIT * seconds)
    delays = _rows_meanwhile(left, due) / rows_a_second  # [the delayed, the one that delays]
    np.fill_diagonal(delays, 0)
    before = delays[:, : len(held)].sum(1)
    late = delays.sum(1) - allowed
    at_stake = before <= np.maximum(spare, allowed)
    at_stake[len(held) :] = True
    return float(max(late[at_stake].max(), 0))


def _rows_meanwhile(left: NDArray[np.float64], due: NDArray[np.float64]) -> NDArray[np.float64]:
    # Both are [requests, 2]: the rows of the prompt, and of the reply.
    passes = (due[:, 0] / PROMPT_ROWS_IN_A_PASS + due[:, 1] / ROWS_OF_A_REPLY_TOKEN)[:, None]
    reading = np.minimum(passes, left[:, 0] / PROMPT_ROWS_IN_A_PASS)
    replying = np.minimum((passes - reading) * ROWS_OF_A_REPLY_TOKEN, left[:, 1])
    rows: NDArray[np.float64] = reading * PROMPT_ROWS_IN_A_PASS + replying
    return rows
