"""What a redacted export gives away, what a missing blob means, and who may read the files."""

import os
import stat
import struct
from contextlib import closing

import pytest

from replaycert import Action, Cohort, EvidenceError, explain, verify_log
from replaycert.audit.store import Store
from replaycert.audit.stored_run import StoredRun
from replaycert.audit.tiles import blob_path
from replaycert.certs.summary import _rounded_up
from replaycert.wire.encoding import encode
from tests import records
from tests.cells import EASY, GIVEN, PROMPT
from tests.reading.logs import edit

BANNED = {"prompt": PROMPT, "rule": {"never": ["grey"], "max_tokens": 3}}


@pytest.fixture
def exported(cli, tmp_path):
    def export(name, *flags):
        done = cli("log", "export", tmp_path / name, *flags, "--json").json
        return tmp_path / name, done["key"]

    return export


def stored(store, run_id):
    with closing(Store(store)) as opened:
        run = StoredRun.of(opened, run_id)
        return run, list(run.events())


def test_a_redacted_export_holds_no_number_and_no_action(runtime, store, exported, tmp_path):
    outcomes = [runtime.run(EASY), runtime.run(BANNED)]
    Cohort([EASY], tmp_path / "cohort", model=runtime, first_proposal=outcomes[0].action).run()
    explain(outcomes[0].run_id, tmp_path / "explain", model=runtime, others=["blue"], controls=1)
    folder, key = exported("redacted", "--redact")
    assert not (folder / "blobs").exists()
    public = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
    for outcome in outcomes:
        halves = outcome.certificate.fp32, outcome.certificate.bf16
        numbers = [n for half in halves for n in (*half.scores, *half.unsteered, *half.leads)]
        numbers += outcome.action.energy, stored(store, outcome.run_id)[1][0].largest_logit
        settings = encode(outcome.protocol)  # BF16 is coarse enough to hit one of these by chance
        telling = [n for n in numbers if struct.pack(">d", n) not in settings]
        assert telling
        assert [n for n in telling if struct.pack(">d", n) in public] == []
        assert outcome.action.digest not in public
    found = verify_log(folder, key=key, allow_redacted=True)
    assert found.runs == {"committed": 3}
    assert [(each.kind, each.needs) for each in found.studies] == [
        ("cohort", None),
        ("explain", None),
    ]
    assert any(what.startswith("the gates") for what in found.not_checked)
    with pytest.raises(EvidenceError, match="protocol is withheld"):
        verify_log(folder, key=key, allow_redacted=True, protocol="default")


def test_the_same_run_twice_shares_no_digest(runtime, store):
    first, second = (stored(store, runtime.run(EASY).run_id)[0] for _ in range(2))
    assert first.verdict.action != second.verdict.action
    assert first.decision.trajectory != second.decision.trajectory


def test_it_states_each_gate_and_the_energy_rounded_up(runtime, exported, cli):
    outcome = runtime.run(EASY)
    folder, key = exported("redacted", "--redact")
    shown = cli("log", "show", outcome.run_id, "--store", folder, "--key", key, "--json").json
    assert shown["energy"] == _rounded_up(outcome.action.energy) > outcome.action.energy
    last = shown["proposals"][-1]
    assert (last["failed"], last["action"], last["bf16"]["margin"]) == (None, None, True)
    page = folder.with_name("page.html")
    assert cli("log", "report", "--store", folder, "--key", key, "--out", page).code == 0


@pytest.mark.parametrize(
    ("energy", "public"), [(0.0, 0.0), (0.002, 0.002), (0.00201, 0.003), (0.0991, 0.1)]
)
def test_an_energy_is_rounded_up_to_one_digit(energy, public):
    assert _rounded_up(energy) == public


@pytest.mark.parametrize("part", ["subject", "release", "action"])
def test_one_missing_private_blob_is_damage_in_every_command(
    part, runtime, store, exported, cli, tmp_path
):
    runtime.run(GIVEN)
    run, _ = stored(store, runtime.run(EASY).run_id)
    folder, key = exported("export")
    names = {"subject": run.terms.subject, "release": run.commit.release}
    (folder / blob_path(names.get(part, run.verdict.action))).unlink()
    source = "--store", folder, "--key", key
    assert cli("verify", folder, "--key", key, "--allow-redacted").code == 4
    assert cli("log", "show", run.id, *source).code == 4
    assert cli("log", "list", *source).code == 4
    assert cli("log", "report", *source, "--out", tmp_path / "page.html").code == 4
    assert "redacted" not in (tmp_path / "page.html").read_text("utf-8")


def test_damage_to_a_run_that_is_only_counted_is_named_too(runtime, store, exported, cli, tmp_path):
    run, _ = stored(store, runtime.run(GIVEN).run_id)
    runtime.run(EASY)
    folder, key = exported("export")
    (folder / blob_path(run.commit.release)).unlink()
    for command in (["list"], ["report", "--out", tmp_path / "page.html"]):
        done = cli("log", *command, "--store", folder, "--key", key, "--limit", 1, "--json")
        assert (done.code, [each["id"] for each in done.json["unverified"]]) == (4, [run.id])


@pytest.mark.parametrize("flags", [[], ["--redact"], ["--redact", "--since", "2020-01-01"]])
def test_no_export_hides_that_its_store_is_damaged(flags, ledger, store, cli, tmp_path):
    records.committed(ledger)
    edit(store, f"DELETE FROM blobs WHERE digest = x'{records.CERTIFIED.action.hex()}'")
    done = cli("log", "export", tmp_path / "export", *flags, "--json")
    assert (done.code, done.json["check"]) == (4, "blob")
    assert not list(tmp_path.glob("*export*"))


def test_a_final_replay_that_differed_is_no_damage(ledger, exported):
    other = records.final(Action(records.ACTION.values / 2))
    ledger.commit(records.certified(ledger), records.FINAL._replace(trial=other))
    folder, key = exported("export")
    assert verify_log(folder, key=key).runs == {"failed_closed": 1}


def test_sqlites_journal_is_as_private_as_its_store(ledger, store):
    with ledger.store.trial_write(grows=True):
        assert stat.S_IMODE((store / "log.sqlite3-journal").stat().st_mode) == 0o600


def test_whatever_holds_text_is_its_owners_alone(model, store, exported, cli, tmp_path):
    before = os.umask(0o022)
    try:
        store.mkdir()
        run = cli("run", "--prompt", PROMPT, "--target", "grey", "--model", model, "--json").json
        cli("log", "show", run["run_id"], "--save-action", tmp_path / "action")
        folder, _ = exported("export")
        cli("log", "report", "--out", tmp_path / "page.html")
    finally:
        os.umask(before)
    made = [
        *store.iterdir(),
        folder,
        *folder.rglob("*"),
        tmp_path / "page.html",
        tmp_path / "action",
    ]
    assert [path for path in made if stat.S_IMODE(path.stat().st_mode) & 0o077] == []
