"""What a ban means, to the judge that steers and to the validator."""

import json
import random
import unicodedata
from itertools import pairwise

import pytest
from msgspec.structs import asdict, replace

from replaycert import BadInput, Rule
from replaycert.audit.reply_check import why_refused
from replaycert.certs.chat import Message
from replaycert.model.masks.banned import BanMatcher, BannedSpan, fold
from replaycert.rules.rule import MAX_BANNED_BYTES, MAX_BANS
from replaycert.rules.validator import breach
from tests.replies import Script
from tests.verify.second_verifier import holds_a_ban

PIECES = [
    *"abeiAI  .-'\"*_`~1\n\\{",
    *"\u0130\u0131\u0307\u0301\u0323\u0302\xe9\u1ec7\xea\xdf\ufb01\uff41\u2019\u2014\xa0\u200b\xad",
    *"猫ですか\u3099가\u1100\u1161\u11a8각क\u093e\u0b47\u0b3e™🙂\ufe0f",
    *(r"\u0061", r"\n", r"\ud83d", r"\ude42", r"\\", r"\u00", "ss", "fi"),
]
BANS = "Apple", "İstanbul", "don't", "New York", "e-mail", "Việt", "Straße", "office", "οδός", "각"
LIKE = {
    " ": [*" \xa0\u2009\u202f\u3000\t\n", "  ", "\r\n"],
    "'": "'\u2019\u2018\u02bc\xb4\uff07",
    "-": "-\u2010\u2011\u2013\u2014\u2212\uff0d",
    "i": "iI\u0130\u0131\u2170",
    "İ": "iI\u0130\u0131",
    "ß": ["ß", "ẞ", "SS"],
}
HIDDEN = [*"\u200b\u200d\u2060\xad\ufeff\ufe0f\u202e\U000e0041*_`", "**", "~~", "\u200b" * 70]


def first_match(rule, text, rng, begun=""):
    """The steering judge's, with the text cut into tokens at any bytes."""
    banned, data, opens = BanMatcher(rule, b"", begun), text.encode(), []
    cuts = sorted({0, len(data), *(rng.randint(0, len(data)) for _ in range(rng.randrange(7)))})
    for start, end in [*pairwise(cuts), (len(data), len(data))]:
        tail = banned.after(data[:start])
        opens.append(tail.open_from)
        match = tail.match(data[start:end], ends=start == end)
        if match:
            assert match.start >= max(opens), ascii((rule, begun, text, opens))
            return match, data[:end].decode(errors="ignore")
    return None, text


def respelt(ban, rng):
    letters = []
    for letter in ban:
        wide = chr(ord(letter) + 0xFEE0) if letter.isascii() else letter
        letter = rng.choice(LIKE.get(letter, [letter, letter.upper(), letter.lower(), wide]))
        letters += unicodedata.normalize(rng.choice(["NFC", "NFD"]), letter)
    return "".join(each + rng.choice(HIDDEN) * (rng.random() < 0.2) for each in letters)


@pytest.mark.parametrize("seed", range(4))
def test_the_two_judges_agree_with_each_other_and_the_docs(seed):
    rng, found = random.Random(seed), 0
    for _ in range(500):
        pieces = rng.sample(PIECES, 5)

        def some(least, most, pieces=pieces):
            return "".join(rng.choices(pieces, k=rng.randint(least, most)))

        rule = Rule(never=[some(2, 4)] * rng.randrange(2), never_words=[some(1, 3), some(1, 2)])
        begun, text = some(0, 4) * rng.randrange(2), rng.choice(["", "["]) + some(0, 8)
        is_banned = breach(rule, text, begun) is not None
        whole = BanMatcher(rule, b"", begun).after(b"").match(text.encode(), ends=True)
        assert (whole is not None) == is_banned, ascii((rule, begun, text))
        match, said = first_match(rule, text, rng, begun)
        assert (breach(rule, said, begun) is not None) == bool(match), ascii((rule, begun, text))
        assert holds_a_ban(asdict(rule), text, begun) == is_banned, ascii((rule, begun, text))
        found += is_banned
    assert 100 < found < 400


@pytest.mark.parametrize("key", ["never", "never_words"])
@pytest.mark.parametrize("ban", BANS)
def test_no_other_spelling_gets_past_either_judge(key, ban):
    rng, rule = random.Random(ban), Rule(**{key: [ban]})
    for _ in range(40):
        before = rng.choice(["", "So, ", "Words go on. " * 20])
        text = before + respelt(ban, rng) + rng.choice(["", ".", "'s day"])
        if rng.random() < 0.3:
            text = json.dumps([text])
            before = f'["{before}'
        match, _ = first_match(rule, text, rng)
        assert (breach(rule, text), match and match.start) == (key, len(before)), ascii(text)


@pytest.mark.parametrize(
    ("keys", "begun", "text", "is_banned"),
    [
        ({"never": ["cat"]}, "", "location", True),
        ({"never_words": ["cat"]}, "", "location, cats, bobcat", False),
        ({"never_words": [" cat"]}, "", "Cat-like", True),
        ({"never_words": ["Apple"]}, "", "Apple™", True),
        ({"never_words": ["Apple"]}, "", "我喜欢Apple的手机", True),
        ({"never_words": ["苹果"]}, "", "我喜欢苹果手机", True),
        ({"never_words": ["แมว"]}, "", "ฉันรักแมวมาก", True),
        ({"never_words": ["애플"]}, "", "애플은", True),
        ({"never_words": ["कम"]}, "", "कमी", False),
        ({"never_words": ["c++"]}, "", "C++17", True),
        ({"never": ["cafe"]}, "", "caf\xe9", False),
        ({"never": ["a**"]}, "", "a cat", False),
        ({"never": ["api_key"]}, "", "**API**_key", True),
        ({"never": ["\u2014"]}, "", "a-b \u2013", False),
        ({"never": ["**"]}, "", "**a**", True),
        ({"never": ["\u2764\ufe0f"]}, "", "I \u2764 it", False),
        ({"never": ["\u2764"]}, "", "I \u2764\ufe0f it", True),
        ({"never": ["apple"]}, "I like App", "le", True),
        ({"never": ["apple"]}, "I like Apple", " a lot", False),
        ({"never_words": ["apple"]}, "I like Apple", ".", False),
        ({"never_words": ["apple"]}, "I like pine", "apple", False),
        ({"never_words": ["new york"]}, "New" + "\u200b" * 500, " York", True),
        ({"never": ["apple"]}, '{"a": "App\\u00', "6ce", True),
    ],
)
def test_what_a_ban_matches(keys, begun, text, is_banned):
    rule = Rule(**keys)
    match, _ = first_match(rule, text, random.Random(0), begun)
    assert (bool(breach(rule, text, begun)), bool(match)) == (is_banned, is_banned)


def test_a_word_is_open_until_a_boundary_follows():
    banned = BanMatcher(Rule(never_words=["firewall"]), b" ")
    tail = banned.after(b" A **fire")
    assert (tail.open_from, tail.match(b"wall", ends=False)) == (5, None)
    assert tail.match(b"wall", ends=True) == tail.match(b"wall.", ends=False) == BannedSpan(5, 13)
    assert [banned.after(each).open_from for each in (b" bonfire", b" A \xef\xac")] == [8, 3]
    assert BanMatcher(Rule(never=["ab"]), b"", "xa").after(b"").match(
        b"b", ends=False
    ) == BannedSpan(0, 1)


def test_a_joiner_is_read_only_if_the_caller_gave_it():
    rule = Rule(never=[": ", " x"])
    tail = BanMatcher(rule, b": ", "").after(b"")
    assert (tail.match(b": y", ends=True), breach(rule, "y", ": ")) == (None, None)
    assert (tail.match(b": x", ends=True), breach(rule, "x", ": ")) == (BannedSpan(1, 3), "never")
    usual = BanMatcher(rule, b" ")
    assert usual.after(b"").match(b" x", ends=True) is usual.after(b" ").match(b"x", True) is None
    assert usual.after(b"").match(b"  x", ends=True) == BannedSpan(1, 3)


def test_the_run_audit_reads_on_from_a_begun_message():
    script = Script(never_words=["red dog"])
    logged = script.trial("unsteered", "dog")
    messages = [Message("user", "Name a pet."), Message("assistant", "A red")]
    begun = replace(script.subject.cell, prompt=None, messages=messages)
    causes = [
        why_refused(
            replace(script.subject, cell=cell), script.terms.obey, logged.action, logged.reply
        )
        for cell in (script.subject.cell, begun)
    ]
    assert causes == [None, ("validator", "it breaks the rule's `never_words`")]


def test_a_heap_of_accents_is_cut_short_alike():
    heap = "\u0301\u0323" * 20_000
    assert fold(f"x{heap}y") == fold(f"x{heap[:30]}y") != fold(f"x{heap[:29]}y")
    assert breach(Rule(never=[f"x{heap[:30]}y"]), f"x{heap}y") == "never"


def test_format_2_keeps_its_own_matching():
    rule = Rule(one_of=["don\u2019t"], never=["don't", "\xe9"])
    assert (breach(rule, "don\u2019t", version=2), breach(rule, "don\u2019t")) == (None, "never")
    assert breach(rule, "DON'T", version=2) == breach(rule, "E\u0301", version=2) == "never"


def test_the_longest_list_is_taken_and_a_longer_refused():
    words = [f"w{number}" for number in range(MAX_BANS)]
    assert breach(Rule(never_words=words), "It is W99999.") == "never_words"
    with pytest.raises(BadInput, match="100,000 strings in all"):
        Rule(never=["x"], never_words=words).check()
    with pytest.raises(BadInput, match="2,000,000 bytes in all"):
        Rule(never=["\xe9" * 100] * (MAX_BANNED_BYTES // 200 + 1)).check()
    with pytest.raises(BadInput, match="not valid UTF-8"):
        Rule(never=["\ud800"]).check()


def test_a_list_that_changes_is_read_again():
    words = ["a"]
    rule = Rule(never_words=words)
    assert breach(rule, "b") is None
    words.append("b")
    assert breach(rule, "b") == "never_words"


def holding(value):
    return {"json_schema": {"type": "object", "properties": {"a": value}, "required": ["a"]}}


@pytest.mark.parametrize(
    ("form", "part"),
    [
        ({"json_schema": {"type": "object", "required": ["title"]}}, "the key 'title'"),
        ({"json_schema": {"$ref": "#/$defs/a", "$defs": {"a": {"const": "title"}}}}, '"title"'),
        (holding({"const": "Title"}), 'requires "Title"'),
        (holding({"enum": ["title", "petit"]}), "another banned value of its `enum`"),
        (holding({"anyOf": [{"const": "title"}, {"const": "petit"}]}), '"title"'),
        ({"one_of": ["title", "petit"]}, "every string of `one_of`, such as 'title'"),
        ({"regex": r"\d+ titles?\."}, "the regex forces ' title"),
        ({"regex": "(?i)[a-z]+ (title|petit)+"}, "the regex forces 'title'"),
    ],
)
def test_a_ban_that_makes_the_form_impossible_is_refused(form, part):
    with pytest.raises(BadInput, match="`never` bans 'tit'") as refused:
        Rule(never=["tit"], **form).check()
    assert part in str(refused.value)
    Rule(never_words=["tit"], **form).check()


@pytest.mark.parametrize(
    ("regex", "reply"),
    [
        ("cats?", "cats"),
        ("cat?", "ca"),
        ("(cat)*x", "x"),
        ("(cat){0,2}x", "x"),
        ("cat|dog", "dog"),
        ("[cat]", "a"),
        ("[ cat [x]]", "x"),
        (r"\w*cat", "bobcat"),
        ("(a|cat)", "a"),
        ("c+at", "ccat"),
        ("ca(t)+", "catt"),
        ("(c)(?:at+)", "catt"),
        ("(?x)a # cat", "a"),
    ],
)
def test_a_regex_with_a_way_round_the_ban_is_taken(regex, reply):
    rule = Rule(regex=regex, never_words=["cat"])
    rule.check()
    assert breach(rule, reply) is None
