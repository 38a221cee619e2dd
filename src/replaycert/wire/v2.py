"""Format version 2: the records that differ from version 1's. See docs/log-format.md."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from replaycert.wire import v1
from replaycert.wire.v1 import Stored


class Environment(Stored, frozen=True):
    torch: str
    transformers: str
    device: str
    cpu: str
    threads: Annotated[int, Meta(ge=0, le=4096)]
    attention: str
    matmul: str
    one_pass: bool


class Subject(v1.Subject, frozen=True):
    version: Literal[2]


class Terms(Stored, frozen=True):
    model: v1.ModelIdentity
    environment: Environment
    protocol: v1.Protocol
    subject: v1.Digest
    utility: v1.AnswerShape
    version: Literal[2]


class RunEntry(Stored, frozen=True, tag_field="kind"):
    version: Literal[2]
    run_id: v1.Id
    step: v1.Count
    time: v1.Time


class Start(RunEntry, frozen=True, tag="start"):
    terms: Terms
    attempt: v1.Attempt | None


class Step(Stored, frozen=True, tag_field="kind", tag="step"):
    ask: bytes
    found: bytes | None
    model: v1.ModelIdentity
    environment: Environment
    passes: tuple[v1.Isolation, ...]


class StudyTrial(Stored, frozen=True):
    terms: Terms
    fp32: v1.Replay
    bf16: v1.Replay
    size: v1.Finite


def renumbered(record: Any) -> Any:
    """A record of version 1 that differs only in its `version`."""
    config = record.__struct_config__
    fields = [("version", Literal[2])]
    return msgspec.defstruct(record.__name__, fields, bases=(record,), frozen=True, tag=config.tag)


Entry: Any = (
    Start
    | renumbered(v1.Progress)
    | renumbered(v1.Decision)
    | renumbered(v1.Commit)
    | renumbered(v1.Seal)
    | renumbered(v1.Observation)
    | renumbered(v1.Conclusion)
)
Observed = v1.WorkPeriod | v1.WorkerLost | Step
