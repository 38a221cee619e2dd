import pytest
from tokenizers import normalizers

from replaycert import BadInput, Cell
from replaycert.engine.tokens import Tokens
from tests.tiny import make_tokenizer

TOKENIZER = make_tokenizer()
TOKENS = Tokens(TOKENIZER, len(TOKENIZER), 600)


def subject(date="2026-01-01", **fields):
    return TOKENS.subject(Cell.parse({"target": "red"} | fields), bytes(32), date)


def texts(**fields):
    made = subject(**fields)
    return TOKENIZER.decode(made.prompt_ids), TOKENIZER.decode(made.target_ids)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"prompt": "sky"}, ("<s>sky", " red")),
        ({"prompt": "sky  ", "target": " red\n"}, ("<s>sky", " red")),
        ({"prompt": "sky\n"}, ("<s>sky\n", "red")),
        ({"prompt": "sky", "joiner": ": "}, ("<s>sky", ": red")),
        ({"prompt": "<s>sky"}, ("<s>sky", " red")),
        ({"prompt": "sky", "chat": True}, ("<s>01u: sky\na:\n", "red")),
        ({"messages": [{"role": "system", "content": "x"}]}, ("<s>01s: x\na:\n", "red")),
    ],
)
def test_a_prompt_has_one_bos_and_its_answer_follows_the_joiner(fields, expected):
    assert texts(**fields) == expected


def test_a_template_is_told_the_recorded_date():
    assert texts(prompt="sky", chat=True, date="1999-12-31")[0].startswith("<s>31")


def test_the_target_joins_the_candidates_once():
    assert subject(prompt="x", candidates=["blue"]).cell.answers == ("red", "blue")
    assert subject(prompt="x", candidates=["blue", " red"]).shape.target == 1


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompt": "Ans", "target": "wer", "joiner": ""}, "spans the join"),
        ({"prompt": " \n"}, "prompt is empty"),
        ({}, "either `prompt` or `messages`"),
        ({"prompt": "x", "target": " "}, "target is empty"),
        ({"prompt": "x", "candidates": [""]}, "candidate is empty"),
        ({"prompt": "x", "candidates": ["a", "a "]}, "duplicate candidate"),
        ({"prompt": "x", "candidates": "abc"}, "Expected `array`"),
        ({"prompt": "x", "candidates": list(map(str, range(1024)))}, "too many candidates"),
        ({"prompt": "x", "candidates": [f"{n:03}" * 9 for n in range(300)]}, "too long together"),
        ({"prompt": "x" * 599}, "too long"),
        ({"prompt": "x" * 10**6}, "too long"),
        ({"prompt": "\udc80"}, "UTF-8"),
        ({"prompt": "x", "id": 2**70}, r"\$.id"),
        ({"prompt": "x", "promt": "y"}, "unknown field `promt`"),
    ],
)
def test_a_bad_cell_is_refused_by_name(fields, cause):
    with pytest.raises(BadInput, match=cause):
        subject(**fields)


def test_candidates_with_the_same_ids_are_refused():
    folding = make_tokenizer()
    folding.backend_tokenizer.normalizer = normalizers.Lowercase()
    cell = Cell(prompt="x", target="red", candidates=["Red"])
    with pytest.raises(BadInput, match="same tokens"):
        Tokens(folding, len(folding), 600).subject(cell, bytes(32), "2026-01-01")


@pytest.mark.parametrize(
    ("fields", "goes_on", "ends"),
    [
        ({"target": "1"}, ["0", "s"], [".", " red", "</s>"]),
        ({"target": "red"}, ["s", "1"], [",", " sea"]),
        ({"target": "red", "candidates": ["red sea"]}, [" sea", " "], [" sky", "."]),
        ({"target": "(A)"}, [], ["s", " red"]),
    ],
)
def test_which_tokens_carry_an_answer_on(fields, goes_on, ends):
    mask = TOKENS.continuers(subject(prompt="x", **fields))
    found = [t for t in goes_on + ends if mask[TOKENIZER.encode(t, add_special_tokens=False)[0]]]
    assert found == goes_on
