"""Running a log's stored actions on a model again, for the verifier to compare."""

from msgspec.structs import replace

from replaycert.abi.action import Action
from replaycert.audit.stored_run import StoredRun
from replaycert.certs.cell import Cell
from replaycert.certs.events import Trial
from replaycert.certs.obey import Obey
from replaycert.certs.reply import Reply
from replaycert.certs.terms import Environment, ModelIdentity
from replaycert.defaults import model_name
from replaycert.engine.environment import SOFTWARE
from replaycert.engine.kernel_choice import choose_kernels, kernels_of
from replaycert.engine.loading.source import ModelSource, Source, usable_device
from replaycert.engine.model_pair import ModelPair
from replaycert.engine.pacing import finish
from replaycert.engine.replay import first_row, generate, replay, replayed_tree
from replaycert.engine.reply.decoder import Decoder
from replaycert.engine.reply.replay import replay_reply
from replaycert.engine.state import State
from replaycert.errors import BadInput, EvidenceError
from replaycert.runtime.model_runner import ModelRunner
from replaycert.verify.replays import Reproduction
from replaycert.wire.codec import LATEST
from replaycert.wire.encoding import encode

MAX_THREADS = 256
CACHE_BYTES = 2**28


class Reproducer:
    """Holds one model at a time: `model` if its digests are the run's, or else the logged one."""

    _source: ModelSource

    def __init__(
        self, model: str | None, revision: str | None, device: str, on_stock: bool
    ) -> None:
        """Each run is replayed on the kernels that it names, unless `on_stock`."""
        self._model, self._device, self._on_stock = model, device, on_stock
        self._revision = revision
        self._runner: ModelRunner | None = None
        self.has_used_model = False

    def __call__(self, run: StoredRun) -> Reproduction:
        terms, subject = run.terms, run.subject
        _, runner = self.load(terms.model, terms.environment, terms.version)
        tokens = runner.pair.tokens
        try:
            derived = tokens.subject(
                Cell.parse(subject.cell), subject.salt, subject.date, subject.version
            )
            derived = replace(derived, policy=subject.policy)
        except ValueError:
            derived = None
        released = run.release.continuation_ids if run.release else ()
        if encode(derived) != encode(subject) or max(released, default=0) >= tokens.vocabulary:
            return Reproduction(None)
        with runner.turn(min(terms.environment.threads, MAX_THREADS)):
            state = runner.cached_state(subject, terms.protocol).state
            state.prepare()
            if terms.obey:
                return _under_rule(run, terms.obey, state)
            actions = [run.action(trial) for trial in run.trials]
            replays = [
                (
                    replay(state, subject, terms.protocol, action, "fp32"),
                    replay(state, subject, terms.protocol, action, "bf16"),
                )
                for action in actions
            ]
            answer, serving = subject.target_ids, terms.protocol.serving
            witness = actions[-1] if released else None
            more = generate(state, serving, answer, witness, len(released), subject.version)
            return Reproduction(
                subject,
                is_same_environment(terms.environment, terms.version, runner.pair),
                state.original(subject.salt),
                replays,
                state.baseline("fp32", replayed_tree(state, subject, terms.utility)).largest_logit,
                more,
                tokens.text_after(subject.prompt_ids + answer, released, subject.version),
                software=SOFTWARE,
            )

    def load(
        self, logged: ModelIdentity, environment: Environment, version: int
    ) -> tuple[Source, ModelRunner]:
        """The logged model. An earlier format's runs and steps get the default kernels."""
        named = kernels_of(environment) if version == LATEST else None
        kernels = "stock" if self._on_stock else choose_kernels(usable_device(self._device), named)
        if self._runner and self._runner.pair.kernels != kernels:
            self._runner = None
        given = self._model or logged.name
        asked = given, logged.revision_for(model_name(given), self._revision)
        for name, revision in dict.fromkeys([asked, (logged.name, logged.revision)]):
            if self._runner is None or logged.differences(self._identity(self._runner, version)):
                self._runner = None  # let go of one model before loading the next
                self._source = ModelSource(name, revision, self._device)
                self._runner = ModelRunner(self._source.load_on(kernels), CACHE_BYTES)
                is_match = not logged.differences(self._identity(self._runner, version))
                self.has_used_model |= is_match and (name, revision) == asked
        if self._runner is None or self._runner.pair.identity.weights != logged.weights:
            raise BadInput(
                f"the weights of {logged.name} are not the logged ones; name them with --model"
            )
        found = self._identity(self._runner, version)
        if logged.differences(found):
            raise BadInput(
                f"the tokenizer of {logged.name} is not the logged one; name it with --model"
            )
        if (found.depth, found.hidden) != (logged.depth, logged.hidden):
            raise EvidenceError("binding", "the logged depth or width is not the model's")
        return self._source, self._runner

    def _identity(self, runner: ModelRunner, version: int) -> ModelIdentity:
        if version == 1:
            return replace(runner.pair.identity, tokenizer=self._source.tokenizer_in_version_1())
        return runner.pair.identity


def is_same_environment(logged: Environment, version: int, pair: ModelPair) -> bool:
    """Whether the bits must be the same. Of an earlier format, only portable bits are promised."""
    is_promised = version == LATEST or logged.is_portable
    return is_promised and logged.arithmetic == pair.environment()


def _under_rule(run: StoredRun, obey: Obey, state: State) -> Reproduction:
    subject, terms, tokens = run.subject, run.terms, state.pair.tokens
    own = tokens.grammars.terms(subject.rule)
    if own.ends != obey.rule.ends and terms.version == LATEST:
        raise EvidenceError("tokens", f"the end tokens of run {run.id} are not the model's")
    found = Reproduction(
        subject,
        is_same_environment(terms.environment, terms.version, state.pair),
        state.original(subject.salt),
        largest_logit=state.baseline("fp32", first_row(state)).largest_logit,
        software=SOFTWARE,
    )
    logged = [(run.action(trial), _reply_of(run, trial, state)) for trial in run.trials]
    if terms.version < LATEST and own != obey.rule:
        return found._replace(shortfalls=[_shortfall(state, obey, *each) for each in logged])
    replayed = []
    for action, reply in logged:
        state.draft = reply.ids
        replayed.append(finish(replay_reply(state, subject, obey, action, reply.salt)))
    return found._replace(
        is_same_environment=found.is_same_environment and own.masks == obey.rule.masks,
        replays=[(each.fp32, each.bf16) for each in replayed],
        replies=[each.reply for each in replayed if each.reply],
    )


def _reply_of(run: StoredRun, trial: Trial, state: State) -> Reply:
    reply = run.blobs.reply(trial)
    if reply is None:
        raise EvidenceError("reply", f"a trial of run {run.id} has no reply")
    spellings = state.pair.tokens.grammars.spellings
    if max(reply.ids) >= spellings.size or reply.tokens != tuple(map(spellings.token, reply.ids)):
        raise EvidenceError("tokens", f"a token of run {run.id} is not spelt as it was logged")
    return reply


def _shortfall(state: State, obey: Obey, action: Action, reply: Reply) -> float:
    read: list[int] = []
    decoder = Decoder(state, obey.protocol.serving, state.pair.one_pass)
    steps = decoder.follow(read, action, lambda most: reply.ids[len(read) : -1][:most])
    most = 0.0
    for token, step in zip(reply.ids, steps, strict=False):
        most = max(most, float(step.logits.max() - step.logits[token]))
        read.append(token)
    return most
