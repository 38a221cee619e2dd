from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, processors
from transformers import PreTrainedTokenizerFast

from replaycert import BadInput, Cell, read_cells
from replaycert.model.tokens import Tokens
from tests.tiny import make_tokenizer

PROMPTS = Path(__file__).parents[1] / "fixtures/prompts"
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


def subject_under(tokenizer, cell, version=2):
    return Tokens(tokenizer, len(tokenizer), 600).subject(cell, bytes(32), "2026-01-01", version)


@pytest.mark.parametrize("prompt", ["sky", "<s>sky"])
def test_a_tokenizer_that_adds_an_end_token_adds_none_to_a_prompt(prompt):
    ending = make_tokenizer()
    ending.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    made = subject_under(ending, Cell(prompt=prompt, target="red"))
    assert ending.decode(made.prompt_ids) == "<s>sky"
    first = subject_under(ending, Cell(prompt="sky", target="red"), version=1)
    assert ending.decode(first.prompt_ids) == "<s>sky</s>"


def test_an_answer_is_spelt_after_bytes_that_stand_for_missing_characters():
    pieces = {f"<0x{byte:02X}>": byte for byte in range(256)}
    backend = Tokenizer(models.BPE(pieces, [], byte_fallback=True))
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)
    [cell] = read_cells(PROMPTS / "byte_fallback.jsonl").cells
    assert bytes(subject_under(tokenizer, cell).target_ids).decode() == cell.target
    with pytest.raises(BadInput, match="cannot spell"):
        subject_under(tokenizer, cell, version=1)


def test_a_thumb_has_not_ended_where_its_skin_tone_begins():
    [cell] = read_cells(PROMPTS / "emoji_tone.jsonl").cells
    first_byte = TOKENIZER.encode("\U0001f3fd", add_special_tokens=False)[0]
    assert TOKENS.continuers(subject_under(TOKENIZER, cell))[first_byte]
    assert not TOKENS.continuers(subject_under(TOKENIZER, cell, version=1)).any()


@pytest.mark.parametrize(
    ("target", "after", "goes_on"),
    [
        ("👍", "\U0001f3fd", True),
        ("❤", "\ufe0f", True),
        ("👩", "\u200d", True),
        ("👩\u200d", "💻", True),
        ("=", "\u0338", True),
        ("red", "\u200c", True),
        ("🏴", "\U000e0067", True),
        ("\U0001f1eb", "\U0001f1f7", True),
        ("\U0001f1eb\U0001f1f7", "\U0001f1eb", False),
        ("👍", "💻", False),
        ("👍", "\n", False),
    ],
)
def test_a_token_that_changes_the_last_character_carries_an_answer_on(target, after, goes_on):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens([after])
    tokens = Tokens(tokenizer, len(tokenizer), 600)
    mask = tokens.continuers(subject_under(tokenizer, Cell(prompt="x", target=target)))
    assert mask[tokenizer.convert_tokens_to_ids(after)] == goes_on
