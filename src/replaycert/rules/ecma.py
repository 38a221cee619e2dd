"""A schema's pattern, which is in JavaScript's dialect, as Rust's `regex` must be given it."""

import re
from itertools import accumulate

ESCAPE = (
    r"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"
    r"|\\[pPux]\{[^{}\\]*\}|\\u[0-9a-fA-F]{4}|\\x[0-9a-fA-F]{2}|\\c[a-zA-Z]|\\."
)
POSIX_CLASS = r"\[:\^?[a-z]+:\]"
COUNT = r"\{[0-9]+(?:,[0-9]*)?\}"
PIECE = re.compile(rf"{ESCAPE}|\[(?:{POSIX_CLASS}|\\.|[^\]\\])*+\]?|{COUNT}|.", re.DOTALL)
"""An escape, a whole class, a count or one character."""
MEMBER = re.compile(rf"{ESCAPE}|{POSIX_CLASS}|.", re.DOTALL)
SET = re.compile(rf"\\[dDsSwWpP]|{POSIX_CLASS}")
RESPELT = {"{": r"\{", "[^]": r"[\x00-\x{10FFFF}]", "[]": r"[^\x00-\x{10FFFF}]"}
RESPELT_MEMBERS = {"[": r"\[", "-": r"\-", r"\b": r"\x08"}
DEPTHS = {"(": 1, ")": -1}


def in_rust(pattern: str) -> str:
    """What both dialects read alike is left as it is."""
    return "".join(map(_piece, PIECE.findall(pattern)))


def split_look_aheads(pattern: str) -> tuple[list[str], list[str]]:
    """Patterns that a text must match, and must not, to match one such as `^(?=.*a)(?!b).+`.

    Look-aheads at the very start are separate tests, and so need no backtracking.
    """
    pieces = PIECE.findall(pattern)
    depths = list(accumulate(DEPTHS.get(each, 0) for each in pieces))
    is_one_branch = ("|", 0) not in zip(pieces, depths, strict=True)
    if not (pattern.startswith(("^(?=", "^(?!")) and is_one_branch and depths[-1] == 0):
        return [pattern], []
    tests: dict[str, list[str]] = {"(?=": [], "(?!": []}
    start = 1
    while "".join(pieces[start : start + 3]) in tests:
        end = depths.index(0, start)
        tests["".join(pieces[start : start + 3])].append(f"^(?:{''.join(pieces[start + 3 : end])})")
        start = end + 1
    rest = "".join(pieces[start:])
    if re.match(rf"[*+?]|{COUNT}", rest):
        return [pattern], []
    return [f"^{rest}", *tests["(?="]], tests["(?!"]


def _piece(piece: str) -> str:
    if piece in RESPELT:
        return RESPELT[piece]
    if piece.startswith("[") and piece.endswith("]"):
        opening = "[^" if piece.startswith("[^") else "["
        return f"{opening}{_members(MEMBER.findall(piece[len(opening) : -1]))}]"
    return _escape(piece)


def _members(members: list[str]) -> str:
    spelt, at = [], 0
    while at < len(members):
        first, *others = members[at : at + 3]
        if len(others) == 2 and others[0] == "-":
            dash = r"\-" if SET.match(first) or SET.match(others[1]) else "-"
            spelt.append(_member(first) + dash + _member(others[1]))
            at += 3
        else:
            is_plain_dash = first == "-" and at in (0, len(members) - 1)
            if first in ("&", "~") and others[:1] == [first]:  # a set operator in Rust
                first = f"\\{first}"
            spelt.append(first if is_plain_dash else _member(first))
            at += 1
    return "".join(spelt)


def _member(member: str) -> str:
    return RESPELT_MEMBERS.get(member) or _escape(member)


def _escape(piece: str) -> str:
    if not piece.startswith("\\") or piece == "\\":
        return piece
    if piece.count(r"\u") == 2:
        return bytes.fromhex(piece.replace(r"\u", "")).decode("utf-16-be")
    if piece == r"\0":
        return r"\x00"
    if piece[1] == "c" and len(piece) == 3:
        return rf"\x{ord(piece[2]) % 32:02x}"
    return piece[1] if piece[1] in "<>" or not piece.isascii() else piece
