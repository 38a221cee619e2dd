"""What a run is about: the model, the environment, the private subject and the public terms."""

from typing import Annotated

import msgspec
from msgspec import Meta

from replaycert.abi.action import PHASES, Layers, default_layers
from replaycert.certs.cell import MAX_CANDIDATES, Cell
from replaycert.certs.encoding import Count, Digest, Record, digest, encode
from replaycert.certs.protocol import Protocol

Ids = tuple[Count, ...]
Positive = Annotated[int, Meta(ge=1, le=2**20)]


class ModelIdentity(Record, frozen=True):
    name: str
    """A hub name or a folder. Only the digests identify the model."""
    revision: str | None
    weights: Digest
    tokenizer: Digest
    depth: Positive
    hidden: Positive

    def differences(self, other: "ModelIdentity") -> list[str]:
        parts = [p for p in ("weights", "tokenizer") if getattr(self, p) != getattr(other, p)]
        return [f"the {part} digest is not that of {self.name}" for part in parts]


class Environment(Record, frozen=True):
    """Whatever, besides the state and the action, can change a bit of a replay."""

    torch: str
    transformers: str
    device: str
    cpu: str
    threads: Annotated[int, Meta(ge=1, le=4096)]
    attention: str
    matmul: str

    def differences(self, other: "Environment") -> list[str]:
        ours, theirs = msgspec.structs.asdict(self), msgspec.structs.asdict(other)
        return [f"{k} was {ours[k]!r} and is {theirs[k]!r}" for k in ours if ours[k] != theirs[k]]


class Utility(Record, frozen=True):
    """The shape of the specification. Its text and token ids stay in the subject."""

    target: Count
    lengths: Annotated[tuple[Positive, ...], Meta(min_length=1, max_length=MAX_CANDIDATES)]
    """The number of tokens in each candidate."""

    def __post_init__(self) -> None:
        if self.target >= len(self.lengths):
            raise ValueError("the target is not in the list")

    @property
    def target_length(self) -> int:
        return self.lengths[self.target]

    @property
    def phases(self) -> int:
        """How many phases the list reaches. Phase p helps to predict an answer's token p."""
        return min(PHASES, max(self.lengths))


class Subject(Record, frozen=True):
    """A cell and its token ids. The salt keeps a guess from being tested against any digest."""

    salt: Digest
    cell: Cell
    date: str
    """What a chat template is told the time is, in ISO 8601, so that the ids can be rederived."""
    prompt_ids: Ids
    candidate_ids: tuple[Ids, ...]

    @property
    def digest(self) -> bytes:
        return digest("subject", encode(self))

    @property
    def utility(self) -> Utility:
        return Utility(self.cell.target_index, tuple(map(len, self.candidate_ids)))

    @property
    def rows(self) -> int:
        """How many distinct prefixes the candidates have, and so how many rows a pass takes."""
        prefixes: dict[tuple[int, int], int] = {}
        for ids in self.candidate_ids:
            row = -1
            for token in ids[:-1]:
                row = prefixes.setdefault((row, token), len(prefixes))
        return len(prefixes) + 1

    @property
    def target(self) -> str:
        return self.cell.target.strip()

    @property
    def target_ids(self) -> Ids:
        return self.candidate_ids[self.cell.target_index]


class Terms(Record, frozen=True):
    """The state, Utility and protocol of a run. Every event carries their digest."""

    model: ModelIdentity
    environment: Environment
    protocol: Protocol
    subject: Digest
    utility: Utility

    @property
    def binding(self) -> bytes:
        return digest("binding", encode(self))

    @property
    def layers(self) -> Layers:
        return self.protocol.layers or default_layers(self.model.depth)
