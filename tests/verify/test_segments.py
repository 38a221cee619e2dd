"""Logs of replies in segments, honest and forged, before both verifiers."""

import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import asdict, replace

from replaycert import EvidenceError, verify_log
from replaycert.audit.batch import Batch
from replaycert.audit.blobs import Blobs
from replaycert.audit.tiles import blob_path
from replaycert.certs.entries import (
    CommitAttempt,
    Decision,
    Progress,
    Release,
    Segment,
    Verdict,
    read_entry,
    write_entry,
)
from replaycert.certs.gates import Replay
from replaycert.errors import NewerFormat
from replaycert.reading.audited_run import AuditedRun
from replaycert.reading.bounded_text import visible
from replaycert.reading.evidence import open_evidence
from replaycert.reading.run_card import card_of
from replaycert.verify.runs import RunVerifier
from replaycert.wire.v3 import MOST_UNDONE
from tests import records
from tests.replies import MAX_TOKENS, Script, changed
from tests.verify import second_verifier
from tests.verify.forging import RUN, decision, forge, refusals, start
from tests.verify.respoiling import respoilt_export

RUN_ID = RUN["run_id"]
BAN, FORM = Script(), Script(regex="[a-z ]+")
FIRST = BAN.segment("a red")
PAST_A_MISS = BAN.trial("unsteered", "a red dog", "miss"), BAN.opened(), BAN.admitted(3)
SECOND = BAN.segment("fox is", tier=1, steps=[0])
WHOLE = BAN.trial("decoded", "a red fox is old", tier=1, steps=[2])
CERTIFIED = Verdict("certified", None, 1, WHOLE.event.action)


def stretch(step, *events, text=None, verdict=None, script=BAN):
    """A segment if it has `text`, a decision if it has a `verdict`, and otherwise progress."""

    def make(batch):
        trajectory = batch.keep_trajectory([each.event for each in events])
        trials = batch.keep_trials(events, script.terms, script.subject)
        entry = Progress(**RUN, step=step, trajectory=trajectory, trials=trials)
        if verdict:
            return Decision(**asdict(entry), verdict=verdict)
        if text is None:
            return entry
        release = text if isinstance(text, Release) else Release(script.subject.salt, text, "", ())
        return Segment(**asdict(entry), release=batch.keep_release(release))

    return make


def commit(step, text=" a red fox is old"):
    final = replace(WHOLE.event, source="final", fp32=Replay())
    return lambda batch: CommitAttempt(
        **RUN,
        step=step,
        trajectory=batch.keep_trajectory([final]),
        verdict=replace(CERTIFIED, status="committed"),
        release=batch.keep_release(Release(BAN.subject.salt, text, "", ())),
    )


BEGUN = start(BAN.terms, BAN.subject), stretch(1, BAN.restored(), FIRST, text=" a red")
HONEST = (
    *BEGUN,
    stretch(2, *PAST_A_MISS, SECOND, text=" fox is"),
    stretch(3, WHOLE, verdict=CERTIFIED),
    commit(4),
)


def verify_redacted(folder, *makers):
    key = forge(folder, *makers)
    shutil.rmtree(folder / "blobs")
    return verify_log(folder, key=key, allow_redacted=True)


@pytest.mark.parametrize(
    ("entries", "status", "partial"), [(3, "open", 1), (4, "certified", 1), (5, "committed", 0)]
)
def test_an_honest_log_verifies_and_is_partial_until_its_commit(entries, status, partial, tmp_path):
    key = forge(tmp_path / "whole", *HONEST[:entries])
    for found in (
        verify_log(tmp_path / "whole", key=key),
        verify_redacted(tmp_path / "redacted", *HONEST[:entries]),
    ):
        assert (found.runs, found.partial) == ({status: 1}, partial)
    second = second_verifier.verify(tmp_path / "whole", key)[RUN_ID]
    assert second["segments"] == [" a red", " fox is"]
    assert second["text"] == (None if partial else " a red fox is old")


def failed(check, tier=0):
    return Verdict("failed_closed", check, tier)


def second(**settings):
    return *PAST_A_MISS, BAN.segment("fox is", **{"tier": 1, "steps": [0]} | settings)


def closing(text="a red fox is old", ending="token", **settings):
    last = BAN.trial("decoded", text, ending, **{"tier": 1, "steps": [2]} | settings)
    return *PAST_A_MISS, SECOND, last


NEXT = BAN.segment("cat")
MISSED = BAN.trial("finder", "a red dog", "miss", tier=1, steps=[2])
FAULTS = {
    "a ban across a boundary": ([BAN.segment("dog")], Verdict("abstained", "validator")),
    "a step that misses": ([BAN.segment("cat", lead=0.1)], failed("segment")),
    "a segment that has ended": ([BAN.segment("cat", "token")], failed("segment")),
    "segments up to the limit": ([BAN.segment("a " * (MAX_TOKENS - 2))], failed("segment")),
    "no repeated replay": ([changed(NEXT, repeated=None)], failed("final_replay")),
    "other repeated leads": (
        [changed(NEXT, repeated=replace(NEXT.event.bf16, leads=(1.0000001,)))],
        failed("final_replay"),
    ),
    "other repeated tokens": (
        [changed(NEXT, repeated_reply=BAN.segment("owl").reply.digest)],
        failed("final_replay"),
    ),
    "borrowed rows": ([changed(NEXT, borrowed=1)], failed("rows")),
    "a broken scorer": (
        [changed(NEXT, fp32=replace(NEXT.event.fp32, zero_differences=1))],
        failed("exact_zero"),
    ),
    "writes from no tier": ([BAN.segment("cat", steps=[0])], failed("order")),
    "a segment within a tier": ([BAN.opened(), BAN.segment("cat", tier=1)], failed("order", 1)),
    "a segment of another tier": (second(tier=0), failed("probe_tier", 1)),
    "a write over the limit": (second(push=1.0), failed("limits", 1)),
    "a write past its tokens": (second(steps=[0, 2]), failed("segment", 1)),
    "too much energy in all": (
        [*second(steps=[0, 1]), BAN.segment("old", tier=1, steps=[0])],
        failed("segment", 1),
    ),
    "a closing trial of other tokens": (closing("a red owl is old"), failed("segment", 1)),
    "a closing trial with no more": (closing("a red fox is", "miss"), failed("segment", 1)),
    "a closing trial of other steps": (closing(steps=[3]), failed("segment", 1)),
    "a closing trial of further writes": (closing(steps=[2, 3]), failed("segment", 1)),
    "a closing trial of other writes": (closing(push=0.011), failed("segment", 1)),
    "a closing trial of other leads": (closing(lead=2.0), failed("segment", 1)),
    "a closing trial of another instead": (closing(own=b"!"), failed("segment", 1)),
    "an open reply": (closing(ending="open"), failed("reply", 1)),
    "a segment dropped": ([*PAST_A_MISS, BAN.segment("is", tier=1), WHOLE], failed("segment", 1)),
    "segments reordered": (
        [*PAST_A_MISS, BAN.segment("is", tier=1), BAN.segment("fox", tier=1, steps=[0]), WHOLE],
        failed("segment", 1),
    ),
    "a segment twice": ([FIRST, BAN.trial("unsteered", "a red cat is old")], failed("segment")),
    "a whole reply that claims a repeat": (
        [changed(BAN.trial("unsteered", "a red cat"), repeated=Replay())],
        failed("numbers"),
    ),
    "a witness below the run's tier": (
        [
            *(BAN.opened(), BAN.closed(), BAN.opened(2), BAN.admitted(3, tier=2), BAN.opened()),
            changed(WHOLE, source="finder"),
        ],
        failed("order", 2),
    ),
    "admitted before a tier": ([BAN.admitted(3, tier=0)], failed("order")),
    "admitted after a tier": ([BAN.opened(), BAN.closed(), BAN.admitted(3)], failed("order", 1)),
    "admitted twice": ([*PAST_A_MISS, BAN.admitted(4)], failed("order", 1)),
    "admitted within a segment": ([BAN.opened(), BAN.admitted(2)], failed("order", 1)),
    "admitted past the limit": ([BAN.opened(), BAN.admitted(MAX_TOKENS + 1)], failed("order", 1)),
    "admitted without end": (
        PAST_A_MISS[1:] * (2 * MAX_TOKENS + MOST_UNDONE + 1),
        failed("order", 1),
    ),
    "admitted after the last proposal": (
        [BAN.opened(), *[MISSED] * BAN.terms.protocol.proposals, BAN.admitted(3)],
        failed("order", 1),
    ),
}


@pytest.mark.parametrize(("events", "verdict"), FAULTS.values(), ids=FAULTS)
def test_a_fault_ends_the_run_and_can_be_logged_as_nothing_else(events, verdict, tmp_path):
    key = forge(tmp_path / "true", *BEGUN, stretch(2, *events, verdict=verdict))
    assert verify_log(tmp_path / "true", key=key).runs == {verdict.status: 1}
    assert second_verifier.verify(tmp_path / "true", key)[RUN_ID]["decision"] == asdict(verdict)

    replies = [each.reply for each in events if each.reply and each.event.source == "segment"]
    said = "".join(token.text for reply in replies for token in reply.tokens)
    assert refusals(tmp_path / "released", *BEGUN, stretch(2, *events, text=said)) == {"release"}
    assert refusals(tmp_path / "goes on", *BEGUN, stretch(2, *events)) == {"order"}
    certified = Verdict("certified", None, verdict.tier, WHOLE.event.action)
    assert refusals(tmp_path / "lie", *BEGUN, stretch(2, *events, verdict=certified)) == {"verdict"}


RELEASE = Release(BAN.subject.salt, " cat", "", ())
FORGERIES = {
    "other text": ("release", [stretch(2, NEXT, text=" dog")]),
    "more text": ("release", [stretch(2, NEXT, text=" cat dog")]),
    "less text": ("release", [stretch(2, NEXT, text=" ca")]),
    "earlier text again": ("release", [stretch(2, NEXT, text=" a red cat")]),
    "another salt": ("release", [stretch(2, NEXT, text=replace(RELEASE, salt=bytes(32)))]),
    "a continuation": ("release", [stretch(2, NEXT, text=replace(RELEASE, continuation="!"))]),
    "text of no segment": ("release", [stretch(2, *PAST_A_MISS, text=" dog")]),
    "no text": ("release", [stretch(2, *PAST_A_MISS, text="")]),
    "an entry dropped": ("order", HONEST[3:]),
    "entries reordered": ("order", [stretch(3, NEXT, text=" cat"), HONEST[2]]),
    "an entry repeated": ("order", [HONEST[2], HONEST[2]]),
    "a segment after the verdict": ("order", [*HONEST[2:4], stretch(4, NEXT, text=" cat")]),
    "segments as a certificate": (
        "verdict",
        [stretch(2, NEXT, verdict=Verdict("certified", "unsteered", 0, NEXT.event.action))],
    ),
    "a commit of the last part alone": ("release", [*HONEST[2:4], commit(4, " old")]),
}


@pytest.mark.parametrize(("check", "entries"), FORGERIES.values(), ids=FORGERIES)
def test_forged_entries_are_refused(check, entries, tmp_path):
    assert refusals(tmp_path, *BEGUN, *entries) == {check}


RENUMBERED = {"dropped": (0, 2), "repeated": (0, 1, 1, 2), "reordered": (0, 2, 1)}


@pytest.mark.parametrize("order", RENUMBERED.values(), ids=RENUMBERED)
def test_a_signer_who_renumbers_the_segments_is_still_refused(order, tmp_path):
    words, whole = ("a red", "fox", "is"), BAN.trial("unsteered", "a red fox is old")

    def log(order):
        later = [
            stretch(step, BAN.segment(words[each]), text=f" {words[each]}")
            for step, each in enumerate(order[1:], start=2)
        ]
        verdict = Verdict("certified", "unsteered", 0, whole.event.action)
        return *BEGUN, *later, stretch(len(order) + 1, whole, verdict=verdict)

    key = forge(tmp_path / "honest", *log((0, 1, 2)))
    assert verify_log(tmp_path / "honest", key=key).runs == {"certified": 1}
    assert refusals(tmp_path / "forged", *log(order)) == {"verdict"}


def test_a_form_is_never_released_in_segments(tmp_path):
    events = FORM.restored(), FORM.segment("a red")
    entries = start(FORM.terms, FORM.subject), stretch(1, *events, text=" a red", script=FORM)
    assert refusals(tmp_path / "whole", *entries) == {"release"}
    with pytest.raises(EvidenceError, match="does not agree"):
        verify_redacted(tmp_path / "redacted", *entries)


def test_a_target_has_no_admissions(tmp_path):
    admitted = replace(BAN.admitted(1).event, stamp=records.stamp(1))
    events = records.restored(), records.opened(), admitted, records.opened(), records.trial()
    key = forge(tmp_path / "true", start(), decision(*events[:3], verdict=failed("order", 1)))
    assert verify_log(tmp_path / "true", key=key).runs == {"failed_closed": 1}
    assert refusals(tmp_path / "false", start(), decision(*events)) == {"order"}


@pytest.mark.parametrize(
    "entry",
    [
        stretch(2, BAN.segment("cat", lead=0.1), NEXT, text=" cat"),
        stretch(2, *PAST_A_MISS, text=" dog"),
        FORGERIES["segments as a certificate"][1][0],
    ],
    ids=["one that missed", "none", "as a certificate"],
)
def test_a_redacted_segment_must_agree_with_the_gates_that_it_states(entry, tmp_path):
    with pytest.raises(EvidenceError, match="does not agree"):
        verify_redacted(tmp_path, *BEGUN, entry)


def test_every_blob_of_a_segment_is_needed(tmp_path):
    key = forge(tmp_path, *BEGUN, actions=())
    for name in (
        FIRST.event.action,
        FIRST.reply.digest,
        Batch().keep_release(replace(RELEASE, text=" a red")),
    ):
        path = tmp_path / blob_path(name)
        path.rename(tmp_path / "away")
        with pytest.raises(EvidenceError, match="is missing"):
            verify_log(tmp_path, key=key)
        (tmp_path / "away").rename(path)


def proved(withheld, *makers):
    """As a daemon's client audits a proof, which lacks the replies that were not released."""
    batch = Batch()
    entries = [write_entry(make(batch)) for make in makers]
    del batch.blobs[withheld.reply.digest]
    runs = RunVerifier(Blobs(batch.blobs.get), lacks_replies=True)
    for data in entries:
        runs.see(read_entry(data), data)
    return +runs.statuses


@pytest.mark.parametrize("reason", ["validator", "cancelled"])
def test_a_proof_may_withhold_a_segment_that_was_not_released(reason):
    last = BAN.segment("dog") if reason == "validator" else NEXT
    ended = stretch(2, last, verdict=Verdict("abstained", reason))
    assert proved(last, *BEGUN, ended) == {"abstained": 1}


def test_no_text_is_believed_after_a_segment_that_a_proof_withholds():
    with pytest.raises(EvidenceError, match="no segment certifies"):
        proved(NEXT, *BEGUN, stretch(2, NEXT, text=" cat"))
    with pytest.raises(EvidenceError, match="no segment certifies"):
        proved(NEXT, *BEGUN, stretch(2, NEXT), stretch(3, BAN.segment("is"), text=" is"))


@pytest.fixture(scope="module")
def fixtures(tmp_path_factory):
    """A run that was committed, and one that was cancelled."""
    cancelled = *HONEST[:3], stretch(3, verdict=Verdict("abstained", "cancelled", 1))
    folders = [tmp_path_factory.mktemp("segments") for _ in range(2)]
    for folder, entries in zip(folders, (HONEST, cancelled), strict=True):
        (folder / "log.key").write_text(forge(folder / "export", *entries))
    return folders


@given(choices=st.binary(min_size=5, max_size=5))
def test_a_spoilt_log_is_refused_by_name_or_shows_only_text_that_keeps_the_rule(fixtures, choices):
    with tempfile.TemporaryDirectory() as name, suppress(EvidenceError, NewerFormat):
        key = respoilt_export(fixtures[choices[0] % 2], Path(name), choices)
        verify_log(name, key=key)
        with open_evidence(Path(name), key) as evidence:
            run = AuditedRun(evidence, RUN_ID)
            shown, [(_, pieces)] = run.to_dict(), card_of(run).reply
        text = shown["text"] or shown["partial_text"]
        assert "".join(piece.text for piece in pieces) == visible(text)
        assert "red dog" not in text
