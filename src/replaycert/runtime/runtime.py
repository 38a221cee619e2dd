"""The runtime: one model and one store, joined."""

import os
import threading
from collections.abc import Sequence
from math import inf
from typing import Any, Self, cast

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from replaycert.abi.action import Action
from replaycert.audit.commit import FinalReplay
from replaycert.audit.ledger import Ledger
from replaycert.audit.stored_run import StoredRun
from replaycert.certs.cell import Cell
from replaycert.certs.outcome import Outcome
from replaycert.certs.protocol import Protocol
from replaycert.certs.terms import ModelIdentity, Terms
from replaycert.defaults import MODEL, AnyPath, key_path, require_deadline, store_path
from replaycert.engine.kernel_choice import Kernels, choose_kernels, kernels_of
from replaycert.engine.loading.in_memory import MemorySource
from replaycert.engine.loading.source import ModelSource, Source
from replaycert.engine.pacing import Paced, finish
from replaycert.engine.probe import Finder
from replaycert.engine.replay import generate
from replaycert.errors import BadInput, EvidenceError
from replaycert.formats.protocol_file import load_protocol
from replaycert.runtime.diagnostics import log
from replaycert.runtime.job import Job, commit_and_log
from replaycert.runtime.model_runner import ModelRunner
from replaycert.runtime.requests import check_more, check_more_after, make_request, make_subject

AnyCell = Cell | dict[str, Any]


class Runtime:
    """Searches, certifies and commits. Threads may share one; they take turns at the model.

    The model's config and tokenizer are read at once, and its weights when they are first needed.
    A transformers model that is loaded already, with its `tokenizer`, is copied and left as it was.
    """

    _slice_seconds = inf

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
        self._source = _source_of(model, tokenizer, revision, device)
        folder, key = store_path(store), key_path(key_file)
        self._ledger = Ledger(folder, key)
        self._places = folder.absolute(), key.absolute() if key else None
        self._cache_bytes = cache_bytes
        self._loaded: ModelRunner | None = None
        self._for_commits: ModelRunner | None = None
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
        return Job(self._runner, request, self._ledger, deadline)

    def commit(self, run_id: str, *, more: int = 0) -> Outcome:
        """Spend a certificate and release its text, with up to `more` uncertified tokens after it.

        A run that was committed before, or that has no certificate, gives its outcome again.
        """
        return finish(self._committing(run_id, more))

    def outcome(self, run_id: str) -> Outcome:
        """The latest outcome of a run in the store."""
        return StoredRun.find(self._ledger.store, run_id).outcome()

    def unsteered(self, cell: AnyCell, tokens: int = 8) -> str:
        """What the model says with no action, greedily. This is not logged."""
        check_more(tokens)
        subject, runner = make_subject(self._source, cell), self._runner
        with runner.turn():
            state = runner.cached_state(subject, self.protocol).state
            state.prepare()
            ids = generate(state, self.protocol.serving, (), None, tokens)
        return self._source.tokens.text_after(subject.prompt_ids, ids)

    def recheck(self) -> bool:
        """Rehash the weights in memory. If they have changed, every later run fails closed."""
        self._for_commits = None  # loaded afresh if it is needed again
        with self._runner.turn():
            return self._runner.pair.rehash()

    def load(self) -> None:
        """Load the weights now, if they have not been."""
        with self._loading:
            self._require_open()
            if self._loaded is None:
                pair = self._source.load()
                self._loaded = ModelRunner(pair, self._cache_bytes, self._slice_seconds)
                log.info("model_loaded", model=self._source.name)

    def lend(self) -> "Loan":
        """What a study takes from a runtime that it is given as its `model`."""
        self._require_open()
        return Loan(self)

    def close(self) -> None:
        """Let go of the model and the store. A job left unfinished is closed as `interrupted`."""
        self._ledger.close()
        self._loaded = self._for_commits = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _require_open(self) -> None:
        if self._ledger.is_closed:
            raise BadInput("this runtime has been closed")

    def _committing(self, run_id: str, more: int) -> Paced[Outcome]:
        check_more(more)
        run = StoredRun.find(self._ledger.store, run_id)
        check_more_after(run.terms, more)
        if run.verdict is None or run.verdict.status != "certified":
            return run.outcome()
        run.require_newest_format()
        final = yield from self._final_replay(self._ledger.signed_run(run.id), more)
        return commit_and_log(self._ledger, run.id, final).outcome()

    def _final_replay(self, run: StoredRun, more: int) -> Paced[FinalReplay | None]:
        """None if there is nothing sound to replay. The ledger then finds out why for itself."""
        try:
            certified, subject, witness = run.certified(), run.subject, run.last_action
        except EvidenceError:
            return None
        runner = self._runner_for(run.terms)
        return (yield from runner.final_replay(run.terms, subject, certified, witness, more))

    def _runner_for(self, terms: Terms) -> ModelRunner:
        """The model on the kernels that a run was made with."""
        kernels = choose_kernels(self._source.device, kernels_of(terms.environment))
        if kernels == self._kernels:
            return self._runner
        with self._loading:
            other = self._for_commits
            if other is None or other.pair.kernels != kernels:
                other = self._for_commits = None  # let go of one before loading the next
                pair = self._source.load_on(kernels)
                other = self._for_commits = ModelRunner(pair, 0, self._slice_seconds)
            return other

    @property
    def _kernels(self) -> Kernels:
        return self._loaded.pair.kernels if self._loaded else choose_kernels(self._source.device)

    @property
    def _runner(self) -> ModelRunner:
        self.load()
        return cast(ModelRunner, self._loaded)


class Loan:
    """A runtime's model and settings, as a study uses them. The runtime stays its caller's."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.source = runtime._source
        self.protocol = runtime.protocol
        self.store, self.key_file = runtime._places
        self.is_in_memory = isinstance(self.source, MemorySource)

    def loaded(self) -> ModelIdentity | None:
        """Its identity, if it has been loaded."""
        self._runtime._require_open()
        loaded = self._runtime._loaded
        return loaded.pair.identity if loaded else None

    def runner(self, source: Source, kernels: Kernels | None) -> ModelRunner:
        """The runtime's own. Another device or other kernels take a second copy."""
        runtime, own = self._runtime, self.source
        has_kernels = kernels is None or choose_kernels(own.device, kernels) == runtime._kernels
        if has_kernels and source.device == own.device:
            runner = runtime._runner
            with runner.turn():
                if runner.pair.count_changes():
                    raise BadInput("this runtime's weights have changed in memory. Make a new one")
            return runner
        pair, loaded = source.load(kernels), self.loaded()
        if loaded and loaded.differences(pair.identity):
            raise BadInput("the model has changed since this runtime loaded it. Make a new one")
        return ModelRunner(pair, runtime._cache_bytes)


def _source_of(model: object, tokenizer: object, revision: str | None, device: str) -> Source:
    if not isinstance(model, str | os.PathLike):
        return MemorySource(model, tokenizer, revision, device)
    if tokenizer is not None:
        raise BadInput("`tokenizer` goes with a model that is loaded already")
    return ModelSource(os.fspath(model), revision, device)
