"""A schema holds for the JSON that the caller has begun and the reply together."""

import pytest
from msgspec.structs import replace

from replaycert import BadInput, Cell, Runtime, verify_log
from replaycert.audit.start import check_start
from replaycert.audit.stored_run import StoredRun
from replaycert.errors import EvidenceError
from replaycert.model.masks.matcher import ReplyMatcher
from replaycert.model.text.begun_json import begun_json
from tests.rules.asking import END, ROOMY, exported
from tests.rules.test_thinking import LIST, save_thinker, subject_of
from tests.tiny import TEMPLATE
from tests.verify import second_verifier

CITY = {
    "type": "object",
    "properties": {"a": {"type": "string", "maxLength": 5}, "b": {"type": "integer"}},
    "required": ["a"],
    "additionalProperties": False,
}


def after(begun, schema=CITY, joiner=None):
    messages = [{"role": "user", "content": "sky"}, {"role": "assistant", "content": begun}]
    rule = {"json_schema": schema, "max_tokens": 20}
    return Cell.parse({"messages": messages, "joiner": joiner, "rule": rule})


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    """It goes on with `[1,2]` from any character of that."""
    model = save_thinker(tmp_path_factory.mktemp("scripted"))
    with Runtime(model, store=tmp_path_factory.mktemp("log") / "store", protocol=ROOMY) as runtime:
        yield runtime


@pytest.mark.parametrize(
    ("message", "json"),
    [
        ('{"a":', '{"a":'),
        (' "Par', '"Par'),
        ('Here it is: {"a": [', '{"a": ['),
        ("```json\n[", "["),
        ('<think>{"b"</think>{', "{"),
        ('As "asked" [sic], the JSON:', ""),
    ],
)
def test_the_json_starts_after_any_lead_in(message, json):
    assert begun_json(message) == json


@pytest.mark.parametrize(
    ("begun", "reply", "ending"),
    [
        ('{"a":', '"Paris"}', "token"),
        ('{"a": "Pa', 'ris"}', "token"),
        ('{"a": "\\u00e9', '"}', "token"),
        ('{"a": "x"}', "", "token"),
        ('{"a": ', ' "x"}', "token"),
        ('{"a": ', '"x"}', "miss"),
        ('{"a":', '{"a":"x"}', "miss"),
        ('{"a":"x",', '"a":"y"}', "miss"),
        ('{"b":1', "}", "miss"),
        ('{"a": "Pari', 'sian"}', "limit"),
        ("The JSON:", ' {"a":"x"}', "token"),
    ],
)
def test_the_masks_go_on_from_it(begun, reply, ending):
    tokens, subject = subject_of(after(begun), template=TEMPLATE)
    matcher = ReplyMatcher(tokens.grammars.of(subject))
    for token in [*tokens.tokenizer.encode(reply, add_special_tokens=False), END]:
        if matcher.ending is None:
            matcher.take(token)
    assert matcher.ending == ending


@pytest.mark.parametrize("begun", ['{"c":', '{"a": 1', "[", '{"a":"x","a":', '{"a":"Parisian'])
def test_what_the_schema_cannot_go_on_from_is_refused(begun):
    with pytest.raises(BadInput, match="cannot go on from the assistant's begun message"):
        subject_of(after(begun), template=TEMPLATE)


def test_format_2_starts_afresh():
    _, subject = subject_of(after('{"a":'), template=TEMPLATE, version=2)
    assert (subject.begun_json, subject.joiner) == ("", " ")


def test_the_gates_judge_the_whole_and_the_verifiers_agree(scripted, tmp_path):
    def run(begun, **more):
        outcome = scripted.run(after(begun, LIST | more))
        return outcome.text, outcome.reason if outcome.text is None else None

    assert run("[7,1") == (",2]", None)
    assert run("[2,1", uniqueItems=True) == (None, "validator")
    assert run("[7,1", maxItems=2) == (None, "length")
    cut = {"prefixItems": [{"const": 1}], "items": False}
    assert run("[1", **cut) == (None, "length")
    key = exported(scripted._ledger.store.folder, tmp_path / "export")
    assert verify_log(tmp_path / "export", key=key, replay=True).status == "verified"
    assert second_verifier.verify(tmp_path / "export", key)


@pytest.mark.parametrize("forged", [{"begun_json": "[8,1"}, {"joiner": "0"}])
def test_a_subject_cannot_claim_json_that_the_caller_did_not_begin(scripted, forged):
    run = StoredRun.of(scripted._ledger.store, scripted.run(after("[7,1", LIST)).run_id)
    subject = replace(run.subject, **forged)
    with pytest.raises(EvidenceError, match="binding"):
        check_start(replace(run.terms, subject=subject.digest), subject)
