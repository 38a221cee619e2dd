"""What may not stand in a banned word's place, judged on text that no model made."""

import pytest

from replaycert import Rule
from replaycert.rules.near_spellings import is_inside_a_word, near_spellings_of

BANS = Rule(never=["firewall"], never_words=["Apple", "cat", "city", "language model", "防火墙"])


@pytest.mark.parametrize(
    ("text", "garbles"),
    [
        ("use a fire|work.", True),
        ("use a| router.", False),
        ("by| Aple.", True),
        ("by| Äpple.", True),
        ("by| Appel.", True),
        ("by| Apples.", True),
        ("by| A-pple.", True),
        ("by| Samsung.", False),
        ("a| cats.", True),
        ("a| car.", False),
        ("two| cities.", True),
        ("a| fire wall.", True),
        ("a| fyrewal.", True),
        ("a language| models.", True),
        ("a| languages model.", True),
        ("a language| tool.", False),
        ("fashion| models.", False),
        ("in| 1990.", True),
        ("code| X7.", True),
        ("don|'t go", True),
        ("使用|路由器。", False),
    ],
)
def test_a_near_spelling_is_a_word_of_its_own(text, garbles):
    before, said = text.encode().split(b"|")
    assert near_spellings_of(BANS).garbles(before, said, ends=False) == garbles


def test_a_word_that_may_go_on_is_not_yet_judged():
    near_spellings = near_spellings_of(BANS)
    assert not near_spellings.garbles(b"to", b" appl", ends=False)
    assert near_spellings.garbles(b"to", b" appl", ends=True)
    is_settled = near_spellings_of(Rule(never=["firewall"])).is_settled
    assert [is_settled(each) for each in (b" fire wall", b" fire wall is")] == [False, True]


@pytest.mark.parametrize("text", ["a|b", "3|.5", "3.|5", "it'|s", "e|\u0301", "me@|home", "क|ि"])
def test_inside_a_word(text):
    assert is_inside_a_word(*text.encode().split(b"|"))


@pytest.mark.parametrize("text", ["|a", "a| b", "a|.", "a.| B", '"|a', "防|火", "- |a"])
def test_between_words(text):
    assert not is_inside_a_word(*text.encode().split(b"|"))


def test_inside_a_character():
    assert is_inside_a_word("防".encode()[:1], "防".encode()[1:])
