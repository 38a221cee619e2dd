"""Running a log's stored actions on a model again, for the verifier to compare."""

import gc

from msgspec.structs import replace

from replaycert.abi.action import Action
from replaycert.audit.segments import parts_of
from replaycert.audit.stored_run import StoredRun
from replaycert.certs.cell import Cell
from replaycert.certs.obey import Obey
from replaycert.certs.protocol import Precision
from replaycert.certs.reply import Reply
from replaycert.certs.terms import Environment, ModelIdentity, Subject
from replaycert.certs.topics import asked_by_caller
from replaycert.defaults import model_name
from replaycert.engine.decoding import Decoding, first_baselines, writes_of
from replaycert.engine.engine import Engine
from replaycert.engine.loading import load_modules, load_on
from replaycert.engine.replay import Replayed, generate, replay_target, replayed_tree
from replaycert.engine.state import State
from replaycert.engine.token_sequence import TokenSequence
from replaycert.engine.topic_scores import score_request
from replaycert.errors import BadInput, EvidenceError
from replaycert.model.kernel_choice import Kernels, choose_kernels, kernels_of
from replaycert.model.source import BaseSource, ModelSource
from replaycert.verify.replays import Reproduction
from replaycert.wire.codec import LATEST
from replaycert.wire.encoding import encode

MAX_THREADS = 256


class Reproducer:
    """Holds one model at a time: `model` if its digests are the run's, or else the logged one."""

    _source: ModelSource

    def __init__(
        self, model: str | None, revision: str | None, device: str, on_stock: bool
    ) -> None:
        """Each run is replayed on the kernels that it names, unless `on_stock`."""
        self._model, self._device, self._on_stock = model, device, on_stock
        self._revision = revision
        self._engine: Engine | None = None
        self._kernels: Kernels | None = None
        """Those that were asked for. A model that does not trace runs on others."""
        self._modules: Precision | None = None
        self.has_used_model = False

    def __call__(self, run: StoredRun) -> Reproduction:
        terms, subject = run.terms, run.subject
        _, engine = self.load(terms.model, terms.environment, terms.version)
        tokens = engine.tokens
        try:
            derived = tokens.subject(
                Cell.parse(subject.cell), subject.salt, subject.date, subject.version
            )
            derived = replace(derived, policy=subject.policy, sent=subject.sent)
        except ValueError:
            derived = None
        released = run.release.continuation_ids if run.release else ()
        if encode(derived) != encode(subject) or max(released, default=0) >= tokens.vocabulary:
            return Reproduction(None)
        client = engine.client(threads=_threads(terms.environment))
        state = State(
            engine,
            client,
            subject.prompt_ids,
            terms.abi,
            subject.cell.sampling,
            subject.subject_token,
        )
        is_same = is_same_environment(terms.environment, terms.version, engine)
        found = Reproduction(
            subject, is_same, state.original(subject.salt), software=engine.software
        )
        if run.screened:
            heads = [topic.head for topic in subject.topics]
            scores = score_request(engine, client, heads, asked_by_caller(subject))
            found = found._replace(topic_scores=scores)
        return (
            _under_rule(run, terms.obey, state, found)
            if terms.obey
            else _for_target(run, state, found)
        )

    def load(
        self,
        logged: ModelIdentity,
        environment: Environment,
        version: int,
        modules: Precision | None = None,
    ) -> tuple[BaseSource, Engine]:
        """The logged model. An earlier format's runs and steps get the default kernels.

        With `modules`, it is the stock code of a portable model, in that precision.
        """
        named = kernels_of(environment) if version == LATEST else None
        kernels = "stock" if self._on_stock else choose_kernels(named)
        modules = None if kernels == "stock" else modules
        if (kernels, modules) != (self._kernels, self._modules):
            self._let_go()
            self._kernels, self._modules = kernels, modules
        given = self._model or logged.name
        asked = given, logged.revision_for(model_name(given), self._revision)
        for name, revision in dict.fromkeys([asked, (logged.name, logged.revision)]):
            if self._engine is None or logged.differences(self._identity(self._engine, version)):
                self._let_go()  # of one model before loading the next
                self._source = ModelSource(name, revision, self._device)
                if modules:
                    self._engine = load_modules(self._source, modules)
                else:
                    self._engine = load_on(self._source, kernels)
                is_match = not logged.differences(self._identity(self._engine, version))
                self.has_used_model |= is_match and (name, revision) == asked
        if self._engine is None or self._engine.identity.weights != logged.weights:
            raise BadInput(
                f"the weights of {logged.name} are not the logged ones; name them with --model"
            )
        found = self._identity(self._engine, version)
        if logged.differences(found):
            raise BadInput(
                f"the tokenizer of {logged.name} is not the logged one; name it with --model"
            )
        if (found.depth, found.hidden) != (logged.depth, logged.hidden):
            raise EvidenceError("binding", "the logged depth or width is not the model's")
        return self._source, self._engine

    def _let_go(self) -> None:
        if self._engine:
            self._engine.close()
            self._engine = None
            gc.collect()  # a study's measurer refers to it in a cycle

    def _identity(self, engine: Engine, version: int) -> ModelIdentity:
        if version == 1:
            return replace(engine.identity, tokenizer=self._source.tokenizer_in_version_1())
        return engine.identity


def is_same_environment(logged: Environment, version: int, engine: Engine) -> bool:
    """Whether the bits must be the same. Of an earlier format, only portable bits are promised."""
    is_promised = version == LATEST or logged.is_portable
    return is_promised and logged.arithmetic == engine.environment(_threads(logged))


def _threads(logged: Environment) -> int:
    return min(logged.threads, MAX_THREADS)


def _for_target(run: StoredRun, state: State, found: Reproduction) -> Reproduction:
    subject, terms, answer = run.subject, run.terms, run.subject.target_ids
    actions = [run.action(trial) for trial in run.trials]
    replayed = [replay_target(state, subject, terms.protocol, action) for action in actions]
    released = run.release.continuation_ids if run.release else ()
    witness, serving = actions[-1] if released else None, terms.protocol.serving
    tree, before = replayed_tree(state, subject, terms.utility), subject.prompt_ids + answer
    return found._replace(
        replays=[(each.fp32, each.bf16) for each in replayed],
        largest_logit=state.baselines(tree)["fp32"].largest_logit,
        continuation_ids=generate(state, serving, answer, witness, len(released), subject.version),
        continuation=state.engine.tokens.text_after(before, released, subject.version),
    )


def _under_rule(run: StoredRun, obey: Obey, state: State, found: Reproduction) -> Reproduction:
    subject, terms, tokens = run.subject, run.terms, state.engine.tokens
    own, token_bytes = tokens.grammars.terms(subject), tokens.grammars.token_bytes
    if own.eos_ids != obey.rule.eos_ids and terms.version == LATEST:
        raise EvidenceError("tokens", f"the end tokens of run {run.id} are not the model's")
    logged = [parts_of(each)[1:] for each in run.replayed]
    for _, reply in logged:
        if max(reply.ids) >= token_bytes.size or reply.tokens != tuple(
            map(token_bytes.token, reply.ids)
        ):
            raise EvidenceError("tokens", f"a token of run {run.id} is not spelt as it was logged")
    found = found._replace(largest_logit=first_baselines(state)["fp32"].largest_logit)
    if terms.version < LATEST and (
        subject.rule.has_bans or replace(own, max_push=None) != obey.rule
    ):
        return found._replace(shortfalls=[_shortfall(state, obey, *each) for each in logged])
    replayed = [_decode(state, subject, obey, *each) for each in logged]
    return found._replace(
        is_same_environment=found.is_same_environment and own.masks == obey.rule.masks,
        replays=[(each.fp32, each.bf16) for each in replayed],
        replies=[each.reply for each in replayed if each.reply],
    )


def _decode(state: State, subject: Subject, obey: Obey, action: Action, reply: Reply) -> Replayed:
    """From format version 3, a trial that has not ended is run only as far as it was then."""
    decoding = Decoding(state, subject, obey, hint=reply.ids)
    decoding.matcher.take_up(reply)
    decoding.rewrite(0, action)
    is_part = subject.version >= 3 and reply.ending in ("miss", "open")
    decoding.run(len(reply.ids) if is_part else None)
    replay = decoding.replayed if reply.carried_push is None else decoding.replayed_as_given
    return replay(reply.salt)


def _shortfall(state: State, obey: Obey, action: Action, reply: Reply) -> float:
    read: list[int] = []
    sequence, most = TokenSequence(state, obey.protocol.serving), 0.0
    steps = sequence.follow(read, writes_of(action), lambda: reply.ids[len(read) : -1])
    for token, step in zip(reply.ids, steps, strict=False):
        most = max(most, float(step.logits.max() - step.logits[token]))
        read.append(token)
    return most
