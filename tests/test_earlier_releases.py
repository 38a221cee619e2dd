"""Stores that 0.1 and 0.2 made on a tiny model: they replay, take new runs, and commit nothing.

Each ends with a run that its process left open. Like every released fixture, they never change.
"""

import shutil
import sqlite3
import tarfile
from contextlib import closing
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from replaycert import Cell, EvidenceError, Runtime, verify_log
from replaycert.audit.store import DATABASE, Store
from replaycert.audit.stored_run import StoredRun
from replaycert.cli import log_erase
from replaycert.runtime import reproducer
from replaycert.verify.verifier import NOT_CHECKED
from tests.audit.test_erasure import private_blobs
from tests.reading.logs import listed
from tests.records import bytes_in
from tests.verify import second_verifier

ARCHIVE = Path(__file__).parent / "fixtures/replayed/stores.tar.xz"
NEW = Cell(prompt="the sky is", target="two")
LAX = """
extends = "default"
[gates]
margin = 0.02
emits = 0.02
[limits]
write = 2.0
prompt_energy = 12
answer_energy = 24
energy = 36
cohort_energy = 36
"""


@pytest.fixture
def released(tmp_path):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path / "released", filter="data")
    return tmp_path / "released"


def runs_in(store):
    with closing(Store(store)) as opened:
        return [StoredRun.of(opened, run_id) for run_id in reversed(opened.ids())]


def test_format_1_replays_within_the_drift_bounds(released):
    found = verify_log(released / "v1-store", replay=True, model=str(released / "model"))
    assert (found.status, found.replayed) == ("verified", {"tolerant": 3})


def test_format_2_replays_to_the_bit_but_for_leads_under_masks_that_are_gone(released):
    found = verify_log(released / "v2-store", replay=True, model=str(released / "model"))
    assert (found.status, found.replayed) == ("verified", {"exact": 7})
    assert {NOT_CHECKED["leads"], NOT_CHECKED["snapshots"]} <= set(found.not_checked)


def test_a_reply_under_masks_that_are_gone_must_still_be_the_models(released, monkeypatch):
    class PrefersOthers(reproducer.TokenSequence):
        """Only the replay of such a reply decodes through this name, so all else still matches."""

        def follow(self, *arguments):
            for step in super().follow(*arguments):
                yield step._replace(logits=np.roll(step.logits, 1))

    monkeypatch.setattr(reproducer, "TokenSequence", PrefersOthers)
    with pytest.raises(EvidenceError, match="the model does not give the tokens of run"):
        verify_log(released / "v2-store", replay=True, model=str(released / "model"))


@pytest.mark.parametrize("name", ["v1-store", "v2-store"])
def test_it_takes_new_runs_and_its_open_run_is_closed(name, released, cli):
    store, model = released / name, str(released / "model")
    before = verify_log(store).runs
    with Runtime(model, store=store) as runtime:
        assert runtime.run(NEW).status == "committed"
    found = verify_log(store, replay=True, model=model)
    assert found.runs["committed"] == before["committed"] + 1
    assert (before["open"], found.interrupted, "open" in found.runs) == (1, 1, False)
    listed = cli("log", "list", "--store", store, "--json").json
    assert (len(listed["runs"]), listed["unverified"]) == (sum(found.runs.values()), [])
    [closed] = [run for run in runs_in(store) if run.verdict.reason == "interrupted"]
    assert closed.decision.version == 3


@pytest.mark.parametrize("name", ["v1-store", "v2-store"])
def test_its_certificate_is_refused_and_its_action_certifies_afresh(name, released, cli, tmp_path):
    store, model = ("--store", released / name), ("--model", released / "model")
    [run] = [r for r in runs_in(released / name) if r.verdict and r.verdict.status == "certified"]
    refused = cli("commit", run.id, *store, *model)
    assert refused.code == 2
    assert "--save-action" in refused.err
    action, protocol = tmp_path / "action.safetensors", tmp_path / "lax.toml"
    protocol.write_text(LAX)
    assert cli("log", "show", run.id, *store, "--save-action", action).code == 0
    cell = "--prompt", "the sea is", "--target", "blue", "--protocol", protocol
    again = cli("run", *cell, "--action", action, *store, *model, "--json").json
    assert (again["status"], again["text"]) == ("committed", "blue")


def test_a_redacted_export_names_the_runs_that_it_cannot_hide(released, cli, tmp_path):
    store = released / "v2-store"
    earlier = [run.id for run in runs_in(store)]
    with Runtime(released / "model", store=store) as runtime:
        new = runtime.run(NEW).run_id
    done = cli("log", "export", tmp_path / "out", "--redact", "--store", store)
    assert all(run_id in done.out for run_id in earlier)
    assert new not in done.out
    key = cli("log", "key", "--store", store).out
    assert verify_log(tmp_path / "out", key=key, allow_redacted=True).status == "verified"


def test_an_index_that_an_earlier_writer_left_stale_is_built_again(released, cli):
    store = released / "v2-store"
    whole = len(runs_in(store))
    with closing(sqlite3.connect(store / DATABASE)) as database, database:
        database.execute("DELETE FROM runs WHERE position > 0")
    assert cli("log", "list", "--store", store, "--json").json["totals"]["runs"] == whole
    assert cli("verify", store).code == 0
    with Runtime(released / "model", store=store) as runtime:
        runtime.run(NEW)
    with closing(Store(store)) as opened:
        assert opened.index.has_runs
    assert cli("log", "list", "--store", store, "--json").json["totals"]["runs"] == whole + 1
    assert cli("verify", store).code == 0


@pytest.mark.parametrize("name", ["v1-store", "v2-store"])
def test_its_runs_can_be_erased(name, released, cli):
    store = released / name
    with closing(Store(store)) as opened:
        blobs = {run_id: private_blobs(store, run_id) for run_id in opened.ids()}
    done = cli("log", "erase", "--until", "2100-01-01", "--store", store, "--json")
    assert (done.code, set(done.json["erased"])) == (0, blobs.keys())
    assert done.json["erased"] == done.json["exposed"] != []
    left = bytes_in(store)
    assert not any(d[:48] in left for run in done.json["erased"] for d in blobs[run].values())
    assert verify_log(store, allow_erased=True).erased == len(blobs)
    assert len(listed(cli, "--store", store)) == len(blobs)


@pytest.mark.parametrize("name", ["v1-store", "v2-store"])
def test_it_is_rotated_erased_restored_and_exported_in_turn(name, released, cli, tmp_path):
    store, backup = released / name, tmp_path / "backup"

    def log(*arguments):
        done = cli("log", *arguments, "--store", store, "--json")
        assert done.code == 0, done.err
        return done.json

    [old] = verify_log(store).keys
    with closing(Store(store)) as opened:
        salts = [StoredRun.of(opened, run_id).subject.salt for run_id in opened.ids()]
    log("backup", backup)
    for is_restored in (False, True):
        if is_restored:
            shutil.copy(backup, store / DATABASE)
            assert cli("log", "erase", "--until", "2100-01-01", "--store", store).code == 4
        assert all(salt in bytes_in(store) for salt in salts)
        if is_restored:
            accepted = log("accept-restore")
            new, erased = accepted["key"], accepted["erased_again"]
        else:
            new = log("rotate-key")["key"]
            erased = log("erase", "--until", "2100-01-01")["erased"]
        assert (len(erased), any(salt in bytes_in(store) for salt in salts)) == (len(salts), False)
        folder = tmp_path / f"restored {is_restored}"
        (folder / "copy").mkdir(parents=True)
        log("backup", folder / "copy" / DATABASE)
        log("export", folder / "whole")
        log("export", folder / "redacted", "--redact")
        log("export", folder / "period", "--since", "2020-01-01")
        for each, key in product([store, *folder.iterdir()], [old, new]):
            found = verify_log(each, key=key, allow_erased=True)
            assert (found.erased, bool(found.restores)) == (len(erased), is_restored)
        assert set(second_verifier.verify(folder / "whole", new).values()) == {"erased"}
        log("report", "--out", folder / "page.html")


def test_erasing_many_of_its_runs_names_only_the_first(released, cli, monkeypatch):
    monkeypatch.setattr(log_erase, "MOST_NAMED", 3)
    done = cli("log", "erase", "--until", "2100-01-01", "--store", released / "v2-store")
    assert done.out.count("and 5 more") == 2  # as erased, and as public


def test_a_copy_from_before_a_rotation_names_the_key_that_it_lacks(released, cli, tmp_path):
    store, copy = released / "v2-store", tmp_path / "copy"
    assert cli("log", "backup", copy, "--store", store).code == 0
    assert cli("log", "rotate-key", "--store", store).code == 0
    [retired] = store.glob("signing.key.*")
    away = retired.rename(tmp_path / "away")
    copy.replace(store / DATABASE)
    assert f"back as {retired}" in cli("log", "accept-restore", "--store", store).err
    away.rename(retired)
    assert cli("log", "accept-restore", "--store", store).code == 0
