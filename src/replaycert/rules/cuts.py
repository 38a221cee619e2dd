"""Whether steering under a form cut short, dropped or changed what the model was giving.

It is judged from text alone: at a steered step, what the model would have said, and what was said.
"""

import re
from decimal import Decimal
from typing import NamedTuple

from replaycert.common_prefix import shared_length
from replaycert.rules.form_scope import FormScope
from replaycert.rules.json_place import LEXEME, JsonPlace, JsonReader, unquoted
from replaycert.rules.near_spellings import WITHOUT_SPACES
from replaycert.rules.refusal import Refusal
from replaycert.rules.rule import Rule
from replaycert.rules.schema_places import listed_in, listed_numbers, parts_at
from replaycert.wire.v2 import JsonObject

CUT_STRING = Refusal("length", "a string would be closed while the model is still writing it")
CUT_WORD = Refusal("length", "a pattern would end inside a word that the model is writing")
CUT_NUMBER = Refusal("length", "a number would be ended while the model is still writing it")
CUT_LIST = Refusal("length", "a list would be closed while the model has more to give")
CUT_OBJECT = Refusal("length", "an object would be closed while the model has more to give")
CHANGED_NUMBER = Refusal("validator", "a number that the model has begun would be changed")
INVENTED_DIGITS = Refusal("validator", "digits would be made up where the model gives other text")
GLUED_WORDS = Refusal("validator", "a pattern would run the model's words together")

FRACTION = r"(?:\.[0-9]+)?(?:[eE][+-]?[0-9]{1,9})?"
NUMBER = re.compile(rf"-?[0-9]+{FRACTION}")
GROUPED_NUMBER = re.compile(rf"-?[0-9]+(?:[,_][0-9]{{3}})*{FRACTION}")
"""As a model may write one outside a list, such as 125,000."""
MORE_OF_A_NUMBER = re.compile(r"\d+|\.0*[1-9]\d*|[,_]\d{3}")
SEPARATOR = re.compile(r"[_/:-]| \d")
BEGINS_A_VALUE = re.compile(r'["{\[0-9-]|(?:true|false|null)\b')
LAST_WORD = re.compile(r"(?<!\w)[^\W\d_]+\Z")
NEXT_WORD = re.compile(r"\s+([^\W\d_]{2,3})")
"""So much of it tells the model's word from other letters."""
ENDS_A_WORD = re.compile(r'[\s,;!?"]|\Z')
LONGEST_WORD = 64


class Fork(NamedTuple):
    """Where a reply parts from what the model would have said with no write."""

    before: str
    own: str
    """Empty if the model would have ended its reply."""
    said: str

    @classmethod
    def of(cls, before: bytes, own: bytes, said: bytes, form_scope: FormScope) -> "Fork | None":
        """From a step's bytes. What `own` and `said` begin alike with is not in dispute."""
        alike = shared_length(own, said)
        while alike and own[alike : alike + 1] and own[alike] & 0xC0 == 0x80:
            alike -= 1  # back to the start of a character
        read = form_scope.read(before + own[:alike])
        if read is None:  # no form is open there
            return None
        shared = read.decode(errors="ignore")
        return cls(shared, *(each[alike:].decode(errors="replace") for each in (own, said)))


def can_cut(rule: Rule) -> bool:
    """A string of `one_of` is the user's own choice."""
    return rule.form in ("regex", "json_schema")


def leaves_a_number_open(before: bytes, own: bytes) -> bool:
    """Whether only the model's next token can tell 3.5 from a sentence that ends in 3."""
    if re.search(rb"[0-9][.,]?\Z", before):
        return re.fullmatch(rb"[0-9.,_]+|[eE][+-]?| ", own) is not None
    return own.strip(b" ") == b"-"


class Cuts:
    """Judges the forks of one reply, in the order of their places."""

    def __init__(self, rule: Rule) -> None:
        self._schema, self._regex = rule.json_schema, rule.regex
        self._reader = JsonReader()
        self._steered: set[int] = set()
        """The places of characters that were not the model's choice."""

    def at(self, fork: Fork) -> Refusal | None:
        if fork.own.lstrip()[:1] != fork.said.lstrip()[:1]:
            self._steered.add(len(fork.before) + len(fork.said) - len(fork.said.lstrip()))
        if self._schema is None:
            return self._in_pattern(fork, self._regex or "")
        place = self._reader.place(fork.before)
        if place.at == "key":
            return None
        if place.at == "string":
            return self._in_string(self._schema, place, fork)
        if place.at == "between" and fork.before.endswith(' "') and fork.own[:1].isalnum():
            return CUT_STRING  # the model meant its quote to open a quotation
        return self._in_number(self._schema, place, fork) or _at_close(self._schema, place, fork)

    def _in_pattern(self, fork: Fork, pattern: str) -> Refusal | None:
        before, own, said = fork
        if before[-1:].isalpha():
            if _glues_words(fork, pattern):
                return GLUED_WORDS
            is_at_the_end = not any(map(str.isalnum, said))
            return CUT_WORD if own[:1].isalpha() and is_at_the_end else None
        if not before[-1:].isdigit():
            return CHANGED_NUMBER if _drops_a_sign(fork) else None
        more = MORE_OF_A_NUMBER.match(own)
        if more and _only_regroups(more[0], said):
            return None
        if more and not said[:1].isdigit():
            return CUT_NUMBER
        is_its_own = len(before.rstrip("0123456789")) not in self._steered
        if more:
            return CHANGED_NUMBER if is_its_own else None
        if not _pads(fork, follows_its_own=len(before) - 1 not in self._steered):
            return None
        # Led past a preamble to a first digit, a model that has the answer gives the rest itself.
        return CHANGED_NUMBER if is_its_own else INVENTED_DIGITS

    def _in_string(self, schema: JsonObject, place: JsonPlace, fork: Fork) -> Refusal | None:
        string = LEXEME.match(place.begun + fork.said)
        whole = string[0] if string else ""
        parts = parts_at(schema, place.path)
        if any(unquoted(whole) in listed_in(part) for part in parts):
            return None
        if any("pattern" in part or "format" in part for part in parts):
            fork = fork._replace(said=whole[len(place.begun) :])
            patterns = "|".join(str(part.get("pattern", "")) for part in parts)
            return _replaces_a_word(place, fork) or self._in_pattern(fork, patterns)
        is_closed_here = string and string["closed"] and whole == place.begun + '"'
        return CUT_STRING if is_closed_here and fork.own else None

    def _in_number(self, schema: JsonObject, place: JsonPlace, fork: Fork) -> Refusal | None:
        is_in_list = bool(place.path) and place.keys is None
        if place.at == "number":
            own = _value(place.begun + fork.own, NUMBER if is_in_list else GROUPED_NUMBER)
            said = _value(place.begun + fork.said, NUMBER)
            if own is None or own == said:
                return None
            refusal = CUT_NUMBER if said == _value(place.begun, NUMBER) else CHANGED_NUMBER
        elif place.at == "value":
            if not _drops_a_sign(fork):
                return None
            refusal = CHANGED_NUMBER
        else:
            is_grouped = re.search(r"[0-9],\Z", fork.before) and re.match("[0-9]{3}", fork.own)
            return CUT_NUMBER if is_grouped else None
        listed = listed_numbers(schema, place.path)
        # Where the model had no choice, or began none of those listed, the number is the user's.
        was_steered = bool(place.begun) and len(fork.before) - len(place.begun) in self._steered
        return None if listed and (len(listed) == 1 or was_steered) else refusal


def _at_close(schema: JsonObject, place: JsonPlace, fork: Fork) -> Refusal | None:
    own, closer = fork.own.lstrip(), fork.said.lstrip()[:1]
    if closer not in ("]", "}") or not place.path:
        return None
    is_empty = fork.before.rstrip().endswith(("[", "{"))
    if not (BEGINS_A_VALUE.match(own) if is_empty else own.startswith(",")):
        return None
    parts = parts_at(schema, place.path[:-1])
    if any(isinstance(each, dict | list | tuple) for part in parts for each in listed_in(part)):
        return None
    if place.keys is None:
        return CUT_LIST
    return None if any(_is_full(part, place.keys) for part in parts) else CUT_OBJECT


def _is_full(part: JsonObject, keys: tuple[str, ...]) -> bool:
    """Whether no key may follow. To leave out one that was not asked for cuts nothing."""
    names = {name for name, each in part.get("properties", {}).items() if each is not False}
    return part.get("additionalProperties") is False and names <= set(keys)


def _value(text: str, spelling: re.Pattern[str]) -> Decimal | None:
    number = spelling.match(text)
    return Decimal(number[0].replace(",", "")) if number else None


def _drops_a_sign(fork: Fork) -> bool:
    return bool(re.match(r"\s*-\d", fork.own) and re.match(r"\s*\d", fork.said))


def _glues_words(fork: Fork, pattern: str) -> bool:
    """Whether the model had ended a word, and letters are joined to it with no sign of the join.

    An identifier shows it by a mark or a capital. A code is in capitals, or holds digits.
    """
    last, following = LAST_WORD.search(fork.before[-LONGEST_WORD:]), NEXT_WORD.match(fork.own)
    if last is None or not fork.said[:1].isalpha() or WITHOUT_SPACES.match(fork.said):
        return False
    word = last[0]
    if word[-1].islower() and fork.said[0].isupper():
        return False
    joined = "".join(filter(str.isalpha, fork.said[:2]))
    if (word[-2:] + joined).casefold() in pattern.casefold():  # the user spelt it so
        return False
    if following and fork.said[:LONGEST_WORD].casefold().startswith(following[1].casefold()):
        return not following[1].isupper()
    if fork.own.startswith("."):  # in lower case it may join the parts of a name, as in an address
        return word.istitle() and not word.isupper()
    may_begin_a_code = word.isupper() or (word.islower() and len(word) <= 2)
    return ENDS_A_WORD.match(fork.own) is not None and not may_begin_a_code


def _replaces_a_word(place: JsonPlace, fork: Fork) -> Refusal | None:
    """Inside a string no word is a preamble: "July" is the value that the model is giving."""
    if place.begun[-1].isalnum() or not fork.own.lstrip()[:1].isalpha():
        return None
    if place.begun + fork.said == '""':
        return CUT_STRING
    return INVENTED_DIGITS if re.match(r"[\W_]*\d", fork.said) else None


def _pads(fork: Fork, follows_its_own: bool) -> bool:
    """Whether digits that count are added to a number that the model had finished."""
    more = MORE_OF_A_NUMBER.match(fork.said)
    if more is None:
        return False
    if SEPARATOR.match(fork.own):
        # 555-0100 may lose its dash, but 07/14 may not become the year of 0714-09-30.
        joins_fields = re.match(r"\d+[-/:.]\d", fork.said) is not None
        return more[0].isdigit() and (joins_fields or not follows_its_own)
    if fork.own[:1].isalpha() and not more[0].isdigit():
        return False
    is_in_fraction = fork.before.rstrip("0123456789").endswith(".")
    return not (is_in_fraction and set(more[0]) == {"0"})


def _only_regroups(more: str, said: str) -> bool:
    """As 555-0100 does to 5550100, and 125000 to 125,000."""
    if more.startswith("."):
        return said.startswith(f",{more[1:]}")
    if more[0].isdigit() and re.match(r"[^\w\s.,]\w", said):
        return True
    groups = re.match(r"(?:[ ,_]?\d){1,64}", said)
    return groups is not None and re.sub(r"\D", "", groups[0]).startswith(more.lstrip(",_"))
