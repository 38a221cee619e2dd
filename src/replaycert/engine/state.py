"""A paired state: the prompt's snapshot in each precision, and what follows from it alone.

Neither precision is a cast of the other, because casting would round the rotary buffers.

A snapshot's blocks are hashed and made read-only once the prompt has been read. Around each trial
and at the end of a tier they are only seen to be still read-only and no longer. They are hashed
again after a trial or a tier that may be the run's last, and after the final replay. On stock code
they are hashed every time.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from replaycert.abi.abi import Abi
from replaycert.abi.action import Array
from replaycert.certs.events import Measurement
from replaycert.certs.protocol import PRECISIONS, Precision
from replaycert.certs.sampling import Sampling
from replaycert.certs.terms import written_subject_token
from replaycert.engine.engine import Engine
from replaycert.engine.memo import Memo
from replaycert.engine.rows import Context, Floats, Result, ResumePoint, Rows, Site
from replaycert.engine.sampler import Sampler
from replaycert.engine.scheduler import SchedulerHandle
from replaycert.engine.tree import Tree
from replaycert.lazy import cached_property
from replaycert.wire.encoding import hasher
from replaycert.wire.v1 import Ids


class Baseline(NamedTuple):
    """A list of candidates with no ports."""

    scores: tuple[float, ...]
    greedy: list[int]
    """The best token after each row of the tree."""
    zero_differences: int
    largest_logit: float
    below: bytes | None
    """The tree's rows at the first port, which no action can change. Nothing can write to bytes."""


class State:
    """One run's. A snapshot holds the prompt up to the first token that may be written to."""

    def __init__(
        self,
        engine: Engine,
        client: SchedulerHandle,
        prompt_ids: Ids,
        abi: Abi,
        sampling: Sampling | None = None,
        subject_token: int | None = None,
        precisions: Sequence[Precision] = PRECISIONS,
    ) -> None:
        """`subject_token` counts only if the ABI writes there, and then no action goes without it.

        Text that nothing certifies needs only one of the `precisions`.
        """
        self.precisions = precisions
        self.subject_token = subject_token if abi.has_subject else None
        self._snapshot_size = len(prompt_ids) - 1
        if self.subject_token is not None:
            self._snapshot_size = self.subject_token
        self.lead_in = prompt_ids[self._snapshot_size : -1]
        """The tokens between the snapshot and the prompt's last. Each trial runs its own."""
        self.engine, self.client, self.prompt_ids, self.abi = engine, client, prompt_ids, abi
        self.sampler = Sampler(sampling, prompt_ids, engine.backend)
        self.prefixes = engine.prefixes
        self.memo = engine.derived if engine.is_portable else Memo()
        """Stock code can be hooked for a while, so nothing that it gave outlasts its run."""
        self.resumes = engine.backend.resumes and abi.layers[0] > 0

    @property
    def key(self) -> tuple[Ids, Abi, int | None]:
        """Equal for states of one engine whose trials run the same rows."""
        return self.prompt_ids, self.abi, self.subject_token

    @cached_property
    def snapshots(self) -> dict[Precision, Context]:
        unwritten = self.prompt_ids[: self._snapshot_size]
        return self.prefixes.snapshots(self.client, unwritten, self.precisions)

    def original(self, salt: bytes) -> bytes:
        """The digest of the snapshots as they were sealed."""
        return _salted(salt, self._sealed)

    def measure(self, salt: bytes, rehashes: bool = False) -> Measurement:
        """Without `rehashes`, it sees only that no sealed block has been opened or added to."""
        backend, found = self.engine.backend, b""
        for snapshot in self._whole_snapshots():
            is_steered = bool(snapshot.writes) and not self.prefixes.static
            found += b"steered" if is_steered else backend.inspect(snapshot, rehashes)
        return Measurement(_salted(salt, found), backend.count_hooks(), self.engine.count_changes())

    def tree(self, candidates: tuple[Ids, ...], ending: Ids | None = None) -> Tree:
        return Tree(self.prompt_ids[-1], candidates, ending, self.lead_in)

    def rows(
        self, precision: Precision, tree: Tree, action: Floats | None, below: bytes | None = None
    ) -> Rows:
        """A tree after the snapshot, through the ports unless `action` is None.

        With its baseline's `below`, it takes up at the first port.
        """
        midway = None
        if below is not None:
            hidden = np.frombuffer(below, np.float32).reshape(-1, self.abi.hidden)
            midway = ResumePoint(self.abi.layers[0], hidden)
        writes = []
        if action is not None:
            written_subject_token(self.abi.positions, self.subject_token, self.prompt_ids)
            writes = tree.writes(action, self.abi)
        return tree.rows(self.snapshots[precision], writes).but(midway=midway)

    def run(self, *rows: Rows) -> list[Result]:
        """Every pass that a replay rests on comes through here."""
        return self.client.run(*rows)

    def scores(self, tree: Tree, logits: Floats) -> Array:
        return tree.scores(logits, self.engine.backend)

    def baselines(self, tree: Tree, resumes: bool = True) -> Mapping[Precision, Baseline]:
        """If trials are to take up midway, so does the zero action, and `exact_zero` tests that."""
        resumes = resumes and self.resumes
        key = "baselines", self.key, tree.candidates, tree.ending, resumes
        return self.memo.get(self.client, key, partial(self._unsteered, tree, resumes))

    @cached_property
    def _sealed(self) -> bytes:
        return b"".join(map(self.engine.backend.seal, self._whole_snapshots()))

    def _whole_snapshots(self) -> list[Context]:
        return [self.client.restore(self.snapshots[precision]) for precision in PRECISIONS]

    def _unsteered(self, tree: Tree, resumes: bool) -> dict[Precision, Baseline]:
        zero, port = np.zeros(self.abi.shape, np.float32), Site(self.abi.layers[0])
        whole = [self.rows(precision, tree, None) for precision in PRECISIONS]
        below: list[bytes | None] = [None, None]
        if resumes:
            plain = self.run(*(each.but(captures=[port]) for each in whole))
            below = [each.captured[port].tobytes() for each in plain]
            ported = self.run(*map(self.rows, PRECISIONS, [tree] * 2, [zero] * 2, below))
        else:
            results = self.run(*whole, *(self.rows(each, tree, zero) for each in PRECISIONS))
            plain, ported = results[:2], results[2:]
        return dict(
            zip(PRECISIONS, map(partial(self._baseline, tree), plain, ported, below), strict=True)
        )

    def _baseline(self, tree: Tree, plain: Result, ported: Result, below: bytes | None) -> Baseline:
        differences = plain.logits.view(np.int32) != ported.logits.view(np.int32)
        return Baseline(
            scores=tuple(self.scores(tree, plain.logits).tolist()),
            greedy=plain.logits.argmax(axis=-1).tolist(),
            zero_differences=int(np.count_nonzero(differences)),
            largest_logit=float(np.abs(plain.logits).max()),
            below=below,
        )


def _salted(salt: bytes, snapshots: bytes) -> bytes:
    # Anyone with the model could test a guessed prompt against an unsalted digest.
    return hasher("snapshot").update(salt + snapshots).digest()
