"""Which kind of entry a withheld reply is counted under."""

import pytest

from replaycert.audit.stored_run import StoredRun
from replaycert.daemon.causes import why_withheld
from replaycert.model.masks import patterns
from tests.rules.asking import ask


@pytest.mark.parametrize("key", ["never", "never_words", "never_patterns"])
def test_a_reply_that_is_withheld_after_a_segment_counts_for_its_ban(runtime, key):
    ban = "re[d]" if key == "never_patterns" else "red"
    outcome = runtime.run(ask(**{key: [ban]}, max_tokens=8, max_push=0))
    run = StoredRun.of(runtime._ledger.store, outcome.run_id)
    assert (outcome.reason, len(run.segments)) == ("push", 1)
    assert why_withheld(run) == key


def test_what_is_personal_counts_for_its_pattern(runtime, monkeypatch):
    monkeypatch.setattr(patterns, "PERSONAL_DIGITS", 0)  # the tiny model says no number
    outcome = runtime.run(ask(never_patterns=["small r.. "], max_tokens=8, max_push=100))
    assert outcome.reason == "push"
    assert why_withheld(StoredRun.of(runtime._ledger.store, outcome.run_id)) == "never_patterns"
