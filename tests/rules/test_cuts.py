"""What counts as cutting or changing a value, on replies that no model made."""

import numpy as np
import pytest

from replaycert import Action, Cell
from replaycert.audit.reply_check import why_refused
from replaycert.certs.obey import Obey, RuleTerms
from replaycert.certs.protocol import DEFAULT
from replaycert.certs.reply import Reply, Token
from replaycert.certs.terms import Subject
from replaycert.rules import cuts
from tests.rules.asking import END

SALT = bytes(32)
ONLY_A = {"properties": {"a": {}}, "additionalProperties": False}
A_AND_B = {"properties": {"a": {}, "b": {}}, "additionalProperties": False}


def refusal(rule, text):
    """`12<5|>` is the reply 12, whose end was steered where the model would have said 5."""
    tokens, instead, steps = [], [], []
    for place, piece in enumerate(text.replace(">", "<").split("<")):
        said = piece
        if place % 2:
            own, said = piece.split("|")
            steps.append(len(tokens))
            instead.append(Token(2 if own else END, own.encode()))
        if said:
            tokens.append(Token(3, said.encode()))
    reply = Reply(SALT, (*tokens, Token(END, b"</s>")), "token", tuple(instead))
    subject = Subject(SALT, Cell.parse({"prompt": "p", "rule": rule}), "2026-01-01", (1,), (), 3)
    obey = Obey(DEFAULT, RuleTerms("masks", (END,), 99, None, False))
    return why_refused(subject, obey, Action(np.ones((len(steps), 3, 4)), steps=steps), reply)


@pytest.mark.parametrize(
    ("schema", "text", "found"),
    [
        ({}, '{"a": "Mon<day|">}', cuts.CUT_STRING),
        ({}, '["a \\" b< c|"]>', cuts.CUT_STRING),
        ({}, '"Mon<|">', None),
        ({}, '{"a": "b<".|"}>', None),
        ({}, '{"a<b|">: 1}', None),
        ({"items": {"enum": ["bill"]}}, '["bill<ing|">]', None),
        ({"anyOf": [{"const": "bill"}, {"type": "string"}]}, '"bil<k|">', cuts.CUT_STRING),
        ({"pattern": "^[a-z]{1,3}$"}, '"mon<day|">', cuts.CUT_WORD),
        ({"pattern": "^[a-z]{1,3}$"}, '"red< fox|">', None),
        ({"pattern": "^[A-Za-z]+$"}, '"New< York|york>"', cuts.GLUED_WORDS),
        ({"pattern": "^[A-Za-z]{6,}$"}, '"Paris<"|ian>"', cuts.GLUED_WORDS),
        ({"pattern": "^check(in|out)$|^checkup$"}, '"check< up|up>"', None),
        ({"format": "date"}, '"2023-02-28<T|">', None),
        ({"format": "date"}, '"2023-04-3<1|0>"', cuts.CHANGED_NUMBER),
        ({"format": "date"}, '"<July|1>477-07-14"', cuts.INVENTED_DIGITS),
        ({"format": "date"}, '"2024-<Jul|0>1-14"', cuts.INVENTED_DIGITS),
        ({"format": "date"}, '"07</|1>4-09-30"', cuts.CHANGED_NUMBER),
        ({"format": "date"}, '"2024</|->07</|->14"', None),
        ({"format": "date"}, '<The|">2024-07-14"', None),
        ({"format": "date-time"}, '"2024-07-14<"|T>00:00:00<"|Z>"', None),
        ({"pattern": "^-?[0-9]*$"}, '"<five|->5"', cuts.INVENTED_DIGITS),
        ({"pattern": "^-?[0-9]*$"}, '"<five|">', cuts.CUT_STRING),
        ({"pattern": "^-?[0-9]*$"}, '"<$|5>"', None),
        ({"pattern": "^[A-Z]-[0-9]$"}, '"<a|A>-1"', None),
        ({}, '{"a": 12<5|}>', cuts.CUT_NUMBER),
        ({}, '{"a": <125|12>}', cuts.CUT_NUMBER),
        ({}, '{"a": 3<.5}|}>', cuts.CUT_NUMBER),
        ({}, '{"a": 3<.00}|}>', None),
        ({}, "3<. It|>", None),
        ({}, "[3<e5|]>", cuts.CUT_NUMBER),
        ({}, "[0<07|]>", cuts.CUT_NUMBER),
        (ONLY_A, '{"a": 125<,000|}>', cuts.CUT_NUMBER),
        ({}, '{"a": 125,<000|">b": 1}', cuts.CUT_NUMBER),
        ({}, '{"a": 3< years|0>}', cuts.CHANGED_NUMBER),
        ({}, '{"a":< -5| 5>}', cuts.CHANGED_NUMBER),
        ({}, '{"a": <"|5>}', None),
        ({"enum": [1, 2]}, "1<0|>", cuts.CUT_NUMBER),
        ({"enum": [12, 34]}, "<The|1><3|2>", None),
        ({"const": 12}, "1<3|2>", None),
        ({}, '["a<",|"]>', cuts.CUT_LIST),
        ({}, "[1<,|]>", cuts.CUT_LIST),
        ({}, '[<"|]>', cuts.CUT_LIST),
        ({}, "[1<}|]>", None),
        ({"const": [1]}, "[1<,|]>", None),
        ({"maxProperties": 1}, '{"a": true<,|}>', cuts.CUT_OBJECT),
        (A_AND_B, '{"a": 1<, |}>', cuts.CUT_OBJECT),
        ({"items": ONLY_A}, '[{"a": [1]}, {"a": 1<, |}>]', None),
        (A_AND_B, '{"b": 1<, |}>', cuts.CUT_OBJECT),
        (A_AND_B, '{"b": 1, "a": 1<, |}>', None),
        ({}, '["known as the "<red|]>', cuts.CUT_STRING),
        ({}, '["red"<or|]>', None),
        ({}, "{}< Here|>", None),
    ],
)
def test_in_json(schema, text, found):
    assert refusal({"json_schema": schema}, text) == found


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("wonder<ful|>", cuts.CUT_WORD),
        ("< wonderful| wond>.", cuts.CUT_WORD),
        ("caf<é|>", cuts.CUT_WORD),
        ("red< fox|>", None),
        ("1989<. It|>", None),
        ("1989<,|>", None),
        ("12<5| euros>", cuts.CUT_NUMBER),
        ("3<.5|>", cuts.CUT_NUMBER),
        ("125<,000|>", cuts.CUT_NUMBER),
        ("125<,000|000>", None),
        ("555<0|->0100", None),
        ("1<7|9>89", cuts.CHANGED_NUMBER),
        ("42<|00>", cuts.CHANGED_NUMBER),
        ("3.5<|0>", None),
        ("<The|1>989<.|>", None),
        ("<July|1>776<|->07-04", None),
        ("<In|4>2<|00>", cuts.INVENTED_DIGITS),
        ("<July|1>4<th|7>7-07-14", cuts.INVENTED_DIGITS),
        ("<July|7></|7>77", cuts.INVENTED_DIGITS),
        ("<Half|1><:|2>:45", cuts.INVENTED_DIGITS),
        ("14<th|7>7", cuts.CHANGED_NUMBER),
        ("<Call|5>55<-|0>100", None),
        ("2024<-|.>07<-|.>14", None),
        ("<-5|5>", cuts.CHANGED_NUMBER),
        ("The< capital|capital>of<France|f>rance", cuts.GLUED_WORDS),
        ("New< York|y>ork", cuts.GLUED_WORDS),
        ("<It|IT>< is|IS>", cuts.GLUED_WORDS),
        ("caf\xe9< noir|noir>", cuts.GLUED_WORDS),
        ("Yes<,|it>is", cuts.GLUED_WORDS),
        ("New< York|ark>", cuts.GLUED_WORDS),
        ("Paris<.|ian>", cuts.GLUED_WORDS),
        ("Paris<|ian>", cuts.GLUED_WORDS),
        ("US<|D>", None),
        ("New< York|York>", None),
        ("New< York|-york>", None),
        ("john<_|smith>", None),
        ("john<.|smith>", None),
        ("get_user< name|name>", None),
        ("us< dollars|d>", None),
        ("US<,|D>", None),
        ("DEUT< DE|DE>< FF|FF>", None),
        ("3f< ab|ab>", None),
        ("July< 1|1>4", None),
        ("北京< 大学|大学>", None),
    ],
)
def test_under_a_regex(text, found):
    assert refusal({"regex": ".+"}, text) == found


@pytest.mark.parametrize("text", ["check< out|out>", "Pos<,|itive>", "blu< yes|e dog>"])
def test_a_word_that_the_regex_spells_is_the_users_own(text):
    assert refusal({"regex": "checkout|[Pp]ositive|(red|blue) dog"}, text) is None
    assert refusal({"regex": "[A-Za-z]+( dog)?"}, text) == cuts.GLUED_WORDS


def test_a_choice_is_the_users_own():
    assert refusal({"one_of": ["12"]}, "12<5|>") is None


@pytest.mark.parametrize(
    ("before", "own", "is_open"),
    [(b"3", b".", True), (b"3", b".00", True), (b"3", b".5}", False), (b"a", b".", False)],
)
def test_when_one_token_cannot_tell(before, own, is_open):
    assert cuts.leaves_a_number_open(before, own) == is_open
