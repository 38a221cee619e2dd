"""Where a regex of `never_patterns` matches, in linear time.

The bindings of Rust's `regex` say only whether a text matches. So where one does, Glushkov's
automaton finds the places, and Rust still says which characters each class holds.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from replaycert.errors import BadInput
from replaycert.rules.pattern import compile_pattern

MAX_PARTS = 1000
"""Characters, classes and groups, with every count written out."""
MAX_DEPTH = 32
FLAGS = "(?is)"
IN_A_CLASS = r"\\.|\[:\^?[a-z]+:\]|[^\[\]\\]"
PART = re.compile(
    rf"""(?P<flags>\(\?[is]+\))
    |(?P<opening>\((?:\?P?<\w+>|\?[is]*:)?(?!\?))
    |(?P<closing>\))|(?P<bar>\|)
    |(?P<count>(?:[?*+]|\{{\d+(?:,\d*)?\}})\??)
    |(?P<refused>[$^({{]|\\[AzbB<>])
    |(?P<atom>\\[pPxuU]\{{[^}}]*\}}|\\[pP].|\\x..|\\u.{{4}}|\\U.{{8}}|\\.
        |\[\^?+\]?+(?:{IN_A_CLASS}|\[(?:{IN_A_CLASS})++\])*+\]|[^\[])
    |(?P<unread>.)""",
    re.VERBOSE | re.DOTALL,
)
COUNTS = {"?": "0,1", "*": "0,", "+": "1,"}
SURROGATE = re.compile("[\ud800-\udfff]")


class _Repeat(NamedTuple):
    inner: "_RegexNode"
    least: int
    most: int | None


class _Alternatives(NamedTuple):
    options: "list[list[_RegexNode]]"


_RegexNode = str | _Repeat | _Alternatives


class _Ends(NamedTuple):
    """The places at which a part of the regex may begin and end, as sets of bits."""

    first: int = 0
    last: int = 0
    may_be_empty: bool = True


class Automaton:
    def __init__(self, pattern: str) -> None:
        compile_pattern(pattern)  # alone first, for its own errors
        self.atoms: dict[str, int] = {}
        """Each character or class, and the places at which it stands."""
        self._follows: list[int] = []
        self._parts = 0
        self._whole = self._build(_parse(PART.finditer(pattern), 0))
        if self._whole.may_be_empty:
            raise BadInput("it matches the empty text, and so would ban every reply")
        self._is_found = compile_pattern(f"{FLAGS}.*(?:{pattern}).*")
        self._tests = {atom: compile_pattern(FLAGS + atom) for atom in self.atoms}
        self.places_of = lru_cache(2**12)(self._places_of)
        self._after = lru_cache(2**12)(self._following)

    def spans(self, text: str) -> Iterator[tuple[int, int]]:
        """For each end of a match, the earliest start."""
        text = SURROGATE.sub("\ufffd", text)
        if not self._is_found(text):
            return
        expected: list[tuple[int, int]] = []
        """By start, the places that may come next. A place belongs to its earliest start."""
        for at, character in enumerate(text):
            free, begun, expected = self.places_of(character), expected, []
            has_ended = False
            for start, places in (*begun, (at, self._whole.first)):
                reached = places & free
                if reached:
                    free &= ~reached
                    expected.append((start, self._after(reached)))
                    if reached & self._whole.last and not has_ended:
                        has_ended = True
                        yield start, at + 1

    def _places_of(self, character: str) -> int:
        return sum(places for atom, places in self.atoms.items() if self._tests[atom](character))

    def _following(self, places: int) -> int:
        following = 0
        for place in _bits(places):
            following |= self._follows[place]
        return following

    def _build(self, node: _RegexNode) -> _Ends:
        self._parts += 1
        if self._parts > MAX_PARTS:
            raise BadInput(f"with its counts written out, it has over {MAX_PARTS:,} parts")
        if isinstance(node, str):
            place = 1 << len(self._follows)
            self._follows.append(0)
            self.atoms[node] = self.atoms.get(node, 0) | place
            return _Ends(place, place, may_be_empty=False)
        if isinstance(node, _Repeat):
            return self._repeated(node)
        first, last, may_be_empty = 0, 0, False
        for option in node.options:
            ends = _Ends()
            for each in option:
                ends = self._joined(ends, self._build(each))
            first, last = first | ends.first, last | ends.last
            may_be_empty = may_be_empty or ends.may_be_empty
        return _Ends(first, last, may_be_empty)

    def _repeated(self, node: _Repeat) -> _Ends:
        ends = copy = _Ends()
        for number in range(max(node.least, 1) if node.most is None else node.most):
            copy = self._build(node.inner)
            is_optional = copy.may_be_empty or number >= node.least
            ends = self._joined(ends, copy._replace(may_be_empty=is_optional))
        if node.most is None:
            self._joined(copy, copy)
        return ends

    def _joined(self, left: _Ends, right: _Ends) -> _Ends:
        for place in _bits(left.last):
            self._follows[place] |= right.first
        return _Ends(
            left.first | right.first if left.may_be_empty else left.first,
            left.last | right.last if right.may_be_empty else right.last,
            left.may_be_empty and right.may_be_empty,
        )


def _parse(parts: Iterator[re.Match[str]], depth: int) -> _Alternatives:
    """Of a valid regex, up to the end of the group."""
    if depth > MAX_DEPTH:
        raise BadInput(f"its groups may be nested {MAX_DEPTH} deep")
    options: list[list[_RegexNode]] = [[]]
    for part in parts:
        kind, nodes = part.lastgroup, options[-1]
        if kind == "closing":
            break
        if kind == "bar":
            options.append([])
        elif kind == "opening":
            nodes.append(_parse(parts, depth + 1))
        elif kind == "atom":
            nodes.append(part[0])
        elif kind == "count":
            spelt = COUNTS.get(part[0][0]) or part[0].strip("{}?")
            least, most = spelt.split(",") if "," in spelt else (spelt, spelt)
            nodes[-1] = _Repeat(nodes[-1], int(least), int(most) if most else None)
        elif kind != "flags":
            shown = part.string[part.start() :][:12]
            raise BadInput(
                f"at `{shown}`: it may hold no anchor, no word boundary, no flag but `i` and `s`, "
                "no space in a count and no class that is nested twice"
            )
    return _Alternatives(options)


def _bits(places: int) -> Iterator[int]:
    while places:
        place = places.bit_length() - 1
        places ^= 1 << place
        yield place
