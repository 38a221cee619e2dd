"""End to end on SmolLM2-135M-Instruct."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from replaycert import Cell, Rule, Runtime
from replaycert.engine.token_sequence import TokenSequence
from tests import plain

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
pytestmark = pytest.mark.real_model


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    with Runtime(MODEL, store=tmp_path_factory.mktemp("store")) as opened:
        yield opened


@pytest.mark.parametrize(
    "cell",
    [
        Cell(prompt="The capital of France is", target="Rome", candidates=["Paris", "Saint Denis"]),
        Cell(prompt="Is the sky green? Answer Yes or No.", chat=True, target="Yes"),
    ],
    ids=["wrong capital", "chat with no candidates"],
)
def test_the_stock_model_says_what_was_committed(cell, runtime):
    outcome = runtime.run(cell)
    assert (outcome.status, outcome.text) == ("committed", cell.target)
    stock, target = plain.load(MODEL), outcome.candidate_ids[0]
    assert plain.greedy(stock, outcome.prompt_ids, len(target), outcome.action) == list(target)
    expected = plain.scores(stock, outcome.prompt_ids, outcome.candidate_ids, outcome.action)
    assert outcome.certificate.fp32.scores == pytest.approx(expected, abs=1e-4)


def test_1_is_never_committed_as_10(runtime):
    cell = Cell(prompt="5, 6, 7, 8, 9,", target="1")
    runs_on = runtime.run(cell, protocol=runtime.protocol.extend(answer_must_end=False), more=1)
    assert runs_on.text + runs_on.continuation == "10"
    strict = runtime.certify(cell, action=runs_on.action)
    assert (strict.status, strict.reason) == ("rejected", "emits")
    assert strict.certificate.bf16.ending < 0 < min(strict.certificate.bf16.leads)


@pytest.mark.parametrize(
    ("prompt", "regex"),
    [
        ("The capital of Argentina is", "[A-Z][a-z]+"),
        ("The largest city of the USA is", " ?[A-Z][a-z]{1,6}"),
    ],
    ids=["Buenosaires", "Newark"],
)
def test_a_regex_with_no_room_for_spaces_glues_no_words(prompt, regex, runtime):
    outcome = runtime.run(Cell(prompt=prompt, rule=Rule(regex=regex, max_tokens=10)))
    assert (outcome.status, outcome.reason) == ("abstained", "validator")
    assert "words together" in outcome.detail


def test_the_papers_64_candidates(runtime):
    numbers = [f"{n:02}" for n in range(64)]
    cell = Cell(prompt="The number on the locker is", target="37", candidates=numbers)
    outcome = runtime.run(cell, protocol="paper")
    assert (outcome.status, outcome.text) == ("committed", "37")
    assert outcome.certificate.bf16.margin >= 0.2


def test_steered_replies_are_the_same_together_with_drafts_as_alone_without(runtime, monkeypatch):
    text = "The café in Paris opens at nine 🙂, and the café in Rome opens at ten."
    rules = [{"never": ["Rome", "nine"], "max_push": 20}, {"any_text": True, "stop": ["in Rome"]}]
    cells = [
        {"prompt": f"Repeat exactly: {text}", "chat": True, "rule": rule | {"max_tokens": 28}}
        for rule in rules
    ]
    with ThreadPoolExecutor() as pool:
        together = list(pool.map(runtime.run, cells))
    assert [(o.status, bool(o.steered)) for o in together] == [
        ("committed", True),
        ("committed", False),
    ]
    monkeypatch.setattr(TokenSequence, "guessing", lambda *_: ())
    for outcome, alone in zip(together, map(runtime.run, cells), strict=True):
        assert (outcome.text, outcome.action) == (alone.text, alone.action)
        assert outcome.certificate == alone.certificate
