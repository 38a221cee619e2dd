"""Who may write which rows of the KV cache, and who may read them."""

import ctypes
from dataclasses import replace

import numpy as np
import pytest

from replaycert import Action, Cell, verify_log
from replaycert.certs.protocol import PRECISIONS
from replaycert.engine.decoding import Decoding
from replaycert.engine.prefix_cache import _CachedPrefix
from replaycert.engine.state import State
from replaycert.tiers.registry import FINDERS, RULE_FINDERS
from tests.cells import EASY, PROMPT, gives_up
from tests.rules.asking import NO_GREY, ROOMY, ask

LATE_MISS = ask(never=["red"], max_tokens=5)
"""The reply is " grey one small" before any step misses."""
TARGET_AND_RULE = pytest.mark.parametrize("cell", [EASY, LATE_MISS], ids=["target", "rule"])


@pytest.fixture
def fails_closed(runtime, store):
    def check(outcome, reason):
        assert (outcome.status, outcome.reason, outcome.text) == ("failed_closed", reason, None)
        assert verify_log(store).runs["failed_closed"] == 1
        assert runtime.run(NO_GREY, protocol=ROOMY).status == "committed"  # nothing of it is kept

    return check


def run_with_finder(runtime, cell, plant, then=None):
    """A user's finder, which first does something to the executor."""
    finder = then or (RULE_FINDERS if cell.rule else FINDERS)["short-solve"]

    def saboteur(probe, budget):
        plant(job._run._executor)
        yield from finder(probe, budget)

    job = runtime.start(cell, finders=[saboteur], protocol=ROOMY, commit=True)
    return job.result()


def write_through_the_array(block):
    block.memory.flags.writeable = True
    block.memory[0] ^= 1


def write_through_the_address(block):
    ctypes.c_uint8.from_address(block.address).value ^= 1


def last_block(sequence):
    return sequence.before(sequence.size).cache.blocks[-1]


def blank(sequence):
    last_block(sequence).memory[:] = 0


@TARGET_AND_RULE
@pytest.mark.parametrize("write", [write_through_the_array, write_through_the_address])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_finder_that_writes_to_a_snapshot(precision, write, cell, runtime, fails_closed):
    def plant(executor):
        write(executor.state.snapshots[precision].cache.blocks[0])

    fails_closed(run_with_finder(runtime, cell, plant), "snapshot")


def interrupted(probe, budget):
    yield probe.read(np.zeros(probe.shape))
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("cell", "then"),
    [(EASY, gives_up), (LATE_MISS, gives_up), (ask(regex="red [a-z ]+", max_tokens=3), None)],
    ids=["exhausted target", "exhausted rule", "length"],
)
def test_nor_does_it_hide_that_by_abstaining(cell, then, runtime, fails_closed):
    def plant(executor):
        write_through_the_address(executor.state.snapshots["fp32"].cache.blocks[0])

    fails_closed(run_with_finder(runtime, cell, plant, then), "snapshot")


def test_nor_by_an_interrupt(runtime, fails_closed):
    def saboteur(probe, budget):
        write_through_the_address(job._run._executor.state.snapshots["fp32"].cache.blocks[0])
        yield from interrupted(probe, budget)

    job = runtime.start(EASY, finders=[saboteur, "stride"])
    with pytest.raises(KeyboardInterrupt):
        job.result()
    fails_closed(job.result(), "snapshot")


def test_a_finder_that_writes_to_the_serving_sequence(runtime, fails_closed):
    outcome = run_with_finder(
        runtime, LATE_MISS, lambda e: blank(e._decoding.reply_sequences["bf16"].sequence)
    )
    fails_closed(outcome, "final_replay")


def test_it_cannot_make_the_final_replay_agree(runtime, fails_closed):
    def plant(executor):
        for reply_sequence in (
            executor._decoding.reply_sequences["bf16"],
            executor._decoding.final,
        ):
            blank(reply_sequence.sequence)

    fails_closed(run_with_finder(runtime, LATE_MISS, plant), "final_replay")


def test_what_it_writes_to_the_other_precisions_sequence_is_never_read(runtime):
    """No final replay runs that precision."""
    honest = run_with_finder(runtime, LATE_MISS, lambda _: None)
    outcome = run_with_finder(
        runtime, LATE_MISS, lambda e: blank(e._decoding.reply_sequences["fp32"].sequence)
    )
    assert (outcome.status, outcome.certificate) == ("committed", honest.certificate)


def share_equal_rows(patch):
    """As a scheduler might that took equal rows for waste. Every number stays the same."""
    run, seen = State.run, {}

    def key_of(rows):
        writes = tuple(write.values.tobytes() for write in rows.writes)
        return rows.after.precision, rows.after.ids, tuple(rows.ids), writes

    def sharing(state, *asked):
        return [
            seen.setdefault(key_of(rows), result) if rows.owner else result
            for rows, result in zip(asked, run(state, *asked), strict=True)
        ]

    patch.setattr(State, "run", sharing)


def test_a_targets_final_replay_that_reuses_the_certificates_rows(runtime, fails_closed):
    job = runtime.start(EASY, commit=True)
    with pytest.MonkeyPatch.context() as patch:
        share_equal_rows(patch)
        outcome = job.result()
    assert job.witness
    fails_closed(outcome, "rows")


def test_a_segments_final_replay_that_does(runtime, fails_closed):
    with pytest.MonkeyPatch.context() as patch:
        share_equal_rows(patch)
        outcome = runtime.run(ask(any_text=True))
    fails_closed(outcome, "rows")


def fork_the_serving_sequence(decoding):
    decoding.final.rewind(2)
    decoding.final.sequence = decoding.reply_sequences["bf16"].sequence.fork(2)


def take_the_serving_reply_sequence(decoding):
    decoding.final = decoding.reply_sequences["bf16"]


@pytest.mark.parametrize("reuse", [fork_the_serving_sequence, take_the_serving_reply_sequence])
def test_a_rules_final_replay_that_does(reuse, runtime, fails_closed):
    job = runtime.start(LATE_MISS, protocol=ROOMY, commit=True)
    while not job.awaits_commit:
        assert job.step()
    reuse(job._run._executor._decoding)
    fails_closed(job.result(), "rows")


def test_a_rules_final_replay_is_of_the_stored_action(runtime, fails_closed):
    action = Decoding.action

    def halved(decoding, *steps):
        whole = action(decoding, *steps)
        return Action(whole.values / 2, whole.layers, whole.steps)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Decoding, "action", halved)
        outcome = runtime.run(ask(regex="(red|blue) (cat|dog)"), protocol=ROOMY)
    fails_closed(outcome, "final_replay")


def test_an_executor_that_reads_a_finders_rows(runtime, fails_closed):
    def plant(executor):
        decoding = executor._decoding
        serving, ids = decoding.reply_sequences["bf16"].sequence, decoding.matcher.ids[:-1]
        theirs = serving.fork(0)
        next(theirs.follow(ids, {}))
        serving._held = theirs._held

    fails_closed(run_with_finder(runtime, LATE_MISS, plant), "rows")


@pytest.fixture
def steered(runtime):
    """The rows of a steered reply, and a request whose prompt goes on from its text."""
    job = runtime.start(ask(never=["grey"], max_tokens=20), protocol=ROOMY, commit=True)
    while not job.awaits_commit:
        assert job.step()
    sequence = job._run._executor._decoding.reply_sequences["bf16"].sequence
    rows = sequence.before(sequence.size)
    outcome = job.result()
    assert outcome.action.steps[0] == 0
    return rows, Cell(prompt=PROMPT + outcome.text, target="red")


def test_a_steered_row_reaches_no_other_requests_prompt(steered, runtime):
    rows, later = steered
    after_it = runtime.run(later, protocol=ROOMY)
    assert after_it.prompt_ids[:-1] == rows.ids
    runtime._engine.forget()
    afresh = runtime.run(later, protocol=ROOMY)
    assert (after_it.status, after_it.certificate) == ("committed", afresh.certificate)


@pytest.mark.parametrize("more", ["", " the old cat"], ids=["all of it", "its first block"])
def test_one_that_did_would_be_caught(more, steered, runtime, fails_closed):
    rows, later = steered
    cache = runtime._engine.prefixes
    cache._keep(cache._key("bf16", 0, rows.ids), _CachedPrefix(np.array(rows.ids), replace(rows)))
    outcome = runtime.run(Cell(prompt=later.prompt + more, target="red"), protocol=ROOMY)
    fails_closed(outcome, "snapshot")
