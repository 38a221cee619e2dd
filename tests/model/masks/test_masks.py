"""The masks against the validator, on a vocabulary that cuts words and characters everywhere."""

import json

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from msgspec.structs import replace
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from replaycert import BadInput, Rule
from replaycert.certs.reply import Reply
from replaycert.model.masks.grammar import Grammar
from replaycert.model.masks.loose_schema import LEFT_TO_THE_VALIDATOR
from replaycert.model.masks.matcher import MOST_BLANKS, ReplyMatcher
from replaycert.model.masks.token_bytes import TokenBytes
from replaycert.rules.schema import without
from replaycert.rules.validator import breach
from tests.rules.asking import END, FLAG

WORDS = "cat", "Straße", "STRASSE", "οδος", "Привет", "猫です", "oﬃce", "İz", "🙂", 'a"b', "x/y\\"
CASES = str, str.upper, str.lower, str.swapcase, str.casefold
SPELT = sorted({case(word) for word in WORDS for case in CASES})
LONGEST = 6
PADDING = 2


@pytest.fixture(scope="module")
def token_bytes():
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pieces = set(pre_tokenizers.ByteLevel.alphabet())
    for word in SPELT:
        [(letters, _)] = splitter.pre_tokenize_str(f" {word}.\n")
        starts = range(len(letters))
        pieces |= {letters[at : at + size] for at in starts for size in range(1, LONGEST + 1)}
    ids = {piece: token for token, piece in enumerate(["<s>", "</s>", *sorted(pieces)])}
    tokenizer = Tokenizer(models.BPE(ids, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter, decoders.ByteLevel()
    fast = PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")
    fast.add_tokens(["<tool_call>"])
    return TokenBytes(fast, len(fast) + PADDING, (END,))


def matcher_of(token_bytes, rule, joiner="", is_raw=False):
    rule.check()
    return ReplyMatcher(Grammar(token_bytes, rule, joiner, is_raw))


def cut_at_random(token_bytes, text, random):
    ids, left = [], text.encode()
    while left:
        starts = [left[:size] for size in range(1, LONGEST + 1) if left[:size] in token_bytes.of]
        piece = random.choice(starts)
        ids.append(token_bytes.of.index(piece))
        left = left[len(piece) :]
    return ids


def ending_of(matcher, ids):
    for token in ids:
        if matcher.ending is None:
            matcher.take(token)
    return matcher.ending


def say(matcher, text):
    singles = matcher.grammar.token_bytes.single_bytes
    return ending_of(matcher, [singles[bytes([byte])] for byte in text.encode()])


def closer(matcher):
    singles, allowed = matcher.grammar.token_bytes.single_bytes, matcher.allowed()
    usual = END, *(singles[bytes([byte])] for byte in b'"}],:')
    others = np.flatnonzero(allowed & ~matcher.grammar.token_bytes.blanks).tolist()
    return next(each for each in (*usual, *others, int(allowed.argmax())) if allowed[each])


@st.composite
def parts(draw):
    word = draw(st.sampled_from([f" {each} " for each in SPELT]))
    start = draw(st.integers(0, len(word) - 2))
    return word[start : draw(st.integers(start + 1, len(word)))]


texts = st.lists(st.sampled_from(SPELT), min_size=1, max_size=3).map(" ".join)
bans = st.lists(parts(), min_size=1, max_size=2)
leaves = st.sampled_from(
    [
        {"type": "boolean"},
        {"type": "string", "maxLength": 4},
        {"type": "string", "pattern": r"^\w\D\S$"},
        {"type": "string", "format": "uuid"},
        {"type": "integer", "minimum": -3, "maximum": 40},
        {"enum": [2**53 + 1, -(2**63), 7]},
        {"enum": [*WORDS, None, 1.5]},
    ]
)
schemas = st.recursive(
    leaves,
    lambda inner: st.one_of(
        inner.map(lambda each: {"type": "array", "items": each, "maxItems": 2}),
        st.lists(inner, min_size=2, max_size=2).map(lambda both: {"anyOf": both}),
        st.dictionaries(st.sampled_from(WORDS), inner, max_size=2).map(
            lambda named: FLAG | {"properties": named, "required": list(named)[:1]}
        ),
    ),
    max_leaves=3,
)
patterns = st.recursive(
    st.sampled_from([r"\d", r"\w", r"\W", r"\S", ".", "[^a-z]", "/", "(?i:straße)", "猫", '"']),
    lambda inner: st.one_of(
        st.tuples(inner, inner).map("".join),
        st.tuples(inner, inner).map("({0[0]}|{0[1]})".format),
        st.tuples(inner, st.sampled_from(["?", "+", "{2}"])).map("({0[0]}){0[1]}".format),
    ),
    max_leaves=4,
)


@pytest.mark.slow
@given(
    text=texts,
    never=bans,
    form=st.sampled_from([{}, {"regex": r"\S+( \S+)?"}, {"one_of": SPELT}]),
    joiner=st.sampled_from(["", " "]),
    random=st.randoms(use_true_random=True),
)
def test_masks_pass_just_what_the_validator_does(token_bytes, text, never, form, joiner, random):
    rule = Rule(never=never, **form)
    for said in (text, *(case(f"{never[0]}{text}") for case in CASES), text.split()[0]):
        ids = [*cut_at_random(token_bytes, joiner + said, random), END]
        ending = ending_of(matcher_of(token_bytes, rule, joiner), ids)
        assert (ending == "token") == (breach(rule, said) is None), said


@given(
    text=texts,
    stop=bans,
    joiner=st.sampled_from(["", " "]),
    random=st.randoms(use_true_random=True),
)
def test_a_stop_string_ends_a_reply_however_it_is_cut(token_bytes, text, stop, joiner, random):
    matcher = matcher_of(token_bytes, Rule(any_text=True, stop=stop), joiner)
    ending = ending_of(
        matcher, cut_at_random(token_bytes, f"{joiner}{text}{stop[0]}{text}", random)
    )
    said = Reply(bytes(32), tuple(map(token_bytes.token, matcher.ids)), ending, ()).text(
        joiner, stop
    )
    rest = f"{text}{stop[0]}{text}".removeprefix(said)
    assert (ending, rest.startswith(tuple(stop))) == ("stop", True)
    assert not any(each in said for each in stop)


def test_a_newline_and_a_stop_string_in_one_token(token_bytes):
    both = token_bytes.of.index(b".\n")
    for stop, ending in ((".", "stop"), ("\n", "newline")):
        matcher = matcher_of(token_bytes, Rule(never=["x"], stop=[stop]), is_raw=True)
        assert (say(matcher, "cat"), ending_of(matcher, [both])) == (None, ending)
    for said, ending in (("{\n", "miss"), ('{"a":true}\n', "newline")):
        matcher = matcher_of(token_bytes, Rule(json_schema=FLAG, stop=["\n"]), is_raw=True)
        assert say(matcher, said) == ending


def test_a_tag_that_is_text_to_the_tokenizer_may_stand_where_there_is_no_form(token_bytes):
    tag = token_bytes.of.index(b"<tool_call>")
    matcher = matcher_of(token_bytes, Rule(never=[">x"]))
    assert (say(matcher, "a"), ending_of(matcher, [tag]), say(matcher, "x")) == (None, None, "miss")
    matcher.rewind(1)
    assert (say(matcher, "x"), ending_of(matcher, [tag, END])) == (None, "token")
    for rule in (Rule(never=["TOOL"]), Rule(regex=".+")):
        assert ending_of(matcher_of(token_bytes, rule), [tag]) == "miss"


@pytest.mark.parametrize(("banned", "text"), [("\u00e9", "E\u0301"), ("e\u0301", "\u00c9")])
@pytest.mark.parametrize("form", [{}, {"regex": ".+"}])
def test_an_accent_is_banned_composed_or_not(token_bytes, banned, text, form):
    rule = Rule(never=[banned], **form)
    assert (say(matcher_of(token_bytes, rule), text), breach(rule, text)) == ("miss", "never")


def test_an_escape_hides_nothing_in_a_reply_that_looks_like_json():
    hidden = r' {"x": "\u0041pple \ud83d\ude42"}'
    for form in ({}, {"regex": ".+"}):
        assert {breach(Rule(never=[each], **form), hidden) for each in ("apple", "🙂")} == {"never"}
    assert breach(Rule(never=["\n"]), r"C:\new") is breach(Rule(never=["\n"]), r'"\\n"') is None


def test_any_text_forbids_no_token(token_bytes):
    matcher = matcher_of(token_bytes, Rule(any_text=True))
    stray, blank = token_bytes.single_bytes[b"\x80"], token_bytes.single_bytes[b" "]
    assert ending_of(matcher, [0, stray, *[blank] * 2 * MOST_BLANKS]) is None
    matcher.rewind(2)
    assert ending_of(matcher, [END]) == "token"
    reply = Reply(bytes(32), tuple(map(token_bytes.token, matcher.ids)), "token", ())
    assert reply.text("", errors="replace") == "<s>\ufffd"


@given(
    form=schemas.map(lambda s: {"json_schema": s}) | patterns.map(lambda p: {"regex": p}),
    never=st.just([]) | bans,
    is_raw=st.booleans(),
    seed=st.integers(0, 2**32),
)
def test_any_way_through_the_masks_passes_the_validator(token_bytes, form, never, is_raw, seed):
    rule, joiner = Rule(never=never, max_tokens=80, **form), " " * is_raw
    try:
        grammar = matcher_of(token_bytes, rule, joiner, is_raw).grammar
    except BadInput:
        assume(False)
    unbounded = rule
    if rule.json_schema is not None:
        unbounded = replace(rule, json_schema=without(rule.json_schema, LEFT_TO_THE_VALIDATOR))
    random = np.random.default_rng(seed)
    for steps in (2, 8, 24):
        matcher = ReplyMatcher(grammar)
        while matcher.ending is None and len(matcher.ids) < steps and matcher.allowed().any():
            matcher.take(int(random.choice(np.flatnonzero(matcher.allowed()))))
        while matcher.ending is None and matcher.allowed().any():
            matcher.take(closer(matcher))
        if matcher.ending in ("token", "newline"):
            reply = Reply(bytes(32), tuple(map(token_bytes.token, matcher.ids)), matcher.ending, ())
            assert breach(unbounded, reply.text(joiner)) is None, reply.text(joiner)


@pytest.mark.parametrize(
    ("banned", "text"),
    [("straße", "STRASSE"), ("STRASSE", "Straße"), ("ss", "ẞ"), ("office", "oﬃce"), ("ς", "Σ")],
)
def test_full_case_folding_holds_byte_by_byte(banned, text, token_bytes):
    matcher = matcher_of(token_bytes, Rule(never=[banned]))
    assert say(matcher, text) == "miss"
    assert len(matcher.ids) == len(text.encode())


def test_json_cannot_hide_a_banned_string_in_an_escape(token_bytes):
    rule = Rule(json_schema={"type": "string"}, never=["cat", 'a"b', "x/y"])
    for text in ('"\\u0063at"', json.dumps('A"B'), '"x\\/y"'):
        assert say(matcher_of(token_bytes, rule), text) == "miss"
    assert say(matcher_of(token_bytes, rule), json.dumps('c"at')) is None


def test_special_and_spare_tokens_are_forbidden(token_bytes):
    matcher = matcher_of(token_bytes, Rule(never=["cat"]))
    assert matcher.allowed()[[0, END, -2, -1]].tolist() == [False, True, False, False]


def test_the_joiner_is_no_part_of_what_is_banned(token_bytes):
    matcher = matcher_of(token_bytes, Rule(never=[" "]), joiner=" ")
    assert ending_of(matcher, [token_bytes.of.index(b" cat")]) is None
    assert say(matcher, " ") == "miss"


@pytest.mark.parametrize(
    ("rule", "before"),
    [(Rule(never=["cat"]), "a"), (Rule(regex=r"a\s*b"), "a"), (Rule(json_schema=FLAG), "{")],
)
def test_white_space_cannot_go_on(rule, before, token_bytes):
    for blank in " \n":
        assert say(matcher_of(token_bytes, rule), before + blank * (MOST_BLANKS + 1)) == "miss"


@pytest.mark.parametrize("rule", [Rule(regex="a {8}b"), Rule(one_of=["a        b", "a     c"])])
def test_white_space_that_the_rule_asks_for_is_allowed(rule, token_bytes):
    assert say(matcher_of(token_bytes, rule), "a        b") is None


@pytest.mark.parametrize(
    ("rule", "text", "ending"),
    [
        (Rule(one_of=["cat"]), " cat\n", "newline"),
        (Rule(one_of=["cat"]), " ca\n", "miss"),
        (Rule(regex="a\nb"), " a\nb\n", "newline"),
        (Rule(json_schema=FLAG), ' {\n"a":true}\n', "newline"),
        (Rule(never=["cat"]), " a\n", "newline"),
        (Rule(never=["cat"]), " \n", None),
    ],
)
def test_a_newline_ends_a_raw_reply_once_the_rule_accepts_it(rule, text, ending, token_bytes):
    matcher = matcher_of(token_bytes, rule, " ", is_raw=True)
    assert (say(matcher, text), len(matcher.ids)) == (ending, len(text))
    assert say(matcher_of(token_bytes, rule), text[1:]) != "newline"


@pytest.mark.parametrize("rule", [Rule(one_of=["cat."]), Rule(regex="[a-z.]+")])
def test_one_token_may_finish_the_text_and_its_line(rule, token_bytes):
    matcher = matcher_of(token_bytes, rule, " ", is_raw=True)
    assert ending_of(matcher, map(token_bytes.of.index, (b" ca", b"t.\n"))) == "newline"


def test_looking_ahead_and_going_back_leave_no_trace(token_bytes):
    rule = Rule(json_schema=FLAG, never=["cat"])
    used, fresh = matcher_of(token_bytes, rule), matcher_of(token_bytes, rule)
    assert say(used, '{"a":true}x') == "miss"
    used.rewind(2)
    assert used.forced(8)
    for matcher, text in ((used, 'a":'), (fresh, '{"a":')):
        say(matcher, text)
    assert used.ids == fresh.ids
    assert (used.allowed() == fresh.allowed()).all()


BIG = 1234567890123456789


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"type": "integer", "minimum": 0, "maximum": 2**64 - 1}, "12345678901234567890"),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, "9007199254740993"),
        ({"type": "integer", "minimum": 0, "maximum": 99, "multipleOf": 2}, "-125"),
        ({"type": "number", "exclusiveMinimum": 1}, "0.5"),
        ({"properties": {"maximum": {"const": {"maxItems": 1}}}}, '{"maximum":{"maxItems":1}}'),
        ({"anyOf": [{"const": BIG}, {"type": "integer"}]}, "5"),
    ],
)
def test_no_bound_stops_the_model_in_a_value(schema, text, token_bytes):
    matcher = matcher_of(token_bytes, Rule(json_schema=schema))
    assert (say(matcher, text), ending_of(matcher, [END])) == (None, "token")


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"const": BIG}, "N"),
        ({"type": "integer", "enum": [BIG, 7]}, "N"),
        ({"properties": {"a": {"items": {"enum": [BIG, "b"]}}}}, '{"a": ["b", N]}'),
        ({"const": {"a": [1, BIG]}}, '{"a":[1,N]}'),
    ],
)
def test_a_listed_number_is_exact(schema, text, token_bytes):
    def ending(number):
        matcher = matcher_of(token_bytes, Rule(json_schema=schema))
        return say(matcher, text.replace("N", str(number))) or ending_of(matcher, [END])

    assert ending(BIG) == "token"
    assert {ending(each) for each in (int(float(BIG)), BIG // 10, BIG * 10, -BIG)} == {"miss"}


@pytest.mark.parametrize(
    ("schema", "fits", "more"),
    [
        ({"type": "string", "maxLength": 2}, '"猫\\n', "u"),
        ({"$ref": "#/$defs/a", "$defs": {"a": {"type": "array", "maxItems": 1}}}, "[1", ","),
        ({"type": "object", "maxProperties": 1}, '{"a":1,"b', '"'),
        ({"anyOf": [{"type": "null"}, {"maxLength": 1}, {"maxLength": 3}]}, '"abc', "d"),
    ],
)
def test_a_value_may_outgrow_its_bound_and_the_reply_stops_there(schema, fits, more, token_bytes):
    matcher = matcher_of(token_bytes, Rule(json_schema=schema))
    assert (say(matcher, fits), say(matcher, more)) == (None, "limit")
