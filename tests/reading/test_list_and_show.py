import shutil

import pytest
from msgspec.structs import replace

from replaycert import BadInput, Cell
from replaycert.audit.export import export
from replaycert.audit.tiles import blob_path
from replaycert.certs.entries import RELEASE, Conclusion
from replaycert.reading.filters import parse_period
from replaycert.reading.selection import Selection
from replaycert.reading.wording import turns_of
from replaycert.wire.encoding import digest
from tests import records
from tests.reading.logs import DAY, FALLBACK, edit, listed, three_days
from tests.verify.forging import commit, decision, forge, start


def test_a_store_and_its_export_list_alike(desk, cli):
    store, whole = (cli("log", "list", *desk.flags(n), "--json").json for n in ("store", "whole"))
    assert (store["runs"], store["totals"]) == (whole["runs"], whole["totals"])
    first = whole["runs"][0]
    assert (first["id"], first["text"], first["time"]) == (7, desk.steered.text, f"{DAY}T09:30:00Z")
    assert first["steered"] == desk.steered.to_dict()["steered"] != []
    energies = [run.action.energy for run in (desk.steered, desk.chat, desk.uncommitted)]
    totals = whole["totals"]
    assert totals["statuses"] == {"committed": 2, "certified": 1, "abstained": 1}
    assert totals["steered"] == 3
    assert (totals["energy"], totals["most_energy"]) == pytest.approx(
        (sum(energies), max(energies))
    )
    assert "unsigned index" in str(store["verified"]["not_checked"])
    assert "unsigned index" not in str(whole["verified"])


@pytest.mark.parametrize("source", ["store", "whole"])
def test_each_filter(source, desk, cli):
    def found(*flags):
        return listed(cli, *desk.flags(source), *flags)

    steered = desk.steered, desk.chat, desk.uncommitted
    every = [run.run_id for run in (*steered, desk.abstained)]
    assert found("--status", "abstained", "--status", "certified") == every[2:]
    assert (found("--id", 7), found("--id", "<b>turns"), found("--id", "%")) == (
        every[:1],
        every[1:2],
        [],
    )
    assert found("--steered") == every[:3]
    assert (
        found("--policy", "desk")
        == found("--policy", desk.chat.policy.digest.hex()[:6].upper())
        == every
    )
    assert found("--policy", "des") == found("--study", "abcdef") == []
    assert found("--steered", "--status", "committed", "--limit", 1) == every[1:2]
    by_energy = sorted(steered, key=lambda run: -run.action.energy)
    assert found("--hardest") == [run.run_id for run in by_energy]


def test_one_command_says_what_was_steered_on_a_day_and_how_hard(desk, cli):
    done = cli("log", "list", *desk.flags("whole"), "--day", DAY, "--hardest")
    assert f"energy {desk.steered.action.energy:.3g}" in done.out
    assert "«" in done.out
    assert "\u202e" not in done.out
    assert f"from {DAY}T00:00:00Z and before 2026-03-15T00:00:00Z" in done.err


def test_a_period_holds_its_beginning_and_not_its_end(ledger, cli):
    ids = three_days(ledger)
    assert listed(cli, "--day", DAY) == listed(cli, "--since", DAY, "--until", DAY) == ids[1:3]
    assert listed(cli, "--until", f"{DAY}T00:00") == ids[:1]
    assert listed(cli, "--since", "2026-03-15T02:00+02:00") == ids[3:]
    assert parse_period("yesterday", None, None).until == parse_period("today", None, None).since


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--day", "14/03/2026"], "is a date like"),
        (["--since", "noon"], "or a time like"),
        (["--day", DAY, "--until", DAY], "whole period"),
        (["--since", DAY, "--until", "2026-03-13"], "period is empty"),
        (["--status", "done"], "a status is one of"),
        (["--study", "a*"], "hexadecimal digits"),
        (["--id", "\udcff"], "UTF-8"),
        (["--limit", 1, "--all"], "not both"),
        ([], "there is no store"),
    ],
)
def test_bad_input_is_refused_by_name(flags, cause, cli):
    done = cli("log", "list", *flags)
    assert (done.code, cause in done.err) == (2, True)


def test_a_filtered_list_is_bounded_and_says_so(ledger, cli, monkeypatch):
    monkeypatch.setattr("replaycert.cli.log.FILTERED_RUNS", 1)
    ids = three_days(ledger)
    assert listed(cli) == listed(cli, "--steered", "--all") == ids
    done = cli("log", "list", "--steered")
    assert done.out.startswith(ids[-1])
    assert "4: 4 committed" in done.err
    assert "1 of them" in done.err


def test_show_gives_the_whole_conversation_and_the_id(desk, cli):
    out = cli("log", "show", desk.chat.run_id[:8], *desk.flags("whole")).out
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert lines[:5] == [
        "id <b>turns",
        "system: one small owl",
        "user: red cat",
        "blue dog",
        "assistant: old green",
    ]
    assert "\u202e" not in out
    shown = cli("log", "show", desk.chat.run_id, *desk.flags("whole"), "--json").json
    assert shown.items() >= desk.chat.to_dict().items()
    assert (len(shown["cell"]["messages"]), shown["whole_policy"]["fallback"]) == (4, FALLBACK)


def test_tools_and_their_calls_are_part_of_the_conversation():
    call = {"id": "c1", "function": {"name": "look", "arguments": {"at": "sky"}}}
    messages = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "grey"},
    ]
    cell = {"messages": messages, "tools": [{"name": "look"}], "target": "a"}
    assert turns_of(Cell.parse(cell | {"chat_template_kwargs": {"think": False}})) == [
        ("tool offered", '{"name": "look"}'),
        ("settings", '{"think": false}'),
        ("assistant", 'calls look({"at": "sky"}) as c1'),
        ("tool (c1)", "grey"),
    ]


def test_the_fallback_is_never_the_reply(desk, cli):
    show = "log", "show", desk.abstained.run_id, *desk.flags("store")
    assert f"the operator's text, not the model's: {FALLBACK}" in cli(*show).out
    assert cli(*show, "--json").json["text"] is None


def test_an_uncommitted_reply_is_not_listed_or_shown(desk, cli):
    for command in (
        ["list", "--status", "certified", "--steered"],
        ["show", desk.uncommitted.run_id],
    ):
        for form in ([], ["--json"]):
            out = cli("log", *command, *desk.flags("whole"), *form).out
            assert "[c]a[t]" in out
            assert not any(spelt in out for spelt in (" cat", '"cat', "«"))


def test_a_redacted_export_gives_the_figures_without_the_text(desk, cli):
    shut, whole = (cli("log", "list", *desk.flags(n), "--json").json for n in ("redacted", "whole"))
    sizes = dict.fromkeys(["energy", "most_energy"])
    assert shut["totals"] | sizes == whole["totals"] | sizes
    for stated, true in zip(shut["runs"][:3], whole["runs"], strict=False):
        assert stated["energy"] == float(f"{stated['energy']:.0e}") > true["energy"]
        assert stated["steered_steps"] == true["steered_steps"]
    assert {(r["withheld"], r["prompt"], r["text"]) for r in shut["runs"]} == {(True, None, None)}
    shown = cli("log", "show", desk.steered.run_id, *desk.flags("redacted"))
    assert (shown.code, "(text withheld)" in shown.out, "energy" in shown.out) == (0, True, True)
    refused = cli("log", "list", *desk.flags("redacted"), "--id", 7)
    assert (refused.code, "withholds the ids" in refused.err) == (2, True)


def test_a_release_that_cannot_be_checked_is_not_shown(cli, tmp_path):
    lie = replace(records.RELEASE, text="never certified")
    reading = (
        "--store",
        tmp_path,
        "--key",
        forge(tmp_path, start(), decision(), commit(release=lie)),
    )
    assert cli("log", "list", *reading, "--json").json["unverified"][0]["check"] == "release"
    (tmp_path / blob_path(records.SUBJECT.digest)).unlink()
    assert (tmp_path / blob_path(digest("release", RELEASE.write(lie, 1)))).exists()
    found = cli("log", "list", *reading, "--json").json
    assert (found["runs"], found["unverified"][0]["check"]) == ([], "blob")


def test_a_signed_verdict_that_its_evidence_does_not_give_is_not_shown(cli, tmp_path):
    missed = records.restored(), records.opened(), records.trial(leads=(0.1,))
    reading = "--store", tmp_path, "--key", forge(tmp_path, start(), decision(*missed))
    done = cli("log", "list", *reading)
    assert (done.code, done.out, "entry 1 fails `verdict`" in done.err) == (4, "", True)
    assert cli("log", "show", "a" * 32, *reading).code == 4


@pytest.mark.parametrize(
    ("statement", "check"),
    [
        (
            "UPDATE entries SET data = (SELECT max(data) FROM entries) WHERE position = 0",
            "inclusion",
        ),
        ("UPDATE entries SET position = -1 WHERE position = 3", "inclusion"),
        ("UPDATE entries SET id = 'hidden' WHERE position = 3", "index"),
        ("UPDATE runs SET energy = 9 WHERE position = 0", "index"),
        ("UPDATE runs SET status = 'open', energy = NULL WHERE position = 0", "index"),
        ("UPDATE runs SET id = printf('%032d', 0) WHERE position = 0", "index"),
    ],
)
def test_a_damaged_run_is_named_and_hides_no_other(statement, check, ledger, store, cli):
    ids = three_days(ledger)
    edit(store, statement)
    done = cli("log", "list", "--json")
    assert (done.code, [each["check"] for each in done.json["unverified"]]) == (4, [check])
    assert [row["run_id"] for row in done.json["runs"]] == ids[1:]


def test_a_store_that_has_lost_its_text_is_not_taken_for_a_redacted_one(ledger, store, cli):
    run_id = records.committed(ledger)
    edit(store, f"DELETE FROM blobs WHERE digest = x'{records.SUBJECT.digest.hex()}'")
    assert cli("log", "show", run_id, "--json").json["check"] == "blob"


def test_an_export_needs_its_key_and_its_tiles(desk, ledger, cli, tmp_path):
    copy = shutil.copytree(desk.folder / "whole", tmp_path / "copy")
    assert "needs --key" in cli("log", "list", "--store", copy).err
    assert "is an export" in cli("log", "key", "--store", copy).err
    other = ledger.store.verifier()
    for source in (copy, desk.folder / "store"):
        assert (
            cli("log", "list", "--store", source, "--key", other, "--json").json["check"]
            == "signature"
        )
    [tile] = (copy / "tile/entries").rglob("*.p/*")
    tile.write_bytes(tile.read_bytes().replace(b"desk", b"disk"))
    assert cli("log", "list", "--store", copy, "--key", desk.key, "--json").json["check"] == "root"


@pytest.mark.parametrize("source", ["store", "export"])
def test_studies_are_listed_and_shown_with_their_verdicts_recomputed(source, v1, cli):
    reading = "--store", v1 / source, "--key", v1 / "log.key", "--json"
    studies = cli("log", "list", *reading).json["studies"]
    assert [(each["kind"], each["status"], each["recomputed"]) for each in studies[:3]] == [
        ("cohort", "pass", False),
        ("check", "fail", False),
        ("explain", "pass", False),
    ]
    for study in studies[:3]:
        shown = cli("log", "show", study["study_id"][:8], *reading).json
        assert (shown["status"], shown["recomputed"]) == (study["status"], True)
    assert len(cli("log", "list", *reading[:-1], "--limit", 1).out.splitlines()) == 1
    cohort = cli("log", "list", *reading, "--study", studies[0]["study_id"][:6]).json
    assert (cohort["studies"], len(cohort["runs"])) == (studies[:1], 2)
    for flags in (["--day", DAY], ["--status", "committed"]):
        assert cli("log", "list", *reading, *flags).json["studies"] == []


def test_a_study_whose_signed_verdict_is_false_is_not_shown(ledger, cli, model, tmp_path):
    (cells := tmp_path / "cells.jsonl").write_text('{"prompt": "the sky is", "target": "red"}')
    cli("cohort", "seal", cells, "--model", model, "--out", tmp_path / "out")
    [study] = ledger.store.index.studies()
    with ledger.writing() as batch:
        batch.entries.append(Conclusion(study_id=study, step=1, time=0, status="pass", reasons=()))
    assert cli("log", "show", study, "--json").json["check"] == "verdict"
    done = cli("log", "report", "--out", tmp_path / "page.html", "--json")
    assert (done.code, done.json["unverified"][0]["id"]) == (4, study)


def test_a_one_run_export_is_read_and_says_what_it_lacks(v1, cli):
    done = cli("log", "list", "--store", v1 / "one-run", "--key", v1 / "log.key")
    assert len(done.out.splitlines()) == 1
    assert "the rest of the log" in done.err


def test_a_date_outside_the_log_s_range_is_no_crash():
    assert parse_period(None, "0001-01-01", "9999-12-31").holds(0)
    with pytest.raises(BadInput, match="empty"):
        parse_period("1900-01-01", None, None)


def test_a_run_may_go_on_while_it_is_listed(ledger, cli, monkeypatch):
    run_id, totals = records.certified(ledger), Selection.totals

    def after_its_commit(selection):
        ledger.commit(run_id, records.FINAL)
        return totals(selection)

    monkeypatch.setattr(Selection, "totals", after_its_commit)
    assert listed(cli) == [run_id]


def test_a_steered_run_cannot_be_hidden_by_losing_its_action(ledger, cli, tmp_path):
    run_id, folder = records.committed(ledger), tmp_path / "export"
    export(ledger.store, folder)
    (folder / blob_path(records.CERTIFIED.action)).unlink()
    reading = "--store", folder, "--key", ledger.store.verifier(), "--json"
    for command in (["list", "--hardest"], ["report", "--steered", "--out", tmp_path / "p.html"]):
        done = cli("log", *command, *reading)
        assert (done.code, [each["id"] for each in done.json["unverified"]]) == (4, [run_id])


def test_a_run_cannot_be_hidden_from_a_filter_by_damaging_its_cell(ledger, cli, tmp_path):
    records.committed(ledger)
    export(ledger.store, tmp_path / "export")
    (tmp_path / "export" / blob_path(records.SUBJECT.digest)).write_bytes(b"damaged")
    reading = "--store", tmp_path / "export", "--key", ledger.store.verifier(), "--json"
    assert cli("log", "list", "--id", 7, *reading).json["check"] == "blob"


def test_show_says_that_a_store_s_index_found_the_entries(ledger, cli):
    assert "unsigned index" in cli("log", "show", records.committed(ledger)).out


def test_a_store_that_keeps_a_checkpoint_is_still_a_store(ledger, store, cli):
    run_id = records.committed(ledger)
    (store / "checkpoint").write_bytes(ledger.store.checkpoint())
    assert listed(cli) == [run_id]
