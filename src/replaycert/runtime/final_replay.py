"""The replay before a commit, and the text that it offers. It knows nothing of any store."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from replaycert.abi.action import Action
from replaycert.audit.commit import FinalReplay, audit_commit, released_text
from replaycert.audit.run_audit import Certified
from replaycert.audit.stored_run import StoredRun
from replaycert.certs.custom_conditions import are_derived
from replaycert.certs.entries import Release
from replaycert.certs.protocol import Protocol
from replaycert.certs.terms import Subject, Terms
from replaycert.engine.engine import Engine
from replaycert.engine.executor import Executor
from replaycert.engine.replay import generate
from replaycert.engine.rule_executor import RuleExecutor
from replaycert.engine.state import State
from replaycert.engine.stop import Stop
from replaycert.engine.target_executor import TargetExecutor
from replaycert.errors import BadInput, EvidenceError, OutOfMemory
from replaycert.model.masks.grammar import MASKS
from replaycert.model.memory import is_out_of_memory

UNCOMMITTED = "the commit was not made, and the certificate stays uncommitted"


def executor_for(
    engine: Engine, subject: Subject, protocol: Protocol, stop: Stop, earlier: Terms | None = None
) -> Executor:
    """One that goes on with an `earlier` run takes its threads, and its name for the model."""
    client = engine.client(stop.is_due, earlier.environment.threads if earlier else 0)
    has_rule = subject.cell.rule is not None
    abi = protocol.abi(engine.identity.depth, engine.identity.hidden, has_rule)
    kind = RuleExecutor if has_rule else TargetExecutor
    state = State(
        engine, client, subject.prompt_ids, abi, subject.cell.sampling, subject.subject_token
    )
    return kind(state, subject, protocol, stop, earlier.model if earlier else None)


def replay_stored(
    run: StoredRun, engine_for: Callable[[Terms], Engine], more: int
) -> FinalReplay | None:
    """None if there is nothing sound to replay. The ledger then finds out why for itself."""
    try:
        certified, subject, witness = run.certified(), run.subject, run.last_action
    except EvidenceError:
        return None
    _require_same_conditions(run.terms, certified)  # before any weights are loaded
    engine = engine_for(run.terms)
    _require_same(engine, run.terms)
    executor = executor_for(engine, subject, run.terms.protocol, Stop(), run.terms)
    return final_replay(executor, run.terms, certified, witness, more)


def final_replay(
    executor: Executor, terms: Terms, certified: Certified, witness: Action, more: int
) -> FinalReplay:
    """Repeat a certified replay, and if it holds, generate `more` tokens after the answer."""
    state, subject = executor.state, executor.subject
    _require_same(state.engine, terms)
    _require_same_conditions(terms, certified)
    with refusing_without_memory(state.engine, UNCOMMITTED):
        trial = executor.repeat(witness, certified)
        if audit_commit(certified, trial).status != "committed":
            state.engine.forget()
            return FinalReplay(trial, None)
        text = released_text(certified, subject)
        if not more:
            return FinalReplay(trial, Release(subject.salt, text, "", ()))
        ids = generate(state, terms.protocol.serving, subject.target_ids, witness, more)
    continuation = state.engine.tokens.text_after(subject.prompt_ids + subject.target_ids, ids)
    return FinalReplay(trial, Release(subject.salt, text, continuation, ids))


@contextmanager
def refusing_without_memory(engine: Engine, what: str) -> Iterator[None]:
    """For work that cannot abstain. `what` says how things then stand."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        engine.forget()
        raise OutOfMemory(f"there was not enough memory: {what}") from error


def _require_same_conditions(terms: Terms, certified: Certified) -> None:
    """The final replay must give the certificate's scores, so the conditions follow from those."""
    if not are_derived(terms.protocol, terms.shape, *certified.scored):
        raise BadInput(
            f"the Utility {terms.protocol.utility} no longer gives the conditions that were "
            f"certified, so {UNCOMMITTED}. Restore its code, or certify the action afresh"
        )


def _require_same(engine: Engine, terms: Terms) -> None:
    differences = terms.model.differences(engine.identity)
    differences += terms.environment.differences(engine.environment(terms.environment.threads))
    if terms.rule and terms.rule.masks.partition(",")[0] != MASKS:
        differences.append(f"masks were from {terms.rule.masks} and are from {MASKS}")
    if differences:
        raise BadInput(
            f"the certificate does not hold here, and stays uncommitted: {'; '.join(differences)}"
        )
