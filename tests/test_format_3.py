"""What 0.3 stored, with the tiny models that it ran. Like every fixture, it never changes.

The store was restored from a backup, had its key rotated and a run erased, and ends with a run that
its process left open. Its keys and tokens were made for it alone.
"""

import shutil
import tarfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from replaycert import (
    Runtime,
    load_action,
    load_intervention,
    load_protocol,
    report_cohort,
    verify_log,
    verify_receipt,
)
from replaycert.audit.store import DATABASE, Store
from replaycert.audit.stored_run import StoredRun
from replaycert.formats.policy_file import read_policy
from replaycert.formats.token_file import read_tokens
from replaycert.wire.encoding import encode
from tests.own_utilities import Band
from tests.verify import second_verifier

ARCHIVE = Path(__file__).parent / "fixtures/v3/files.tar.xz"
SEGMENTS = (
    " one no no no one one one one one one one one one one one one three one no no no no no no"
)
NAMED = {
    "target": ("committed", None, "green"),
    "unsteered": ("committed", "unsteered", "one"),
    "certified": ("certified", None, None),
    "rejected": ("rejected", "top1", None),
    "abstained": ("abstained", "exhausted", None),
    "failed closed": ("failed_closed", "rng", None),
    "blocks": ("committed", None, "green"),
    "subject": ("committed", None, "green"),
    "own Utility": ("committed", None, "green"),
    "segments": ("committed", None, SEGMENTS),
    "form": ("committed", None, '{"a" :true}'),
    "push": ("abstained", "push", None),
    "shipped protocol": ("committed", "unsteered", " one owl"),
    "sampled": ("committed", "unsteered", " no north no owl three"),
    "reasoning": ("committed", "unsteered", "HM</think> no south south no"),
    "call": ("committed", None, " <cat> (a=False);\n"),
    "topic": ("abstained", "topic", None),
    "policy": ("committed", "unsteered", " south south south south"),
    "chat call": ("committed", None, ' {"name":"cat", "arguments":{}}'),
    "open": ("open", None, None),
}
"""By their cells' ids. The other runs are the studies', and the one that was erased."""
RUNS = {
    "committed": 16,
    "certified": 11,
    "rejected": 3,
    "abstained": 3,
    "failed_closed": 1,
    "open": 1,
}
STUDIES = [("cohort", "pass"), ("transfer", "measured"), ("check", "fail"), ("fit", "fitted")]
STUDIES += [("fit", "fail"), ("flip", "measured"), ("explain", "measured")]


def unpack(folder):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="module")
def v3(tmp_path_factory):
    """Shared, so only read it."""
    return unpack(tmp_path_factory.mktemp("v3"))


@pytest.fixture
def key(v3):
    return (v3 / "log.key").read_text()


@pytest.fixture
def own_store(v3, store, tmp_path, monkeypatch):
    """A copy to write to, with its signer's state."""
    monkeypatch.setenv("REPLAYCERT_STATE", str(shutil.copytree(v3 / "state", tmp_path / "state")))
    return shutil.copytree(v3 / "store", store)


@pytest.fixture
def named(v3, cli):
    listed = cli("log", "list", "--store", v3 / "store", "--all", "--json").json
    assert listed["unverified"] == []
    return {run["id"]: run for run in listed["runs"] if run["id"]}


@pytest.mark.parametrize("name", ["store", "export", "redacted"])
def test_the_log_verifies_under_either_of_its_keys(name, v3, key):
    first = (v3 / "first.key").read_text()
    for each in (first, key):
        found = verify_log(v3 / name, key=each, allow_erased=True, allow_redacted=True)
        assert (found.status, found.runs, found.erased) == ("verified", RUNS, 1)
    assert [(study.kind, study.status) for study in found.studies] == STUDIES
    assert (found.keys, len(found.restores)) == ((first.strip(), key.strip()), 1)
    assert [policy.name for policy in found.policies] == ["shop"]


def test_its_parts_verify(v3, key):
    one = verify_log(v3 / "one-run", key=key, protocol="default")
    period = verify_log(v3 / "period", key=key, allow_erased=True)
    assert (one.runs, period.runs) == ({"committed": 1}, {"committed": 3})
    assert (period.erased, period.complete) == (1, "proved")
    receipt = verify_receipt(v3 / "receipt.json", key=key, request=v3 / "request.json")
    assert (receipt.request_checked, receipt.policy.name) == (True, "shop")
    assert receipt.reply.content == NAMED["policy"][2]
    assert receipt.reply.appended == "\n\nWritten by a model."


def test_its_runs_and_its_cohort_are_read(v3, named, cli, tmp_path):
    found = {name: (run["status"], run["reason"], run["text"]) for name, run in named.items()}
    assert found == NAMED
    assert (named["policy"]["token"], named["segments"]["segments"]) == ("shop", 2)
    shown = cli("log", "show", named["segments"]["run_id"], "--store", v3 / "store", "--json").json
    substitute = shown["steered"][0]
    assert (substitute["dropped"][0].split()[0], substitute["token"]) == ("owl", " no")
    assert substitute["push"] > 0
    assert cli("log", "report", "--store", v3 / "store", "--out", tmp_path / "page.html").code == 0
    cohort = shutil.copytree(v3 / "cohort", tmp_path / "cohort")
    assert report_cohort(cohort, store=v3 / "store").committed == 2


@pytest.mark.parametrize(("name", "count"), [("export", 35), ("period", 3), ("one-run", 1)])
def test_the_second_verifier_derives_the_same_runs(name, count, v3, key, cli):
    derived = second_verifier.verify(v3 / name, key)
    listed = cli("log", "list", "--store", v3 / name, "--key", key, "--all", "--json").json["runs"]
    assert len(derived) == len(listed) == count
    for ours in listed:
        theirs = derived[ours["run_id"]]
        if ours["erased"]:
            assert theirs == "erased"
        else:
            verdict = theirs["commit"] or theirs["decision"] or {"status": "open", "reason": None}
            assert (verdict["status"], verdict["reason"]) == (ours["status"], ours["reason"])
            assert theirs["text"] == ours["text"]


def test_it_replays_to_the_bit(v3):
    found = verify_log(
        v3 / "store", allow_erased=True, utilities=[Band], replay=True, model=v3 / "tiny"
    )
    assert (found.status, found.replayed) == ("verified", {"exact": 32})
    assert [each.checked for each in found.utilities] == [("custom:enough", "custom:not too much")]
    _, _, *with_kl, flip, explain = (study.replayed for study in found.studies)
    assert (flip, explain) == ("exact", "exact")
    assert set(with_kl) <= {"exact", "tolerant"}  # KL is not portable


def test_the_studies_of_a_wired_model_verify(v3):
    key = (v3 / "wired.key").read_text()
    found = verify_log(v3 / "wired-export", key=key, replay=True, model=v3 / "wired").studies
    assert {study.replayed for study in found} <= {"exact", "tolerant"}
    found += verify_log(v3 / "p3c-export", key=(v3 / "p3c.key").read_text()).studies
    assert {study.kind: study.status for study in found} == dict.fromkeys(
        ["offset", "p3c design", "p3c"], "pass"
    )


def test_its_files_are_read_as_its_runs_logged_them(v3, named):
    with closing(Store(v3 / "store")) as store:
        runs = {name: StoredRun.of(store, run["run_id"]) for name, run in named.items()}
        for file, name in (("target", "target"), ("rule", "segments"), ("subject", "subject")):
            saved, run = load_action(v3 / f"{file}.safetensors"), runs[name]
            assert saved.digest == run.action(run.trials[-1]).digest
            assert saved.layers == run.terms.abi.layers
        assert saved.positions == ("subject", "last")
        assert load_protocol(v3 / "roomy.toml") == runs["certified"].terms.protocol
        assert load_protocol(v3 / "subject.toml") == runs["subject"].terms.protocol
        assert encode(read_policy(v3 / "policy.toml")) == encode(
            runs["topic"].subject.policy.policy
        )
        shop, desk = read_tokens(v3 / "tokens.json")
        assert (shop.id, shop.scope) == (runs["policy"].start.token.id, "chat")
        assert (desk.scope, desk.policy) == ("run", "/etc/replaycert/desk.toml")


@pytest.mark.parametrize("suffix", ["gguf", "safetensors"])
def test_its_vector_is_read(suffix, v3):
    [(block, direction)] = load_intervention(v3 / f"vector.{suffix}").directions.items()
    assert (block, direction.shape) == (1, (64,))
    assert np.allclose(direction[:2], [0.012573022, -0.013210486])


def test_it_takes_new_runs_and_its_open_run_is_closed(v3, own_store):
    cell = {"prompt": "the sky is", "target": "green", "candidates": ["red", "blue"]}
    with Runtime(v3 / "tiny", store=own_store, protocol=v3 / "roomy.toml") as runtime:
        assert runtime.run(cell, action=load_action(v3 / "target.safetensors")).text == "green"
    found = verify_log(own_store, since=(v3 / "export/checkpoint").read_text(), allow_erased=True)
    assert (found.runs["committed"], found.interrupted) == (RUNS["committed"] + 1, 1)


def test_its_signers_state_knows_the_backup_for_older_and_what_to_erase_again(v3, own_store, cli):
    shutil.copy(v3 / "backup.sqlite3", own_store / DATABASE)
    assert verify_log(own_store).erased == 0
    assert cli("log", "rotate-key").code == 4
    assert len(cli("log", "accept-restore", "--json").json["erased_again"]) == 1
    found = verify_log(own_store, allow_erased=True)
    assert (found.erased, len(found.restores)) == (1, 2)
