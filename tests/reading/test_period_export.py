"""A period's export proves that it is complete, or says that it cannot."""

import shutil
import threading
from contextlib import closing
from itertools import combinations, combinations_with_replacement
from pathlib import Path

import pytest
from msgspec.structs import replace

from replaycert import EvidenceError, verify_log
from replaycert.audit.entry_range import proved_range
from replaycert.audit.export import ENTRIES_PER_PART, export, export_period, part_path
from replaycert.audit.ledger import Ledger
from replaycert.audit.merkle import prove_inclusion
from replaycert.audit.period import PERIOD_EXPORT, Period, PeriodExport
from replaycert.audit.proofs import RUN_PROOFS, InclusionProof, RunProofs
from replaycert.audit.store import Store
from replaycert.audit.tiles import write_file, write_range
from replaycert.audit.time_order import EntryOutline, latest_time, outline_of
from replaycert.certs.entries import MAX_ENTRY_BYTES, MAX_PROOFS_BYTES, Restore, read_entry
from replaycert.reading.filters import parse_period
from replaycert.wire.encoding import encode
from tests import records
from tests.reading.logs import DAY, at, listed, three_days
from tests.verify import forging, second_verifier

V2 = Path(__file__).parents[1] / "fixtures/v2"
THE_DAY = parse_period(DAY, None, None)


def start(ledger):
    return ledger.start(records.TERMS, records.SUBJECT)


def key_of(ledger):
    return str(ledger.store.verifier())


def size_of(store):
    return store.verifier().open(store.checkpoint()).size


def files(folder):
    return [path for path in sorted(folder.rglob("*")) if path.is_file()]


def restate(folder, store, first, end, period=THE_DAY):
    """As a dishonest exporter would: any range, rightly proved."""
    shutil.rmtree(folder / "stretch", ignore_errors=True)
    write_range(folder, store.entries(end, first))
    stretch = proved_range(store.node, first, end, size_of(store))
    stated = PeriodExport(period=period, parts=0, stretch=stretch)
    write_file(folder, "period", PERIOD_EXPORT.write(stated, 3))


def write_part(folder, store, positions):
    size = size_of(store)
    included = [
        InclusionProof(each, store.entry(each), tuple(prove_inclusion(store.node, each, size)))
        for each in positions
    ]
    write_file(folder, part_path(0), RUN_PROOFS.write(RunProofs(entries=tuple(included)), 1))


@pytest.fixture
def day(ledger, cli, tmp_path):
    ids = three_days(ledger)
    assert "is proved complete" in cli("log", "export", tmp_path / "day", "--day", DAY).out
    return tmp_path / "day", key_of(ledger), ids


@pytest.fixture
def overlapping(ledger, tmp_path):
    """Thirteen entries, of which 2 to 10 are the range. Runs cross both ends of the day."""
    with at("2026-03-13T22:00"):
        start(ledger).decide("deadline")
        early = start(ledger)
    with at("2026-03-14T00:00"):
        first = start(ledger)
        early.decide("deadline")
        first.decide("deadline")
    with at("2026-03-14T23:59:59.999"):
        last = start(ledger)
    with at("2026-03-15T00:00"):
        start(ledger).decide("deadline")
        later = start(ledger)
        last.decide("deadline")
        later.decide("deadline")
        start(ledger)
    export_period(ledger.store, tmp_path / "day", THE_DAY)
    return tmp_path / "day", key_of(ledger), [first.id, last.id]


def test_it_verifies_is_read_and_is_proved_complete(day, cli, tmp_path):
    folder, key, ids = day
    found = verify_log(folder, key=key)
    assert (found.runs, found.entries, found.size) == ({"committed": 2}, 8, 16)
    assert found.complete == "proved"
    assert not any("left out" in what for what in found.not_checked)
    said = cli("verify", folder, "--key", key).out
    assert f"started from {DAY}T00:00:00Z" in said
    assert "  proved complete" in said
    assert listed(cli, "--store", folder, "--key", key) == ids[1:3]
    assert list(second_verifier.verify(folder, key)) == ids[1:3]
    cli("log", "report", "--store", folder, "--key", key, "--out", tmp_path / "page.html")
    assert "It is proved complete" in (tmp_path / "page.html").read_text("utf-8")
    assert "whole log" in cli("verify", folder, "--key", key, "--since", folder / "checkpoint").err


def test_every_range_that_leaves_anything_out_is_refused(overlapping, ledger):
    folder, key, ids = overlapping
    for first, end in combinations_with_replacement(range(14), 2):
        restate(folder, ledger.store, first, end)
        if first <= 2 and end >= 11:
            found = verify_log(folder, key=key)
            assert (found.complete, found.runs) == ("proved", {"abstained": 2})
            assert list(second_verifier.verify(folder, key)) == ids
            continue
        with pytest.raises(EvidenceError) as refused:
            verify_log(folder, key=key)
        assert refused.value.check == ("period" if first < end else "inclusion")
        with pytest.raises(second_verifier.Refused):
            second_verifier.verify(folder, key)


def test_every_choice_of_entries_to_leave_out_of_the_range_is_refused(overlapping, ledger):
    """With each proof that the exporter could give for as many entries as are left."""
    folder, key, _ = overlapping
    entries = list(ledger.store.entries(11, 2))
    for count in range(1, len(entries)):
        for first in (2, 11 - count):
            restate(folder, ledger.store, first, first + count)
            for kept in combinations(entries, count):
                write_range(folder, kept)
                with pytest.raises(EvidenceError):
                    verify_log(folder, key=key)


def test_every_missing_file_and_flipped_byte_of_the_proof_is_refused(overlapping, cli):
    folder, key, _ = overlapping
    for path in files(folder):
        whole = path.read_bytes()
        path.unlink()
        assert cli("verify", folder, "--key", key).code == 4, path
        path.write_bytes(whole)
    whole = (folder / "period").read_bytes()
    for place in range(whole.index(b"parts"), len(whole)):
        spoilt = whole[:place] + bytes([whole[place] ^ 1 << place % 8]) + whole[place + 1 :]
        (folder / "period").write_bytes(spoilt)
        with pytest.raises(EvidenceError):
            verify_log(folder, key=key)


def test_it_cannot_be_passed_off_as_a_longer_period_or_an_earlier_releases(day, ledger, cli):
    folder, key, _ = day

    def refusals():
        commands = ["verify", folder], ["log", "list", "--store", folder]
        return {cli(*command, "--key", key, "--json").json["check"] for command in commands}

    for longer in Period(None, THE_DAY.until), Period(THE_DAY.since, None):
        restate(folder, ledger.store, 3, 13, longer)
        assert refusals() == {"period"}
    write_part(folder, ledger.store, range(4, 8))
    earlier = PeriodExport(version=2, period=THE_DAY, parts=1)
    write_file(folder, "period", PERIOD_EXPORT.write(earlier, 2))
    assert refusals() == {"period"}


def test_a_run_cannot_be_added_beside_the_range(day, ledger):
    folder, key, _ = day
    write_part(folder, ledger.store, [15])
    stated = PERIOD_EXPORT.read((folder / "period").read_bytes(), 3)
    write_file(folder, "period", PERIOD_EXPORT.write(replace(stated, parts=1), 3))
    with pytest.raises(EvidenceError, match="beside its range"):
        verify_log(folder, key=key)


def test_a_narrower_period_is_named_to_the_millisecond(day, ledger, cli):
    folder, key, _ = day
    restate(folder, ledger.store, 3, 13, Period(THE_DAY.since + 1, THE_DAY.until))
    assert f"from {DAY}T00:00:00.001Z" in cli("verify", folder, "--key", key).out


def test_a_certificate_that_may_yet_be_committed_takes_it_to_the_end_of_the_log(ledger, tmp_path):
    with at(f"{DAY}T12:00"):
        run_id = records.certified(ledger)
    with at("2026-03-16T12:00"):
        records.committed(ledger)
        export_period(ledger.store, tmp_path / "before", THE_DAY)
        ledger.commit(run_id, records.FINAL)
    assert verify_log(tmp_path / "before", key=key_of(ledger)).runs == {"certified": 1}
    export_period(ledger.store, tmp_path / "after", THE_DAY)
    assert verify_log(tmp_path / "after", key=key_of(ledger)).runs == {"committed": 1}
    restate(tmp_path / "after", ledger.store, 0, 7)
    with pytest.raises(EvidenceError, match="has not ended"):
        verify_log(tmp_path / "after", key=key_of(ledger))


@pytest.mark.parametrize(
    ("flags", "runs", "complete"),
    [
        (["--until", DAY], 3, "proved"),
        (["--since", DAY], 3, "so far"),
        (["--day", "2026-03-15"], 1, "so far"),
        (["--day", "2020-01-01"], 0, "proved"),
        (["--day", "2030-01-01"], 0, "so far"),
        (["--since", f"{DAY}T01:00", "--until", f"{DAY}T02:00"], 0, "proved"),
    ],
)
def test_a_period_may_be_open_or_empty(flags, runs, complete, day, cli, tmp_path):
    folder, key = tmp_path / "other", day[1]
    wrote = cli("log", "export", folder, *flags, "--json").json
    found = verify_log(folder, key=key)
    assert (wrote["runs"], wrote["complete"]) == (runs, complete)
    assert (sum(found.runs.values()), found.complete) == (runs, complete)
    assert len(second_verifier.verify(folder, key)) == runs
    said = cli("verify", folder, "--key", key).out
    assert ("last entry is of 2026-03-15T00:00:00Z" in said) == (complete == "so far")


def test_a_period_of_an_empty_log(ledger, tmp_path):
    export_period(ledger.store, tmp_path / "day", THE_DAY)
    assert verify_log(tmp_path / "day", key=key_of(ledger)).complete == "so far"


def test_a_range_of_several_files(day, ledger, tmp_path, monkeypatch):
    monkeypatch.setattr("replaycert.audit.tiles.WIDTH", 3)
    export_period(ledger.store, tmp_path / "other", THE_DAY)
    assert len(files(tmp_path / "other/stretch")) == 4
    assert verify_log(tmp_path / "other", key=day[1]).runs == {"committed": 2}


def test_no_blob_of_a_run_outside_the_period_leaves(day, ledger):
    folder, _, ids = day
    entries = [read_entry(data) for each in ids[1:3] for _, data in ledger.store.entries_of(each)]
    own = {name.hex() for entry in entries for _, name in ledger.store.blobs.references(entry)}
    assert {path.parent.name + path.name for path in files(folder / "blobs")} == own


def test_it_can_be_redacted_and_takes_no_filter(day, cli, tmp_path):
    _, key, ids = day
    command = "log", "export", tmp_path / "other", "--day", DAY
    assert "not both" in cli(*command, "--run", ids[0]).err
    assert cli(*command, "--status", "committed").code == 2
    cli(*command, "--redact")
    assert not (tmp_path / "other/blobs").exists()
    assert cli("verify", tmp_path / "other", "--key", key).code == 4
    found = verify_log(tmp_path / "other", key=key, allow_redacted=True)
    assert (found.runs, found.complete) == ({"committed": 2}, "proved")


@pytest.mark.parametrize(
    ("period", "complete"),
    [("2026-03-14", "proved"), ("2026-03-15", "restored"), ("2026-03-17", "proved")],
)
def test_a_restore_that_may_have_lost_runs_of_the_period_is_said(
    period, complete, ledger, tmp_path
):
    three_days(ledger)
    with ledger.writing() as batch:
        time = parse_period("2026-03-16", None, None).since
        batch.entries.append(Restore(step=0, time=time, lost_size=20, lost_root=bytes(32)))
    with at("2026-03-18T00:00"):
        records.committed(ledger)
    export_period(ledger.store, tmp_path / "day", parse_period(period, None, None))
    assert verify_log(tmp_path / "day", key=key_of(ledger)).complete == complete


def test_later_erasures_of_its_runs_come_with_it_and_cannot_be_left_out(day, ledger, cli, tmp_path):
    _, key, ids = day
    for run_id in ids[0], ids[1], ids[3]:
        assert cli("log", "erase", "--run", run_id).code == 0
    folder = tmp_path / "erased"
    export_period(ledger.store, folder, THE_DAY)
    assert cli("verify", folder, "--key", key, "--json").json["check"] == "erased"
    found = verify_log(folder, key=key, allow_erased=True)
    assert (found.complete, found.erased, found.entries) == ("proved", 1, 9)
    restate(folder, ledger.store, 3, 13)
    with pytest.raises(EvidenceError, match="is missing"):
        verify_log(folder, key=key, allow_erased=True)


def test_either_key_verifies_it_after_a_later_rotation(day, ledger, cli, tmp_path):
    assert cli("log", "rotate-key").code == 0
    export_period(ledger.store, tmp_path / "rotated", THE_DAY)
    assert key_of(ledger) != day[1]
    for key in day[1], key_of(ledger):
        assert verify_log(tmp_path / "rotated", key=key).complete == "proved"


def test_the_first_entry_in_order_follows_the_latest_of_an_earlier_format():
    def stored(version, time):
        return encode(EntryOutline("progress", version, time))

    assert latest_time([stored(2, 5), b"damaged", stored(2, 9), stored(1, 7)]) == 9
    assert latest_time([stored(2, 5), stored(3, 6), stored(2, 99)]) == 6


def test_a_clock_that_steps_back_leaves_the_log_in_order(ledger, store, tmp_path):
    three_days(ledger)
    behind = pytest.warns(RuntimeWarning, match="the clock is behind the log")
    with behind, at(f"{DAY}T12:00"), closing(Ledger(store)) as other_process:
        records.committed(other_process)
    assert verify_log(store).runs == {"committed": 5}
    for name, period in ("day", THE_DAY), ("next", Period(THE_DAY.until)):
        export_period(ledger.store, tmp_path / name, period)
        assert verify_log(tmp_path / name, key=key_of(ledger)).runs == {"committed": 2}


def test_writers_that_wait_for_each_other_leave_the_log_in_order(ledger, store):
    def write():
        with closing(Ledger(store)) as own:
            for _ in range(5):
                start(own).decide("deadline")

    threads = [threading.Thread(target=write) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    times = [outline_of(data).time for data in ledger.store.entries(40)]
    assert times == sorted(times)


def test_a_log_that_is_signed_out_of_order_is_refused(tmp_path):
    def late(batch):
        return replace(forging.start()(batch), time=1)

    assert forging.refusals(tmp_path, late, forging.decision()) == {"time"}


def test_a_range_that_is_signed_out_of_order_is_neither_written_nor_accepted(
    day, ledger, tmp_path, monkeypatch
):
    folder, key, _ = day
    monkeypatch.setattr("replaycert.audit.store.in_order", lambda entries, _: entries)
    with at("2026-03-13T00:00"):
        start(ledger)
    with pytest.raises(EvidenceError, match="before that of an earlier entry"):
        export_period(ledger.store, tmp_path / "other", THE_DAY)
    restate(folder, ledger.store, 3, 17)
    write_file(folder, "checkpoint", ledger.store.checkpoint())
    with pytest.raises(EvidenceError, match="before that of an earlier entry"):
        verify_log(folder, key=key)


def test_an_earlier_releases_export_verifies_and_is_not_proved_complete(cli, tmp_path):
    folder, key = shutil.copytree(V2 / "period", tmp_path / "period"), V2 / "log.key"
    done = cli("verify", folder, "--key", key)
    assert (done.code, "not proved complete" in done.out) == (0, True)
    other = PeriodExport(version=2, period=Period(0, 1), parts=1)
    write_file(folder, "period", PERIOD_EXPORT.write(other, 2))
    assert cli("verify", folder, "--key", key, "--json").json["check"] == "period"


def test_an_edge_in_an_earlier_format_proves_nothing_and_studies_stay_behind(cli, tmp_path):
    with closing(Store(shutil.copytree(V2 / "store", tmp_path / "old"))) as old:
        key, entries = str(old.verifier()), list(map(read_entry, old.entries(size_of(old))))
        middle = entries[len(entries) // 2].time
        periods = {"early": Period(None, middle), "late": Period(middle), "all": Period(0)}
        for name, period in periods.items():
            export_period(old, tmp_path / name, period)
        export(old, tmp_path / "whole")
    found = {name: verify_log(tmp_path / name, key=key) for name in [*periods, "whole"]}
    runs = {name: sum(each.runs.values()) for name, each in found.items()}
    assert (found["late"].complete, found["all"].complete) == ("unproved", "so far")
    assert runs["early"] + runs["late"] == runs["all"] == runs["whole"]
    held = {path.parent.name + path.name for path in files(tmp_path / "all/blobs")}
    inputs = {name.hex() for entry in entries for name in getattr(entry, "inputs", ())}
    assert inputs
    assert (held & inputs, found["all"].studies) == (set(), ())


def test_the_largest_part_can_be_read():
    largest = InclusionProof(2**31, bytes(MAX_ENTRY_BYTES), (bytes(32),) * 64)
    part = RUN_PROOFS.write(RunProofs(entries=(largest,) * ENTRIES_PER_PART), 1)
    assert len(part) <= MAX_PROOFS_BYTES
