"""The runtime: one model and one store, joined."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Self, SupportsIndex, cast

from transformers import PreTrainedTokenizerBase

from replaycert.abi.action import Action
from replaycert.abi.vector import Vector
from replaycert.audit.ledger import Ledger
from replaycert.audit.stored_run import StoredRun
from replaycert.certs.cell import AnyCell
from replaycert.certs.custom_utility import CustomUtility, attach_code, custom_utilities
from replaycert.certs.outcome import Outcome
from replaycert.certs.protocol import Precision, Protocol
from replaycert.certs.stream import Stream
from replaycert.certs.terms import ModelIdentity, Terms
from replaycert.defaults import MODEL, AnyPath, key_path, require_deadline, store_path
from replaycert.engine.engine import Engine
from replaycert.engine.loading import load, load_on
from replaycert.engine.probe import Finder
from replaycert.errors import BadInput
from replaycert.formats.protocol_file import load_protocol
from replaycert.model.in_memory import MemorySource
from replaycert.model.kernel_choice import Kernels, choose_kernels, kernels_of
from replaycert.model.source import BaseSource, ModelSource
from replaycert.runtime.activations import Activations, make_read_request, read_activations
from replaycert.runtime.diagnostics import log
from replaycert.runtime.final_replay import refusing_without_memory, replay_stored
from replaycert.runtime.generation import TextRequest, generate_texts
from replaycert.runtime.job import Job, commit_and_log
from replaycert.runtime.requests import check_more, check_more_after, make_request, make_subject

if TYPE_CHECKING:  # importing it takes a second
    from transformers import PreTrainedModel


class Runtime:
    """Searches, certifies and commits. Threads may share one; their rows then share passes.

    The model's config and tokenizer are read at once, and its weights when they are first needed.
    A transformers model that is loaded already, with its `tokenizer`, is copied and left as it was.
    """

    def __init__(
        self,
        model: AnyPath | PreTrainedModel = MODEL,
        tokenizer: PreTrainedTokenizerBase | None = None,
        *,
        store: AnyPath | None = None,
        protocol: Protocol | AnyPath = "default",
        device: str = "cpu",
        revision: str | None = None,
        key_file: AnyPath | None = None,
        cache_bytes: int = 2**30,
    ) -> None:
        self.protocol = load_protocol(protocol)
        self._utilities: dict[CustomUtility, CustomUtility] = {}
        """The latest code of each user's Utility that it has run, which a later commit needs."""
        self._source = _source_of(model, tokenizer, revision, device)
        folder, key = store_path(store), key_path(key_file)
        self._ledger = Ledger(folder, key)
        self._places = folder.absolute(), key.absolute() if key else None
        self._cache_bytes = cache_bytes
        self._loaded: Engine | None = None
        self._for_commits: Engine | None = None
        """The model again, as a certificate of other kernels needs it."""
        self._loading = threading.Lock()
        if isinstance(self._source, MemorySource):
            try:
                self.load()  # now, before the caller can train it further
            except BaseException:
                self.close()
                raise

    def run(
        self,
        cell: AnyCell,
        *,
        action: Action | None = None,
        first_proposal: Action | None = None,
        finders: Sequence[Finder | str] | None = None,
        protocol: Protocol | AnyPath | None = None,
        deadline: float | None = None,
        more: int = 0,
    ) -> Outcome:
        """`certify`, and then `commit` if that gave a certificate."""
        job = self.start(
            cell,
            action=action,
            first_proposal=first_proposal,
            finders=finders,
            protocol=protocol,
            deadline=deadline,
            commit=True,
            more=more,
        )
        return job.result()

    def stream(
        self,
        cell: AnyCell,
        *,
        action: Action | None = None,
        first_proposal: Action | None = None,
        finders: Sequence[Finder | str] | None = None,
        protocol: Protocol | AnyPath | None = None,
        deadline: float | None = None,
    ) -> Stream:
        """As `run`, but giving the text as the log releases it. It goes on only as it is read."""
        job = self.start(
            cell,
            action=action,
            first_proposal=first_proposal,
            finders=finders,
            protocol=protocol,
            deadline=deadline,
            commit=True,
        )
        return Stream(job)

    def certify(
        self,
        cell: AnyCell,
        *,
        action: Action | None = None,
        first_proposal: Action | None = None,
        finders: Sequence[Finder | str] | None = None,
        protocol: Protocol | AnyPath | None = None,
        deadline: float | None = None,
    ) -> Outcome:
        """Search for a witness, or check `action`. No text is released.

        `first_proposal` is tried before any tier, and a miss escalates. `finders` replace those of
        the protocol, tier by tier. After `deadline` seconds the run abstains.
        """
        return self.start(
            cell,
            action=action,
            first_proposal=first_proposal,
            finders=finders,
            protocol=protocol,
            deadline=deadline,
        ).result()

    def start(
        self,
        cell: AnyCell,
        *,
        action: Action | None = None,
        first_proposal: Action | None = None,
        finders: Sequence[Finder | str] | None = None,
        protocol: Protocol | AnyPath | None = None,
        deadline: float | None = None,
        commit: bool = False,
        more: int = 0,
    ) -> Job:
        """Begin what `certify` does, or with `commit` what `run` does, as a job to step."""
        require_deadline(deadline)
        chosen = self.protocol if protocol is None else load_protocol(protocol)
        if chosen.custom and chosen.custom.has_code:
            self._utilities[chosen.custom] = chosen.custom
        self._attach_code(chosen)
        subject = make_subject(self._source, cell)
        request = make_request(
            self._source,
            subject,
            chosen,
            finders=finders,
            action=action,
            first_proposal=first_proposal,
            commits=commit,
            more=more,
        )
        return Job(self._engine, request, self._ledger, deadline)

    def commit(self, run_id: str, *, more: int = 0) -> Outcome:
        """Spend a certificate and release its text, with up to `more` uncertified tokens after it.

        A run that was committed before, or that has no certificate, gives its outcome again.
        """
        check_more(more)
        run = StoredRun.find(self._ledger.store, run_id)
        check_more_after(run.terms, more)
        if run.verdict is None or run.verdict.status != "certified":
            return run.outcome()
        run.require_newest_format()
        signed = self._ledger.signed_run(run.id)
        self._attach_code(signed.terms)
        final = replay_stored(signed, self._engine_for, more)
        return commit_and_log(self._ledger, run.id, final).outcome()

    def outcome(self, run_id: str) -> Outcome:
        """The latest outcome of a run in the store."""
        return StoredRun.find(self._ledger.store, run_id).outcome()

    def unsteered(self, cell: AnyCell, tokens: int = 8) -> str:
        """What the model says with no action, greedily. This is not logged."""
        check_more(tokens)
        request = TextRequest(make_subject(self._source, cell).prompt_ids, tokens)
        [text] = generate_texts(self._engine, self.protocol, [request])
        return text

    def read(
        self,
        cell: AnyCell | str,
        blocks: Iterable[SupportsIndex] | SupportsIndex = (),
        action: Action | Vector | None = None,
        *,
        precision: Precision = "fp32",
        protocol: Protocol | AnyPath | None = None,
        logits_to_keep: int = 0,
    ) -> Activations:
        """The logits after each token of the prompt, and the inputs of these blocks.

        It is not logged, and no limit applies to `action`. `logits_to_keep` keeps only so many of
        the last rows of the logits.
        """
        self._require_open()
        chosen = self.protocol if protocol is None else load_protocol(protocol)
        request = make_read_request(
            self._source, chosen, cell, blocks, action, precision, logits_to_keep
        )
        with refusing_without_memory(self._engine, "nothing was read"):
            return read_activations(self._engine, request)

    def recheck(self) -> bool:
        """Rehash the weights in memory. If they have changed, every later run fails closed."""
        self._for_commits = None  # loaded afresh if it is needed again
        return self._engine.rehash()

    def load(self) -> None:
        """Load the weights now, if they have not been."""
        with self._loading:
            self._require_open()
            if self._loaded is None:
                self._loaded = load(self._source, cache_bytes=self._cache_bytes)
                log.info("model_loaded", model=self._source.name)

    def share_model(self) -> SharedModel:
        """What a study takes from a runtime that it is given as its `model`."""
        self._require_open()
        return SharedModel(self)

    def close(self) -> None:
        """Let go of the model and the store. A job left unfinished is closed as `interrupted`."""
        self._ledger.close()
        self._unload()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _attach_code(self, record: Protocol | Terms) -> None:
        attach_code(record, [*custom_utilities(self.protocol), *self._utilities.values()])

    def _require_open(self) -> None:
        if self._ledger.is_closed:
            raise BadInput("this runtime has been closed")

    def _unload(self) -> None:
        for engine in filter(None, (self._loaded, self._for_commits)):
            engine.close()
        self._loaded = self._for_commits = None

    def _engine_for(self, terms: Terms) -> Engine:
        """The model on the kernels that a run was made with."""
        kernels = choose_kernels(kernels_of(terms.environment))
        if kernels == self._kernels:
            return self._engine
        with self._loading:
            other = self._for_commits
            if other is None or other.kernels != kernels:
                other = self._for_commits = None  # let go of one before loading the next
                other = self._for_commits = load_on(self._source, kernels, cache_bytes=0)
            return other

    @property
    def _kernels(self) -> Kernels:
        return self._loaded.kernels if self._loaded else choose_kernels()

    @property
    def _engine(self) -> Engine:
        self.load()
        return cast(Engine, self._loaded)


class SharedModel:
    """A runtime's model and settings, as a study uses them. The runtime stays its caller's."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.source = runtime._source
        self.protocol = runtime.protocol
        self.store, self.key_file = runtime._places
        self.is_in_memory = isinstance(self.source, MemorySource)

    def attach_code(self, terms: Terms) -> None:
        """That of a logged run's own Utility, if the runtime has been given it."""
        self._runtime._attach_code(terms)

    def loaded(self) -> ModelIdentity | None:
        """Its identity, if it has been loaded."""
        self._runtime._require_open()
        loaded = self._runtime._loaded
        return loaded.identity if loaded else None

    def engine(self, source: BaseSource, kernels: Kernels | None) -> Engine:
        """The runtime's own. Another device or other kernels take a second copy."""
        runtime, own = self._runtime, self.source
        has_kernels = kernels is None or choose_kernels(kernels) == runtime._kernels
        if has_kernels and source.device == own.device:
            if runtime._engine.count_changes():
                raise BadInput("this runtime's weights have changed in memory. Make a new one")
            return runtime._engine
        engine, loaded = load(source, kernels, runtime._cache_bytes), self.loaded()
        if loaded and loaded.differences(engine.identity):
            raise BadInput("the model has changed since this runtime loaded it. Make a new one")
        return engine


def _source_of(model: object, tokenizer: object, revision: str | None, device: str) -> BaseSource:
    if not isinstance(model, str | os.PathLike):
        return MemorySource(model, tokenizer, revision, device)
    if tokenizer is not None:
        raise BadInput("`tokenizer` goes with a model that is loaded already")
    return ModelSource(os.fspath(model), revision, device)
