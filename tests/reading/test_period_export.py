import pytest

from replaycert import verify_log
from replaycert.audit.export import ENTRIES_PER_PART
from replaycert.audit.period import PERIOD_EXPORT, Period, PeriodExport
from replaycert.audit.proofs import RUN_PROOFS, Included, RunProofs
from replaycert.certs.entries import MAX_ENTRY_BYTES, MAX_PROOFS_BYTES
from tests.reading.logs import DAY, listed, three_days


@pytest.fixture
def day(ledger, cli, tmp_path, monkeypatch):
    """Two runs of four entries, in three parts."""
    monkeypatch.setattr("replaycert.audit.export.ENTRIES_PER_PART", 3)
    ids = three_days(ledger)
    assert "cannot prove that nothing" in cli("log", "export", tmp_path / "day", "--day", DAY).out
    return tmp_path / "day", str(ledger.store.verifier()), ids


def test_it_verifies_is_read_and_says_what_it_cannot_prove(day, cli, tmp_path):
    folder, key, ids = day
    found = verify_log(folder, key=key)
    assert (found.runs, found.entries, found.size) == ({"committed": 2}, 8, 16)
    assert any("left out" in what for what in found.not_checked)
    assert f"started from {DAY}T00:00:00Z" in cli("verify", folder, "--key", key).out
    assert listed(cli, "--store", folder, "--key", key) == ids[1:3]
    cli("log", "report", "--store", folder, "--key", key, "--out", tmp_path / "page.html")
    assert "cannot prove that nothing was left out" in (tmp_path / "page.html").read_text("utf-8")
    assert "whole log" in cli("verify", folder, "--key", key, "--since", folder / "checkpoint").err


@pytest.mark.parametrize(
    ("damage", "check"),
    [
        (lambda folder: (folder / "parts/2").unlink(), "inclusion"),
        (lambda folder: (folder / "period").unlink(), "inclusion"),
        (
            lambda folder: (folder / "parts/2").write_bytes((folder / "parts/0").read_bytes()),
            "order",
        ),
        (
            lambda folder: (folder / "parts/0").write_bytes(
                (folder / "parts/0").read_bytes().replace(b"sdpa", b"sdpb")
            ),
            "inclusion",
        ),
        (
            lambda folder: (folder / "period").write_bytes(
                PERIOD_EXPORT.write(PeriodExport(period=Period(0, 1), parts=3), 2)
            ),
            "period",
        ),
    ],
)
def test_damage_fails_verifying_and_reading(damage, check, day, cli):
    folder, key, _ = day
    damage(folder)
    for command in (["verify", folder], ["log", "list", "--store", folder]):
        assert cli(*command, "--key", key, "--json").json["check"] == check


def test_it_can_be_redacted_and_refuses_what_it_cannot_be(day, cli, tmp_path):
    _, key, ids = day
    export = "log", "export", tmp_path / "other"
    assert "nothing to export" in cli(*export, "--day", "2020-01-01").err
    assert "not both" in cli(*export, "--day", DAY, "--run", ids[0]).err
    cli(*export, "--since", DAY, "--redact")
    assert cli("verify", tmp_path / "other", "--key", key).code == 4
    assert verify_log(tmp_path / "other", key=key, allow_redacted=True).runs == {"committed": 3}


def test_the_largest_part_can_be_read():
    largest = Included(2**31, bytes(MAX_ENTRY_BYTES), (bytes(32),) * 64)
    part = RUN_PROOFS.write(RunProofs(entries=(largest,) * ENTRIES_PER_PART), 1)
    assert len(part) <= MAX_PROOFS_BYTES
