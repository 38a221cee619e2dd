"""What the presets of `never_patterns` find, in a text that is normalised as it is for bans.

Their meaning is part of format version 3, so nothing here may follow a library's upgrade.
Each takes linear time: a search begins only where a run of its characters does.
"""

import re
from collections.abc import Callable, Iterator

Span = tuple[int, int]

LETTERS = "a-z\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u052f\u1e00-\u1fff"
"""Latin, Greek and Cyrillic. A script without spaces would run on into an address."""
IN_A_NAME = rf"[{LETTERS}\d-]"
IN_A_MAILBOX = rf"[{LETTERS}\d.%+-]"
IN_A_URL = rf"[{LETTERS}\d!#-&(-/:;=?@]"
EMAIL = re.compile(
    rf"(?<!{IN_A_MAILBOX})(?=[.%+-]*+"
    rf"({IN_A_MAILBOX}++@(?:{IN_A_NAME}++\.)+[{LETTERS}][{LETTERS}\d]++))"
)
URL = re.compile(
    rf"(?:(?:https?|ftp)://|(?<![{LETTERS}\d@])www\.)[{LETTERS}\d]{IN_A_URL}*+"
    rf"|(?<![{LETTERS}\d@-])(?<![{LETTERS}\d-]\.)(?:{IN_A_NAME}++\.)+(?:com|org|net|edu|gov)"
    rf"(?![{LETTERS}\d@])(?:[./:?#]{IN_A_URL}*+)?"
)
AFTER_A_URL = ".,:;!?()"

DIGITS = re.compile(r"\d+")
CARD_RUN = re.compile(r"(?<!\d\.)(?<!\d)\d++(?:(?: ?- ?|[ .])\d++)*+")
CARD_DIGITS = range(12, 20)
DOUBLED = 0, 2, 4, 6, 8, 1, 3, 5, 7, 9

PHONE_PART = re.compile(r"\+?(?:\(\+?\d++\)[.-]?)?\d++(?:(?:[.-]|-?\(\d++\)-?)\d++)*+|\(\+?\d++\)")
"""What a phone number has between two spaces."""
PHONE_DIGITS = range(7, 16)
YEAR = r"(?:1\d|20)\d\d"
NO_PHONE = re.compile(
    rf"{YEAR}([.-])[01]?\d\1[0-3]?\d|[0-3]?\d([.-])[0-3]?\d\2{YEAR}"  # a date
    r"|\d+\.\d+|\d{1,3}(?:\.\d{1,3}){3}"  # a decimal, an IP address
    r"|\d{3}-\d\d-\d{4}|\d{4,5}-\d{3}|\d{5}-\d{4}"  # a social security number, a postcode
)
NO_WHOLE_PHONE = re.compile(
    rf"{YEAR}(?:[ -]{YEAR})+|\d+00-\d+00|[1-9]\d{{0,2}}(?:[ .]\d{{3}})*[ .]000"  # years, amounts
    r"|\d{1,9}|\d{12,}|[1-9]\d{2,4} \d{3}|[1-9]\d{3,4} \d{2}|\d{5} \d{2,4}|\d{2,4} \d{5}"
)
"""Bare digits are a phone number only at 10 or 11. Two short groups are mostly a street address."""

IBAN_LENGTHS = {
    15: "no",
    16: "be",
    18: "dk fi fk fo gl nl sd",
    19: "mk si",
    20: "at ba ee kz lt lu mn xk",
    21: "ch hr li lv",
    22: "bg bh cr de gb ge ie me rs va",
    23: "ae gi il iq om so tl",
    24: "ad cz es md pk ro sa se sk tn vg",
    25: "ly pt st",
    26: "is tr",
    27: "bi dj fr gr it mc mr sm",
    28: "al az by cy do gt hn hu lb ni pl sv",
    29: "br eg ps qa ua",
    30: "jo kw mu ye",
    31: "mt sc",
    32: "lc",
    33: "ru",
}
"""By length, the countries of SWIFT's IBAN registry, as python-stdnum 2.2 lists them."""
IBAN_LENGTH = {country: size for size, each in IBAN_LENGTHS.items() for country in each.split()}
IBAN = re.compile(r"(?<![a-z\d])(?=([a-z]{2} ?\d\d(?:[ -]?[a-z\d]){11,30}))")
IN_AN_IBAN = re.compile(r"[a-z\d]")


def _emails(text: str, first: int) -> Iterator[Span]:
    if "@" in text:
        yield from (found.span(1) for found in EMAIL.finditer(text, first))


def _urls(text: str, first: int) -> Iterator[Span]:
    if any(each in text for each in ("://", "www.", ".com", ".org", ".net", ".edu", ".gov")):
        for found in URL.finditer(text, first):
            yield found.start(), found.start() + len(found[0].rstrip(AFTER_A_URL))


def _cards(text: str, first: int) -> Iterator[Span]:
    """A whole run of digits, or any groups of four or more in it, since a date may follow."""
    for run in CARD_RUN.finditer(text, _first_digit(text, first)):
        if len(run[0]) < CARD_DIGITS.start or re.fullmatch(r"\d+\.\d+", run[0]):
            continue
        groups = list(DIGITS.finditer(text, *run.span()))
        if _is_a_card("".join(group[0] for group in groups)):
            yield run.span()
        for index, opening in enumerate(groups):
            digits = ""
            for group in groups[index : index + 5]:
                digits += group[0]
                if _is_a_card(digits):
                    yield opening.start(), group.end()
                if len(group[0]) < 4:
                    break


def _is_a_card(digits: str) -> bool:
    """By Luhn's check digit."""
    if len(digits) not in CARD_DIGITS:
        return False
    values = [int(each) for each in reversed(digits)]
    return (sum(values[::2]) + sum(DOUBLED[each] for each in values[1::2])) % 10 == 0


def _phones(text: str, first: int) -> Iterator[Span]:
    starts: list[int] = []
    """Of the last parts, as far back as one space joins each to the next."""
    end = 0
    for part in PHONE_PART.finditer(text, max(_first_digit(text, first) - 2, first)):
        if part.start() != end + 1 or text[end] != " ":
            starts = []
        end = part.end()
        before = text[max(part.start() - 2, 0) : part.start()]
        is_glued = part[0][0] not in "+(" and re.search(r"[a-z$€£]$|\d[,:]$|[a-z]-$", before)
        if is_glued or NO_PHONE.fullmatch(part[0]):
            starts = []
            continue
        starts = [*starts[-7:], part.start()]
        yield from ((start, end) for start in starts if _is_a_phone(text[start:end]))


def _is_a_phone(number: str) -> bool:
    if len(number) < PHONE_DIGITS.start:
        return False
    groups = DIGITS.findall(number)
    if sum(map(len, groups)) not in PHONE_DIGITS or "+" in number[2:] or number.endswith(")"):
        return False
    if "+" in number:
        return len(groups[-1]) > 1
    return all(len(each) > 1 for each in groups[1:]) and not NO_WHOLE_PHONE.fullmatch(number)


def _ibans(text: str, first: int) -> Iterator[Span]:
    for found in IBAN.finditer(text, max(_first_digit(text, first) - 3, first)):
        size = IBAN_LENGTH.get(found[1][:2], 0)
        places = list(IN_AN_IBAN.finditer(text, *found.span(1)))[:size]
        if size and len(places) == size:
            spelt = "".join(each[0] for each in places)
            if int("".join(str(int(each, 36)) for each in spelt[4:] + spelt[:4])) % 97 == 1:
                yield found.start(), places[-1].end()


def _first_digit(text: str, first: int) -> int:
    """Most texts have none, and this search is the quickest."""
    found = DIGITS.search(text, first)
    return found.start() if found else len(text)


PRESETS: dict[str, Callable[[str, int], Iterator[Span]]] = {
    "email": _emails,
    "phone": _phones,
    "card": _cards,
    "iban": _ibans,
    "url": _urls,
}
"""Each gives the matches that begin at an index or after it. They may overlap."""
