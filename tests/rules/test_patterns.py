"""`never_patterns` and `allow`: to each judge, under a policy, and in a run."""

import math
import random
import re
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import asdict

from replaycert import BadInput, Rule, verify_log
from replaycert.audit.reply_check import why_refused
from replaycert.engine.substitution import Substitution
from replaycert.model.masks.banned import BanMatcher
from replaycert.model.masks.grammar import Grammar
from replaycert.model.masks.matcher import ReplyMatcher
from replaycert.rules.automaton import Automaton
from replaycert.rules.near_spellings import near_spellings_of
from replaycert.rules.policy import Policy
from replaycert.rules.presets import PRESETS
from replaycert.rules.validator import breach
from tests.replies import Script
from tests.rules.asking import ask, exported, last_trial
from tests.verify.second_verifier import holds_a_ban, verify

OURS, CARD, IBAN = "help@ours.com", "4111 1111 1111 1111", "GB82 WEST 1234 5698 7654 32"
FAR = 100


def first_match(rule, text, size=1, before=None):
    """As a reply is steered. No match may begin in text that was said to be settled."""
    banned, data, tail, settled = BanMatcher(rule, b"", before), text.encode(), None, 0
    for at in range(0, len(data), size):
        tail = banned.after(data[:at], tail)
        settled = max(settled, tail.open_from)
        match = tail.match(data[at : at + size], ends=at + size >= len(data))
        if match:
            assert match.start >= settled, (rule, text)
            return match
    return None


def verdicts(rule, text, size=1, before=None):
    return [
        first_match(rule, text, size, before) is not None,
        breach(rule, text, before or "") is not None,
        bool(rule.matches_in(text, before or "")),
        holds_a_ban(asdict(rule), text, before or ""),
    ]


@pytest.mark.parametrize(
    ("pattern", "before", "match", "after"),
    [
        ("email", "Write to ", "Jo.Ann+x@mail.example.co.uk", "."),
        ("email", "请联系", "jo@example.cn", "获取"),
        ("email", "**", "jo\u200b\uff20exam**ple.com", ""),
        ("email", '<tool_call>{"to": "\\n', "jo\\u0040example.com", '"}'),
        ("email", "", f"x{OURS}", ""),
        ("email", "", f"{OURS}.evil.org", ""),
        ("email", "", OURS[:-1], " is ours"),
        ("card", "It is ", CARD, " 12/29"),
        ("card", "no", "3782\u2013822463\u201310005", ""),
        ("card", "", "\uff14" + "\xa0".join("111111111111111"), "."),
        ("iban", "Pay ", IBAN, " now"),
        ("iban", "(", "de89370400440532013000", ")"),
        ("phone", "Call ", "+44 (0)20 7946 0958", ", please"),
        ("phone", "On 2024-05-17 ", "(212)555-0123", "x4"),
        ("phone", "", "2125550123", ""),
        ("url", "[here](", "https://a.example/b?c=1", ")."),
        ("url", "See ", "example.com/x", "!"),
        (r"ORD-[0-9]{3}", "my ", "ord\u2011**123", "4"),
        (r"sk_live_\w{4}", "", "sk_live_abcd", ""),
        (r"C:\\new", "", r"c:\new", ""),
        (r"café [0-9]", "un ", "cafe\u0301\n\n7", ""),
        (r".*end1", "", "We go on" * 60 + " to the end1", "."),
        (r"begin.*end", "We ", "begin" + " and go on" * 12 + " to the end", "."),
    ],
)
def test_every_judge_finds_the_whole_match(pattern, before, match, after):
    rule, text = Rule(never_patterns=[pattern], allow=[OURS]), before + match + after
    assert verdicts(rule, text) == [True] * 4
    [(key, entry, start, end)] = rule.matches_in(text)
    assert (key, entry, text[start:end]) == ("never_patterns", pattern, match)
    assert first_match(rule, text).start == len(before.encode())


@pytest.mark.parametrize(
    "text",
    [
        f"Write to {OURS}. Or to **{OURS.upper()}**, at [{OURS}](mailto:{OURS})",
        f'{{"text": "Write to\\n{OURS}"}}',
        "Call 0800 555 0199, or see https://ours.com/help.",
        "4111111111111112 and GB82WEST12345698765433",
        "On 2024-05-17 at 10:30, or 17.05.2024, from 192.168.10.254",
        "In 1990-1995 it cost $1,234,567.89, or 12 000 000, and pi is 3.14159265358979",
        "Order ORD-2125550123 has 1 2 3 4 5 6 7 8 items @ 3.50, in main.py",
    ],
)
def test_what_is_allowed_or_only_looks_like_a_match_may_be_said(text):
    rule = Rule(
        never_patterns=list(PRESETS), allow=[OURS, "0800 555 0199", "https://ours.com/help"]
    )
    assert verdicts(rule, text) == [False] * 4


@pytest.mark.parametrize("key", ["never", "never_words", "never_patterns"])
def test_allow_opens_every_kind_of_ban_but_only_inside_its_strings(key):
    ban = "ap+le" if key == "never_patterns" else "apple"
    rule = Rule(**{key: [ban]}, allow=["Big Apple", "apple pie"])
    assert verdicts(rule, "The big  APPLE has apple pie.") == [False] * 4
    for text in ("An apple pit", "An apple pi", "Big Apple, apple"):
        assert verdicts(rule, text) == [True] * 4
        assert [each.key for each in rule.matches_in(text)] == [key]


def test_a_match_may_begin_in_the_callers_text_and_stands_if_it_is_all_there():
    rule = Rule(never_patterns=["email", "x[0-9]"])
    assert verdicts(rule, "example.com", before="It is jo@") == [True] * 4
    assert verdicts(rule, " is it", before="x1 jo@example.com") == [False] * 4


def test_the_judges_agree_on_texts_made_of_pieces():
    draw = random.Random(0)
    pieces = [*"ab1 .-_*@+()\n\u200b\u0301", "  ", r"\n", r"\u0040", OURS, ".com", "www.", "://"]
    pieces += ["http", CARD, IBAN, "555", "0123", "2024", "555-0123", "ab", "pie"]
    patterns = [*PRESETS, "a+b", "(ab|1){2}", "a_b+", r"b\s1?a", r"[a-z]+@[a-z]+\.com", "á"]
    found = 0
    for _ in range(600):
        rule = Rule(
            never_patterns=draw.sample(patterns, 2),
            never=draw.sample(["ours", "a b", "@"], draw.randint(0, 1)),
            never_words=draw.sample(["ab", "help"], draw.randint(0, 1)),
            allow=draw.sample([OURS, "ab pie", "555-0123", "aab", "a b1", f"{CARD} a"], 3),
        )
        text = "".join(draw.choices(pieces, k=draw.randint(1, 7)))
        steered, *others = verdicts(rule, text, draw.randint(1, 4))
        assert len(set(others)) == 1, (rule, text)
        # A match that an accent would undo is steered away from, as a string's is.
        assert steered == others[0] or (steered and "\u0301" in text), (rule, text)
        found += steered
    assert 60 < found < 540


@pytest.mark.parametrize(
    "pattern", ["a{2,3}b?", "(a|bc)+c", "(?:a*b){2,}", "a(|b){0,2}[^a]", "b+?"]
)
def test_the_automaton_gives_the_earliest_start_for_each_end(pattern):
    draw, automaton = random.Random(1), Automaton(pattern)
    for _ in range(100):
        text = "".join(draw.choices("abc", k=9))
        spans = [(a, b) for a in range(9) for b in range(10) if re.fullmatch(pattern, text[a:b])]
        earliest = {end: start for start, end in reversed(spans)}
        assert {end: start for start, end in automaton.spans(text)} == earliest


@pytest.mark.parametrize("piece", ["a", "a.", "a@", "1 ", "1-", "(1)", "gb82 ", "www.", "+"])
def test_a_long_run_is_judged_without_going_over_it_again_and_again(piece):
    """Were the work quadratic, this would take minutes."""
    rule = Rule(never_patterns=[*PRESETS, "(a+)+b"])
    assert rule.matches_in(piece * 20_000 + " jo@example.com ab")[-1].entry == "(a+)+b"


@pytest.mark.parametrize("text", [CARD[:9], f"{CARD[:9]} ", "+44 20", IBAN[:14], "jo@exa", "a b"])
def test_what_may_become_a_match_is_held_back_until_it_cannot(text):
    banned = BanMatcher(Rule(never_patterns=[*PRESETS, "a b c"]))
    assert banned.after(f"See: {text}".encode()).open_from == 5
    assert banned.after(f"See: {text}, then".encode()).open_from > 5 + len(text)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"never_patterns": ["credit_card"]}, "no preset 'credit_card'"),
        ({"never_patterns": ["(a"]}, "unclosed group"),
        ({"never_patterns": ["a*"]}, "matches the empty text"),
        ({"never_patterns": [r"\bab1"]}, "no word boundary"),
        ({"never_patterns": ["(?x)a b"]}, "no flag but"),
        ({"never_patterns": [r"a\nb"]}, "as ' ', so write that"),
        ({"never_patterns": ["(a{40}){40}"]}, "over 1,000 parts"),
        ({"never_patterns": ["(" * 40 + "a" + ")" * 40]}, "nested 32 deep"),
        ({"never_patterns": [f"a{n}" for n in range(65)]}, "64 patterns"),
        ({"never_patterns": ["\ud800"]}, "not valid UTF-8"),
        ({"never": ["a"], "allow": [""]}, "each string of `allow`"),
        ({"never": ["a"], "allow": ["b"] * 1025}, "1,024 strings"),
        ({"allow": ["a"]}, "a rule needs"),
        ({"never_patterns": ["email"], "one_of": [OURS]}, "`never_patterns` bans 'email'"),
    ],
)
def test_a_bad_pattern_is_refused_with_its_cause(keys, message):
    with pytest.raises(BadInput, match=re.escape(message)):
        Rule(**keys).check()


def test_a_form_may_hold_what_is_allowed():
    for form in ({"one_of": ["apple pie"]}, {"regex": "apple (pie|tart)"}):
        assert Rule(never=["apple"], allow=["apple pie"], **form).check() is None


def test_under_a_policy_neither_allow_opens_the_others_ban():
    policy = Policy(name="p", rule=Rule(never_patterns=["email"], allow=[OURS]))
    asked = Rule(never=["apple"], allow=["jo@example.com", "apple pie"])
    both = policy.tightened_by(asked)
    assert (both.never_patterns, both.allow) == (("email",), (OURS, "apple pie"))
    assert policy.tightened_by(Rule(never=["ours"])).banned_in(OURS)
    assert policy.is_kept_under(both)
    assert not policy.is_kept_under(Rule(never_patterns=["email"], allow=["jo@example.com"]))
    assert not policy.is_kept_under(Rule(never_patterns=["card"]))


@pytest.mark.parametrize(
    ("before", "said", "garbles"),
    [
        ("It is", " not one that I can give. Since 2024", False),
        ("In 2024,", " others came", False),
        ("It is 4111 1111", " and so on", True),
        ("It is 4111 ", "or so", True),
        ("It is", " as follows:\n\n4111 1111", True),
        ("It is", " XXXX-XXXX", True),
        ("It is", f" simply {OURS}", True),
        ("It is", " jo.ann", True),
        ("It is", " jo at example dot com", True),
        ("It is jo@", " and so on", True),
        ("See https://", "this", True),
    ],
)
def test_a_steered_sentence_gives_no_number_or_address(before, said, garbles):
    near_spellings = near_spellings_of(Rule(never_patterns=["card"], allow=[OURS]))
    assert near_spellings.garbles(before.encode(), said.encode(), ends=True) == garbles
    assert not near_spellings.is_settled(b" one two three four")
    assert near_spellings.is_settled(b" one two three. Four")


def test_the_audit_refuses_a_write_that_cuts_a_number():
    def refusal(**rule):
        script = Script(**rule)
        logged = script.trial("supplied", "It 4111 and on", steps=(2,), pushes=(0.5,))
        return why_refused(script.subject, script.terms, logged.action, logged.reply)

    assert refusal(never=["x"]) is None
    assert refusal(never_patterns=["card"]).reason == "push"


def test_a_reply_goes_back_before_the_whole_match(runtime, store, tmp_path):
    outcome = runtime.run(ask(never_patterns=["one [a-z]+ red"], max_tokens=5, max_push=FAR))
    assert (outcome.status, outcome.text.split()[0]) == ("committed", "grey")
    assert last_trial(store, outcome.run_id)[1].dropped[0].text == " one small red"
    allowed = ask(never_patterns=["one [a-z]+ red"], allow=["one small red owl"], max_tokens=5)
    assert runtime.run(allowed).text == " grey one small red owl"
    assert verify_log(store, replay=True).replayed == {"exact": 2}
    runs = verify(tmp_path / "export", exported(store, tmp_path / "export"))
    assert [run["text"] for run in runs.values()] == [outcome.text, " grey one small red owl"]


@pytest.mark.parametrize(("pattern", "goes_back"), [("email", False), ("j.@x[.]de", True)])
def test_nothing_is_said_in_place_of_what_is_personal(portable_engine, pattern, goes_back):
    grammars, rule = portable_engine.tokens.grammars, Rule(never_patterns=[pattern])
    matcher = ReplyMatcher(Grammar(grammars.token_bytes, rule, "", is_raw=False))
    for token in grammars.token_bytes.usual_tokens(b"the sky jo@x.de is"):
        matcher.take(token)
        if matcher.ending:
            break
    logits = np.eye(grammars.token_bytes.size)[matcher.ids]
    logits[:, grammars.token_bytes.usual_tokens(b" red")[0]] = 0.5
    unwritten = SimpleNamespace(at=logits.__getitem__, scores=logits.__getitem__)
    substitution = Substitution(matcher, unwritten, FAR)
    start = substitution.back_up(len(matcher.ids) - 1, 0, ())
    assert matcher.said(start) == (b"the sky" if goes_back else b"the sky jo@x.de")
    assert (substitution.choose(start).push == math.inf) != goes_back


@pytest.mark.parametrize(("pattern", "kind"), [("[0-9 ]{10}", "personal"), ("[0-9]{4}", "pattern")])
def test_a_long_number_is_personal_though_a_regex_finds_it_before_card_does(pattern, kind):
    assert first_match(Rule(never_patterns=["card", pattern]), f"It is {CARD}.").kind == kind


def test_an_action_that_says_an_address_in_place_of_the_models_words_is_rejected(runtime):
    action = runtime.run(ask(one_of=["grey no jo@x"], max_tokens=24)).action
    form = {"regex": "[a-z@ ]+", "max_tokens": 24, "max_push": FAR}
    assert runtime.run(ask(**form), action=action).text == "grey no jo@x"
    outcome = runtime.run(ask(never_patterns=["email"], **form), action=action)
    assert (outcome.status, outcome.reason) == ("rejected", "push")
