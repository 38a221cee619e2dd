"""Topic files: JSON with a head, the model that it belongs to, and how it did when fitted."""

from pathlib import Path
from typing import Annotated, Literal

import msgspec
import numpy as np
from msgspec import Meta

from replaycert.errors import BadInput
from replaycert.file_access import read_whole
from replaycert.formats.destination import write_file
from replaycert.rules.topic import Topic, TopicHead
from replaycert.wire.encoding import Record
from replaycert.wire.v1 import Amount, Count, Finite, Label, Name, Share

MAX_BYTES = 2**22
Hex = Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]
Coordinate = Annotated[float, Meta(ge=-1e12, le=1e12)]


class Fitted(Record, frozen=True, kw_only=True):
    """How many of the examples were flagged, each held out. No verdict rests on this."""

    on: Count
    found: Count
    off: Count
    false_alarms: Count
    rate_asked: Share
    rate_at_most: Share
    """Of false alarms on requests like those off the topic, with 95% confidence."""


class TopicFile(Record, frozen=True, kw_only=True):
    format: Literal["replaycert-topic"] = "replaycert-topic"
    version: Literal[1] = 1
    model: Label
    revision: Label | None
    """Where to look for the model. Only the digests identify it."""
    weights: Hex
    tokenizer: Hex
    block: Count
    threshold: Amount
    fitted: Fitted
    centre: Finite
    direction: Annotated[tuple[Coordinate, ...], Meta(min_length=1)]

    @property
    def head(self) -> TopicHead:
        return TopicHead(
            weights=bytes.fromhex(self.weights),
            tokenizer=bytes.fromhex(self.tokenizer),
            block=self.block,
            direction=np.array(self.direction, "<f4").tobytes(),
            centre=self.centre,
            threshold=self.threshold,
        )


class _Listed(Record, frozen=True):
    file: Label
    name: Name | None = None
    fallback: str | None = None


def read_topics(tables: object, folder: Path) -> tuple[Topic, ...]:
    """A policy's `[[topics]]`, whose files are named from its `folder`."""
    try:
        listed = msgspec.convert(tables, list[_Listed])
    except msgspec.ValidationError as error:
        raise BadInput(
            f"each of [[topics]] has a `file`, and may have a `fallback` and a `name`: {error}"
        ) from error
    return tuple(
        Topic(
            name=each.name or Path(each.file).stem,
            fallback=each.fallback,
            head=read_topic_file(folder / each.file).head,
        )
        for each in listed
    )


def read_topic_file(path: Path) -> TopicFile:
    data = read_whole(path, MAX_BYTES, "a topic file")
    try:
        return msgspec.json.decode(data, type=TopicFile)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BadInput(f"{path} is not a topic file, as `topic fit` writes: {error}") from error


def write_topic_file(path: Path, topic: TopicFile) -> None:
    write_file(path, msgspec.json.encode(topic) + b"\n")
