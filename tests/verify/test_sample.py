"""Replaying only some runs, and what that is said to show."""

import random
from fractions import Fraction
from itertools import combinations
from secrets import SystemRandom

import pytest

from replaycert import BadInput, EvidenceError, verify_log
from replaycert.certs.entries import read_entry
from replaycert.verify.sample import CHANCES, Replayable, catches
from tests import records
from tests.cells import EASY
from tests.verify.test_replays import inflate


@pytest.mark.parametrize("pool", range(1, 9))
def test_the_chances_are_those_of_counting_every_draw(pool):
    for drawn in range(1, pool + 1):
        draws = list(combinations(range(pool), drawn))
        chances = [
            Fraction(sum(draw[0] < false_runs for draw in draws), len(draws))
            for false_runs in range(pool + 1)
        ]
        fewest = {next(k for k, c in enumerate(chances) if c >= wanted) for wanted in CHANCES}
        found = [(c.false_runs, c.share, c.chance) for c in catches(drawn, pool, pool + 2)]
        assert found == [(k, k / (pool + 2), float(chances[k])) for k in sorted(fewest)]


def test_the_draw_is_of_runs_that_can_be_replayed_and_no_seed_fixes_it(ledger):
    named, erased, *others = (records.committed(ledger) for _ in range(6))
    cut_off = ledger.start(records.TERMS, records.SUBJECT)
    cut_off.interrupt()
    replayable = Replayable()
    for data in ledger.store.entries(26):
        replayable.see(read_entry(data))
    seen = set()
    for _ in range(300):
        random.seed(0)
        sample = replayable.choose([named[:8], named], 2, {erased})
        seen.add(sample.drawn)
    assert seen == set(combinations(others, 2))
    assert sample.named == (named,)
    assert (sample.replayable, sample.erased, sample.without_numbers) == (5, 1, 1)
    refusals = {erased: "was erased", cut_off.id: "failed closed", "f" * 32: "no run"}
    for name, why in refusals.items():
        with pytest.raises(BadInput, match=why):
            replayable.choose([name], 0, {erased})


def test_only_the_runs_asked_for_are_replayed(runtime, store, cli, tmp_path, monkeypatch):
    true = [runtime.run(EASY).run_id for _ in range(3)]
    cli("log", "export", tmp_path / "day", "--since", "2020-01-01")
    with monkeypatch.context() as patch:
        inflate(patch, 5.0)
        false = runtime.run(EASY).run_id
    found = verify_log(store, run=true[0])
    assert (found.replayed, found.sample.catches) == ({"exact": 1}, ())
    assert any("neither named nor drawn" in what for what in found.not_checked)
    assert not any("failed closed" in what for what in found.not_checked)
    for asked in {"run": false}, {"sample": 4}, {"run": true, "sample": 1}:
        with pytest.raises(EvidenceError):
            verify_log(store, **asked)
    export = "verify", tmp_path / "day", "--key", cli("log", "key").out
    found = cli(*export, "--sample", 2, "--json").json
    assert found["replayed"] == {"exact": 2}
    assert set(found["sample"]["drawn"]) < set(true)
    assert found["sample"]["catches"][0] == {"false_runs": 1, "share": 1 / 3, "chance": 2 / 3}
    said = cli(*export, "--sample", 2).out
    assert sum(run_id in said for run_id in true) == 2
    assert "(33.3%) would have been caught with a chance of at least 66.6%" in said
    assert "(66.7%) would have been caught for certain" in said
    assert "says nothing of the others" in cli(*export, "--run", true[1][:8]).out
    assert cli(*export, "--sample", 99, "--json").json["replayed"] == {"exact": 3}
    cli("log", "erase", "--run", false)
    assert cli("verify", store, "--sample", 4).code == 4
    said = cli("verify", store, "--sample", 4, "--allow-erased").out
    assert "3 of 3 run(s) that can be replayed" in said
    assert "says nothing of 1 run(s) that are erased" in said


@pytest.mark.parametrize("asked", [{"sample": 0}, {"sample": True}, {"run": []}, {"run": "a"}])
def test_a_bad_request_is_refused(asked, ledger, store):
    with pytest.raises(BadInput):
        verify_log(store, **asked)


def test_an_erasure_meanwhile_wins_a_false_run_no_second_draw(runtime, store, cli, monkeypatch):
    spare, true = (runtime.run(EASY).run_id for _ in range(2))
    with monkeypatch.context() as patch:
        inflate(patch, 5.0)
        false = runtime.run(EASY).run_id
    draws = [true, false]

    def draw(*_):
        cli("log", "erase", "--run", spare)
        return [draws.pop()]

    monkeypatch.setattr(SystemRandom, "sample", draw)
    with pytest.raises(EvidenceError, match=false):
        verify_log(store, sample=1, allow_erased=True)
