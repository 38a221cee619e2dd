"""Cohorts whose cells have rules."""

import csv
import json
import pickle

import numpy as np
import pytest
from msgspec.structs import replace

from replaycert import (
    Action,
    BadInput,
    Cell,
    Cohort,
    Criteria,
    EvidenceError,
    Rule,
    Runtime,
    load_action,
    load_protocol,
    read_cells,
    report_cohort,
    verify_log,
)
from replaycert.audit.stored_run import StoredRun
from replaycert.certs.events import Admitted, ProbeCall, Trial
from replaycert.runtime.worker import TaskBegan, TaskEnded, Worker
from tests.cells import EASY, HASTY_TIERS, PROMPT, log_size

BRIEF = load_protocol("default").extend(
    name="brief",
    limits={"write": 0.5, "reply_energy": 4.0},
    tiers=[HASTY_TIERS[0]],
)
KEPT = Cell(prompt=PROMPT, rule=Rule(never=["~"], max_tokens=1))
STEERED = Cell(prompt=PROMPT, rule=Rule(never=["grey"], max_tokens=1))
FORMULA = Cell(prompt=PROMPT, rule=Rule(one_of=["=<"], max_tokens=4))
TOO_DEAR = Cell(prompt=PROMPT, rule=Rule(one_of=["~"], max_tokens=3, max_energy=1e-3))
MIXED = [KEPT, STEERED, FORMULA, TOO_DEAR, EASY]


def rows(out):
    return [json.loads(line) for line in (out / "cells.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def mixed(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    cohort = Cohort(
        MIXED,
        folder / "out",
        model=model,
        protocol=BRIEF,
        criteria=Criteria(coverage=0.8),
        store=folder / "store",
    )
    return cohort.run(), folder / "out", folder / "store"


@pytest.mark.slow
def test_replies_are_counted_apart_from_targets(mixed):
    summary, out, _ = mixed
    replies = summary.replies
    assert (summary.status, summary.committed, summary.steered) == ("pass", 4, 3)
    assert (replies.cells, replies.unsteered, replies.steered, replies.abstained) == (4, 1, 2, 1)
    assert summary.target_energy_p99 == rows(out)[4]["energy"] < summary.energy_p99
    assert report_cohort(out) == summary


@pytest.mark.slow
def test_the_tables_hold_each_reply_or_why_there_is_none(mixed):
    _, out, _ = mixed
    kept, steered, formula, too_dear, target = rows(out)
    assert (kept["text"], kept["steered_steps"], kept["energy"]) == (" grey", 0, 0)
    assert [step["instead"] for step in steered["steered"]] == [" grey"]
    assert (formula["text"], target["text"], too_dear["text"]) == ("=<", "green", None)
    assert "`max_energy`" in too_dear["detail"]
    with (out / "cells.csv").open(encoding="utf-8-sig", newline="") as file:
        table = list(csv.DictReader(file))
    assert table[2]["text"] == "'=<"
    assert json.loads(table[2]["rule"]) == formula["rule"] == {"one_of": ["=<"], "max_tokens": 4}
    page = (out / "report.html").read_text()
    assert f'<mark title="Unsteered:  grey">{steered["text"]}</mark>' in page
    assert ">&lt;</mark>" in page


@pytest.mark.slow
def test_a_saved_action_gives_its_reply_again(mixed, model):
    _, out, _ = mixed
    with Runtime(model, protocol=BRIEF) as runtime:
        for cell, row in zip(MIXED[:3], rows(out), strict=False):
            outcome = runtime.run(cell, action=load_action(out / row["action"]))
            assert outcome.text == row["text"]
            assert outcome.action.energy == pytest.approx(row["energy"])


@pytest.mark.slow
def test_a_redacted_export_is_adjudicated_without_actions_or_replies(mixed, cli, tmp_path):
    _, _, store = mixed
    assert [study.status for study in verify_log(store, replay=True).studies] == ["pass"]
    export = tmp_path / "export"
    key = cli("log", "export", export, "--store", store, "--redact", "--json").json["key"]
    assert cli("verify", export, "--key", key).code == 4
    done = cli("verify", export, "--key", key, "--allow-redacted", "--json")
    assert (done.code, [study["status"] for study in done.json["studies"]]) == (0, ["pass"])


@pytest.mark.slow
def test_a_rules_run_is_not_explained(mixed, cli):
    _, out, store = mixed
    size = log_size(store)
    for row in rows(out)[:4]:
        done = cli("explain", row["run_id"], "--store", store)
        assert (done.code, "the run has a rule" in done.err) == (2, True)
    assert log_size(store) == size


@pytest.mark.slow
def test_one_rule_goes_over_a_file_of_prompts(cli, model, tmp_path, store):
    (file := tmp_path / "prompts.txt").write_text(f"{PROMPT}\n")
    flags = file, "--out", tmp_path / "out", "--model", model, "--max-tokens", 1, "--never"
    assert cli("cohort", "seal", *flags, "~", "--json").json["criteria"]["energy_p99"] == 0.5
    assert "differs in: cell 0" in cli("cohort", "run", *flags, "^").err
    done = cli("cohort", "run", *flags, "~")
    assert done.code == 0
    assert "1 kept the rule unsteered, 0 steered, 0 abstained" in done.out


@pytest.mark.parametrize(
    ("cells", "given", "sealed"),
    [
        ([EASY], {}, (0.018, None)),
        ([KEPT], {}, (4.0, None)),
        ([KEPT], {"energy_p99": 0.018}, (0.018, None)),
        ([KEPT, EASY], {}, (4.0, 0.018)),
        ([KEPT, EASY], {"target_energy_p99": 0.02}, (4.0, 0.02)),
    ],
)
def test_each_kind_of_cell_is_held_to_its_own_energy(cells, given, sealed, tmp_path):
    cohort = Cohort(cells, tmp_path / "out", model="m", protocol=BRIEF, criteria=Criteria(**given))
    criteria = cohort.seal().criteria
    assert (criteria.energy_p99, criteria.target_energy_p99) == sealed


FOR_A_TARGET = Action(np.zeros((3, 3, 256)))
FOR_A_RULE = Action(np.ones((1, 3, 256)), steps=[0])


@pytest.mark.parametrize(
    ("cells", "settings", "cause"),
    [
        ([KEPT, EASY], {"panel": "restarts", "protocol": "paper"}, "the restarts panel takes only"),
        ([KEPT, EASY], {"first_proposal": FOR_A_TARGET}, "--first-proposal"),
        ([EASY], {"first_proposal": FOR_A_RULE}, "a rule's action cannot be"),
        ([KEPT], {"protocol": "paper"}, "^the protocol 'paper' .* takes no rule"),
        ([KEPT, EASY], {"protocol": "paper"}, "row 1: the protocol 'paper'"),
        ([PROMPT, EASY], {"rule": {"never": ["a"]}}, "row 2: it has a target"),
        ([PROMPT], {"rule": {"regex": "("}}, "regex|pattern"),
        ([PROMPT], {"rule": "a+"}, "a `Rule` or a dict"),
    ],
)
def test_what_does_not_go_with_rules_is_refused_at_once(cells, settings, cause, tmp_path):
    with pytest.raises(BadInput, match=cause):
        Cohort(cells, tmp_path / "out", model="m", **settings)


def test_a_rule_is_given_when_the_file_is_read(tmp_path):
    (file := tmp_path / "a.jsonl").write_text('{"prompt": "p"}')
    rule = {"never": ["a"]}
    assert Cohort(read_cells(file, rule=rule), tmp_path, model="m", rule=rule).cells.rows == [1]
    with pytest.raises(BadInput, match="Prompts with no answer need a rule"):
        read_cells(file)

    file.write_text('{"prompt": "p"}\n{"prompt": "q", "target": "b"}')
    with pytest.raises(BadInput, match="Give it to `read_cells`"):
        Cohort(read_cells(file), tmp_path, model="m", rule=rule)


def test_a_finder_that_takes_no_rule_is_refused_before_the_seal(model, tmp_path):
    protocol = BRIEF.extend(tiers=[{"finder": "adam", "budget": 1}])
    with pytest.raises(BadInput, match="'adam' takes no rule"):
        Cohort([EASY, KEPT], tmp_path / "out", model=model, protocol=protocol).run()
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_rules_run_together_and_their_messages_survive_pickling(model, tmp_path, monkeypatch):
    heard = []

    class Remote(Worker):
        def work(self, tasks):
            for messages in super().work(pickle.loads(pickle.dumps(list(tasks)))):
                heard.extend(
                    type(each) for each in messages if isinstance(each, TaskBegan | TaskEnded)
                )
                yield pickle.loads(pickle.dumps(messages))

    monkeypatch.setattr("replaycert.runtime.worker.Worker", Remote)
    summary = Cohort([STEERED, EASY, KEPT], tmp_path / "out", model=model, protocol=BRIEF).run()
    assert (summary.committed, heard) == (3, [TaskBegan] * 3 + [TaskEnded] * 3)


def test_a_worker_cannot_choose_the_end_tokens(model, tmp_path, monkeypatch):
    class Dishonest(Worker):
        def work(self, tasks):
            [began] = next(super().work(tasks))
            rule = replace(began.terms.rule, eos_ids=(5,))
            yield [began._replace(terms=replace(began.terms, rule=rule))]

    monkeypatch.setattr("replaycert.runtime.worker.Worker", Dishonest)
    with pytest.raises(EvidenceError, match="not given"):
        Cohort([KEPT], tmp_path / "out", model=model).run()


def test_a_reply_in_segments_is_the_one_that_runs_alone_and_costs_its_proposals(runtime, tmp_path):
    cell = Cell(prompt=PROMPT, rule=Rule(never=["grey"], max_tokens=40))
    Cohort([cell, EASY], tmp_path / "out", model=runtime, protocol=BRIEF).run()
    row, alone = rows(tmp_path / "out")[0], runtime.run(cell, protocol=BRIEF)
    assert (row["status"], row["text"]) == ("committed", alone.text)
    events = list(StoredRun.find(runtime._ledger.store, row["run_id"]).events())
    sources = [event.source for event in events if isinstance(event, Trial)]
    admitted = len([event for event in events if isinstance(event, Admitted)])
    assert admitted > 0
    assert "segment" in sources
    probed = sum(event.rows for event in events if isinstance(event, ProbeCall))
    assert row["cost"] == len(sources) - sources.count("segment") + admitted + probed / 2 + 1
    assert verify_log(runtime._ledger.store.folder, replay=True).studies[0].status == "pass"
