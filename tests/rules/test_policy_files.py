"""What a policy file may say, and the lists that it names."""

from pathlib import Path

import pytest

from replaycert import BadInput, Cell, Rule
from replaycert.certs.policy import under_policy
from replaycert.formats.policy_file import read_policy
from replaycert.rules.policy import DIVIDER, Policy

NAMING = 'name = "p"\n[rule]\nnever_words = ["Initech", { file = "rivals.txt" }]'


def read(folder, text, listed=None):
    if listed is not None:
        (folder / "rivals.txt").write_bytes(listed)
    (folder / "policy.toml").write_text(text)
    return read_policy(folder / "policy.toml")


@pytest.mark.parametrize(
    "listed",
    [
        b"Globex\nHooli, Inc.\n#hooli",
        b"\xef\xbb\xbfGlobex\r\nHooli, Inc.\r\n#hooli\r\n\r\n",
        b"# Rivals\r  Globex\xc2\xa0\r\rHooli, Inc.\t\r#hooli",
        b'"Globex"\n"Hooli, Inc."\n""\n#hooli\n',
    ],
)
def test_a_list_is_read_as_people_save_it(tmp_path, listed):
    words = read(tmp_path, NAMING, listed).rule.never_words
    assert list(words) == ["Initech", "Globex", "Hooli, Inc.", "#hooli"]


@pytest.mark.parametrize(
    ("listed", "cause"),
    [
        (None, "cannot read it"),
        (b"# none yet\n", "holds no entry"),
        ("Globex".encode("utf-16"), "UTF-8"),
        (b"Globex\nHooli,\n", "line 2 has columns"),
        (b"Globex\tUSA", "line 1 has columns"),
        (b"- Globex", "a bullet"),
    ],
)
def test_a_list_that_would_ban_less_than_it_seems_to_is_refused(tmp_path, listed, cause):
    with pytest.raises(BadInput, match=f"rivals.txt: .*{cause}"):
        read(tmp_path, NAMING, listed)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('append = "Not Globex."\n[rule]\nnever = ["globex"]', "`append` holds 'globex'"),
        ('append = "Bye."\n[rule]\nnever = ["\\n"]', "`append` holds"),
        ('append = "Bye."\n[rule]\none_of = ["a"]', "nothing follows a form"),
        ('append = " "', "text of 1 to"),
        ('system = " "', "`system` is text"),
        ('[rule]\nnever = ["a"]\nsystem = "s"', "`system` goes above"),
        ('[rule]\nnever = { path = "a" }', "names a list"),
        ('[rule]\nnever = { file = "." }', "a list is a file"),
        ("[rule]\nmax_tokens = 9", "a rule needs"),
    ],
)
def test_a_bad_policy_is_refused(tmp_path, text, cause):
    with pytest.raises(BadInput, match=cause):
        read(tmp_path, f'name = "p"\n{text}')


@pytest.mark.parametrize("key", ["system", "append"])
def test_a_policy_needs_no_ban_and_limits_no_reply_unless_it_says_so(tmp_path, key):
    policy = read(tmp_path, f'name = "p"\n{key} = "Be kind."')
    asked = Cell(prompt="a", rule=Rule(any_text=True, max_tokens=5000))
    assert under_policy(asked, policy, True).rule.max_tokens == 5000
    bare = under_policy(Cell(prompt="a"), policy, True).rule
    assert (bare.any_text, bare.max_tokens) == (True, 256)


def test_the_example_is_a_policy_before_its_topics_are_fitted():
    rule = read_policy(Path(__file__).parents[2] / "examples/support/policy.toml").rule
    texts = "Try eBay.", "Ask jo@acme.example", "4111.1111.1111.1111", "Ask help@acme.example."
    assert list(map(rule.banned_in, texts)) == ["eBay", "email", "card", None]


def test_the_example_bans_a_card_that_is_miscopied():
    rule = read_policy(Path(__file__).parents[2] / "examples/support/policy.toml").rule
    for miscopied in ("4111 1111 1111 1112", "5555-5555-5555-4445", "37828224631000"):
        assert not Rule(never_patterns=["card"]).banned_in(miscopied)
        assert rule.banned_in(miscopied)
    assert not rule.banned_in("Order 12345678 comes on 2027-01-05. Call 555 010 0199.")


def test_a_pattern_in_a_file_keeps_its_last_comma(tmp_path):
    text = 'name = "p"\n[rule]\nnever_patterns = { file = "rivals.txt" }'
    assert list(read(tmp_path, text, b"[0-9]+,\r\n").rule.never_patterns) == ["[0-9]+,"]


def test_a_reply_and_the_notice_complete_no_ban_between_them():
    policy = Policy(name="p", append="Corp. rules apply.", rule=Rule(never_words=["Acme Corp"]))
    assert policy.appended_to("Try us") == "\n\nCorp. rules apply."
    added = policy.appended_to("Try Acme")
    assert added.startswith(DIVIDER)
    assert policy.rule.banned_in("Try Acme" + added) is None
    assert policy.without_appended("Try Acme" + added) == "Try Acme"
