"""Runs in segments: one committed, and three that released only the beginning of that reply."""

import shutil
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import pytest
from msgspec.structs import replace

from replaycert import EvidenceError, Outcome, Runtime, verify_log
from replaycert.audit.store import Store
from replaycert.audit.stored_run import StoredRun
from replaycert.engine.reply_sequence import ReplySequence
from tests.rules.asking import ROOMY, ask
from tests.verify import second_verifier

RULE = {"never": ["small", "owl"], "max_tokens": 48}


class Log(NamedTuple):
    whole: Outcome
    partial: dict[str, str]
    """Run ids, by how each ended."""
    folder: Path


def after_two_segments(runtime, store):
    job = runtime.start(ask(**RULE), protocol=ROOMY, commit=True)
    with closing(Store(store)) as opened:
        while len(StoredRun.of(opened, job.run_id).segments) < 2:
            assert job.step()
    return job


@pytest.fixture(scope="module")
def made(model, tmp_path_factory):
    store = tmp_path_factory.mktemp("segments") / "store"
    with Runtime(model, store=store) as runtime:
        whole = runtime.run(ask(**RULE), protocol=ROOMY)
        cancelled = after_two_segments(runtime, store)
        cancelled.cancel()
        poor = ask(**RULE, max_energy=0.7 * whole.action.energy)
        partial = {
            "cancelled": cancelled.result().run_id,
            "exhausted": runtime.run(poor, protocol=ROOMY).run_id,
            "interrupted": after_two_segments(runtime, store).run_id,
        }
    return Log(whole, partial, store)


@pytest.fixture
def log(made, store):
    shutil.copytree(made.folder, store)
    return made


def test_a_committed_reply_is_shown_whole_with_its_segments_and_admissions(log, cli):
    shown = cli("log", "show", log.whole.run_id, "--json").json
    assert (shown["text"], shown["partial_text"], shown["segments"]) == (log.whole.text, None, 3)
    reached = [admission["steps"] for admission in shown["admissions"]]
    assert reached == sorted(set(reached))
    assert {step - 1 for step in reached} <= {each.step for each in log.whole.steered}
    said = cli("log", "show", log.whole.run_id).out
    assert f"past a miss: {len(reached)} at tier 1" in said
    assert "its commit released the whole" in said


@pytest.mark.parametrize("reason", ["cancelled", "exhausted", "interrupted"])
def test_a_run_that_ended_midway_is_shown_with_what_it_released(reason, log, cli):
    shown = cli("log", "show", log.partial[reason], "--json").json
    text = shown["partial_text"]
    assert (shown["reason"], shown["text"]) == (reason, None)
    assert log.whole.text.startswith(text)
    assert 0 < len(text) < len(log.whole.text)
    steered = [each.step for each in log.whole.steered if each.start < len(text)]
    assert [each["step"] for each in shown["steered"]] == steered
    assert shown["steered_steps"] == len(steered)
    values = log.whole.action.values[: len(steered)]
    assert shown["energy"] == pytest.approx((values**2).sum(), rel=1e-5)
    said = cli("log", "show", log.partial[reason]).out
    assert "and the rest was not" in said
    assert text in said.replace("«", "").replace("»", "")


def test_a_miss_that_the_reply_got_past_is_not_given_as_why_it_ended(log, cli):
    cancelled = cli("log", "show", log.partial["cancelled"], "--json").json
    assert (cancelled["certificate"], cancelled["proposals"][0]["failed"]) == (None, "obeys")
    assert "At its closest" not in cancelled["detail"]
    exhausted = cli("log", "show", log.partial["exhausted"], "--json").json
    assert f"at step {len(exhausted['certificate']['bf16']['leads']) - 1} " in exhausted["detail"]


def test_steered_text_is_found_and_counted_however_its_run_ended(log, cli, store, tmp_path):
    listed = cli("log", "list", "--steered")
    assert (listed.out.count("partly released"), listed.out.count("one« green»")) == (3, 4)
    assert cli("log", "report", "--out", tmp_path / "page.html", "--json").code == 0
    page = (tmp_path / "page.html").read_text("utf-8")
    assert "4 of 4 runs were steered" in page
    assert "Only the beginning of the reply was released" in page
    assert "released nothing" not in page
    assert "3 released only the beginning of a reply" in cli("verify", store).out


@pytest.mark.parametrize("extent", ["whole", "one run", "period"])
@pytest.mark.parametrize("redacts", [False, True])
def test_every_export_verifies_and_is_read(extent, redacts, log, cli, tmp_path):
    run_id, folder = log.partial["cancelled"], tmp_path / "export"
    flags = {"whole": [], "one run": ["--run", run_id], "period": ["--since", "2020-01-01"]}[extent]
    key = cli("log", "export", folder, *flags, *["--redact"] * redacts, "--json").json["key"]
    found = verify_log(folder, key=key, allow_redacted=redacts)
    assert found.partial == (1 if extent == "one run" else 3)
    own = cli("log", "show", run_id, "--json").json
    shown = cli("log", "show", run_id, "--store", folder, "--key", key, "--json").json
    assert (shown["segments"], shown["steered_steps"]) == (2, own["steered_steps"])
    assert own["energy"] <= shown["energy"] < 2 * own["energy"]
    for private in "partial_text", "admissions":
        assert shown[private] == (None if redacts else own[private])
    held = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
    assert (b" grey" in held) != redacts


def test_the_second_verifier_derives_the_same_text(log, cli, tmp_path):
    key = cli("log", "export", tmp_path / "export", "--json").json["key"]
    runs = second_verifier.verify(tmp_path / "export", key)
    assert runs[log.whole.run_id]["text"] == log.whole.text
    for run_id in log.partial.values():
        shown = cli("log", "show", run_id, "--json").json
        assert "".join(runs[run_id]["segments"]) == shown["partial_text"]


def test_each_replays_exactly(log, store):
    assert verify_log(store, replay=True).replayed == {"exact": 4}


def test_invented_leads_are_caught_though_their_run_was_cut_off(model, store):
    replay = ReplySequence.replay

    def invented(*arguments):
        real = replay(*arguments)
        return replace(real, leads=tuple(lead + 1e-6 for lead in real.leads))

    with pytest.MonkeyPatch.context() as patch, Runtime(model, store=store) as runtime:
        patch.setattr(ReplySequence, "replay", invented)
        job = runtime.start(ask(any_text=True), commit=True)
        job.step()
    assert (verify_log(store).interrupted, verify_log(store).partial) == (1, 1)
    with pytest.raises(EvidenceError, match="does not give the numbers"):
        verify_log(store, replay=True)
