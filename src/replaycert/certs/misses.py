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
    return steps, min(leads, default=-math.inf)


def why_missed(terms: Terms, trial: Trial, action: Action, miss: Miss | None) -> str | None:
    """None if the trial recorded nothing more than its gates say."""
    parts = [_where(terms, trial, miss), _bound(terms, action, miss)]
    sentences = ["At its closest, " + "; ".join(filter(None, parts))] if any(parts) else []
    phases = terms.abi.phases
    if miss and terms.shape and terms.shape.target_length > phases:
        sentences.append(
            f"Only a target's first {phases} tokens are written to, and this one has "
            f"{terms.shape.target_length}. To steer every token, give it as `one_of` (--one-of)"
        )
    return ". ".join(sentences) or None


def limits_reached(terms: Terms, action: Action) -> list[str]:
    """The limits that the whole action stands at."""
    sizes = terms.protocol.limits.sizes(action)
    if terms.rule is None:
        sizes["cohort_energy"] = action.energy, terms.protocol.limits.cohort_energy
    elif terms.rule.max_energy is not None:
        sizes["max_energy"] = action.energy, terms.rule.max_energy
    return [f"`{name}` {cap:g}" for name, (size, cap) in sizes.items() if size >= AT_A_LIMIT * cap]


def _steps_won(judgement: Judgement) -> int:
    leads = judgement.leads
    return next((step for step, lead in enumerate(leads) if lead <= 0), len(leads))


def _where(terms: Terms, trial: Trial, miss: Miss | None) -> str | None:
    if miss is None:
        if (
            terms.rule
            and trial.reply
            and trial.reply.ending == "limit"
            and not terms.rule.may_be_cut
        ):
            return f"the reply had not ended within `max_tokens` {terms.rule.max_tokens}"
        return None
    is_ending = terms.shape is not None and miss.step == terms.shape.target_length
    place = "after the target" if is_ending else f"at step {miss.step}"
    rival, precision = repr(miss.rival.text), miss.precision.upper()
    if miss.lead <= 0:
        return f"{place} the token {rival} won by {-miss.lead:.2f} in {precision}"
    return f"{place} the token {rival} was only {miss.lead:.2f} behind in {precision}"


def _bound(terms: Terms, action: Action, miss: Miss | None) -> str | None:
    if action.is_zero:
        return None if miss is None else "nothing had been written"
    reached = limits_reached(terms, action)
    if miss and terms.shape:
        if terms.abi.phases <= miss.step < terms.shape.target_length:
            return "no write reaches that step"
        other_steps = "`answer_energy`" if miss.step == 0 else "`prompt_energy`"
        if miss.step < terms.shape.target_length:
            reached = [limit for limit in reached if not limit.startswith(other_steps)]
    if miss and action.steps is not None:
        own = write_energies(action.values[[step == miss.step for step in action.steps]])
        if own.max(initial=0) < (AT_A_LIMIT * terms.protocol.limits.write) ** 2:
            reached = [limit for limit in reached if not limit.startswith("`write`")]
    return f"it stood at the limit {' and '.join(reached)}" if reached else "no limit bound it"
