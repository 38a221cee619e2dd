"""Files of requests, for fitting a topic and for testing one."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from replaycert.certs.topics import asked_in
from replaycert.errors import BadInput
from replaycert.formats.cells.reading import read_requests

FEWEST_EXAMPLES, MOST_EXAMPLES = 10, 5000
"""Of each side."""

ExampleRequest = tuple[str, ...]
"""What its user wrote, a message at a time."""


class Examples(NamedTuple):
    on: Sequence[ExampleRequest]
    off: Sequence[ExampleRequest]


def read_examples(on: Path, off: Path, encoding: str = "utf-8") -> Examples:
    """A repeated one counts once, since its copy would not be held out."""
    examples = Examples(_distinct(on, encoding), _distinct(off, encoding))
    both = set(examples.on) & set(examples.off)
    if both:
        raise BadInput(
            f"{len(both):,} request(s) are in both {on} and {off}, such as {min(both)[-1][:80]!r}"
        )
    return examples


def _distinct(path: Path, encoding: str) -> list[ExampleRequest]:
    asked = (
        tuple(filter(None, map(str.strip, asked_in(c)))) for c in read_requests(path, encoding)
    )
    requests = list(dict.fromkeys(filter(None, asked)))
    if not FEWEST_EXAMPLES <= len(requests) <= MOST_EXAMPLES:
        raise BadInput(
            f"{path} holds {len(requests):,} distinct request(s), "
            f"and a side takes {FEWEST_EXAMPLES} to {MOST_EXAMPLES:,}"
        )
    return requests
