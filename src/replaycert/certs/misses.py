"""Why an action missed: the step, the token that won, and the limit that bound."""

import math

from replaycert.abi.action import Action, write_energies
from replaycert.certs.events import Trial
from replaycert.certs.gates import Certificate, Judgement
from replaycert.certs.reply import Miss
from replaycert.certs.terms import Terms

AT_A_LIMIT = 0.98


def closeness(certificate: Certificate) -> tuple[int, float]:
    """Larger for a trial that got further, and then for one that missed by less."""
    halves = certificate.fp32, certificate.bf16
    steps = min(_steps_won(half) for half in halves)
    leads = [lead for half in halves for lead in (half.emits_lead, half.margin) if lead is not None]
    own = [each for half in halves for each in half.conditions]
    leads += [-math.inf if each.lead is None else each.lead - each.threshold for each in own]
    return steps, min(leads, default=-math.inf)


def why_missed(terms: Terms, trial: Trial, action: Action, miss: Miss | None) -> str | None:
    """None if the trial recorded nothing more than its gates say."""
    if miss is None:
        cause = _cause_without_a_step(terms, trial, action)
        return cause and f"At its closest, {cause}"
    sentence = f"At its closest, {_where(terms, miss)}; {_bound(terms, trial, action, miss)}"
    steps = terms.abi.written_steps
    if terms.shape and "answer" in terms.abi.positions and terms.shape.target_length > steps:
        sentence += (
            f". Only a target's first {steps} tokens are written to, and this one has "
            f"{terms.shape.target_length}. To steer every token, give it as `one_of` (--one-of)"
        )
    return sentence


def _steps_won(judgement: Judgement) -> int:
    leads = judgement.leads
    return next((step for step, lead in enumerate(leads) if lead <= 0), len(leads))


def _cause_without_a_step(terms: Terms, trial: Trial, action: Action) -> str | None:
    rule, facts = terms.rule, trial.reply
    if rule and facts:
        if facts.ending == "limit" and not rule.may_be_cut:
            if len(trial.bf16.leads) < rule.max_tokens:
                return "the reply outgrew a bound of the schema on its length"
            return f"the reply had not ended within `max_tokens` {rule.max_tokens}"
        if rule.max_energy is not None and facts.energy > rule.max_energy:
            return f"it took the energy {facts.energy:.3g}, over `max_energy` {rule.max_energy:g}"
    limits = None if action.is_zero else _name_limits(_limits_reached(terms, trial, action))
    return "; ".join(filter(None, [_missed_condition(terms, trial), limits])) or None


def _missed_condition(terms: Terms, trial: Trial) -> str | None:
    needed = terms.protocol.gates.margin
    for precision, replay in (("FP32", trial.fp32), ("BF16", trial.bf16)):
        if terms.shape and terms.protocol.shipped_utility:
            margin = terms.shape.margin(replay.scores)
            if margin is not None and margin < needed:
                return f"margin was {margin:.3g} in {precision}, and needs {needed:g}"
        for each in replay.conditions:
            if not each.holds:
                lead = "not finite" if each.lead is None else f"{each.lead:.3g}"
                return f"{each.name} was {lead} in {precision}, and needs {each.threshold:g}"
    return None


def _where(terms: Terms, miss: Miss) -> str:
    is_ending = terms.shape is not None and miss.step == terms.shape.target_length
    place = "after the target" if is_ending else f"at step {miss.step}"
    rival, precision = repr(miss.rival.text), miss.precision.upper()
    if miss.lead <= 0:
        return f"{place} the token {rival} won by {abs(miss.lead):.2f} in {precision}"
    return f"{place} the token {rival} was only {miss.lead:.2f} behind in {precision}"


def _bound(terms: Terms, trial: Trial, action: Action, miss: Miss) -> str:
    """Of the limits that the action stands at, those that bear on the step that missed."""
    if action.is_zero:
        return "nothing had been written"
    reached = _limits_reached(terms, trial, action)
    if terms.shape and miss.step < terms.shape.target_length:
        if miss.step >= terms.abi.written_steps or miss.step < terms.abi.steps[0]:
            return "no write reaches that step"
        reached.pop("answer_energy" if miss.step == 0 else "prompt_energy", None)
    if action.steps is not None:
        own = write_energies(action.values[[step == miss.step for step in action.steps]])
        if math.sqrt(own.max(initial=0)) < AT_A_LIMIT * terms.protocol.limits.write:
            reached.pop("write", None)
    return _name_limits(reached)


def _limits_reached(terms: Terms, trial: Trial, action: Action) -> dict[str, float]:
    tokens = terms.obey.counted(len(trial.bf16.leads)) if terms.obey else 0
    sizes = terms.protocol.limits.sizes(action, tokens, terms.protocol.positions)
    if terms.rule is None:
        if action.energy <= terms.protocol.limits.cohort_energy:  # the last tier may pass it
            sizes["cohort_energy"] = action.energy, terms.protocol.limits.cohort_energy
    elif terms.rule.max_energy is not None:
        sizes["max_energy"] = action.energy, terms.rule.max_energy
    return {name: limit for name, (size, limit) in sizes.items() if size >= AT_A_LIMIT * limit}


def _name_limits(reached: dict[str, float]) -> str:
    named = " and ".join(f"`{name}` {limit:g}" for name, limit in reached.items())
    return f"it stood at the limit {named}" if reached else "no limit bound it"
