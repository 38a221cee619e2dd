"""The reason of a verdict, as a sentence for its user."""

import math

from replaycert.abi.action import Action
from replaycert.certs.entries import Verdict
from replaycert.certs.gates import Certificate
from replaycert.certs.protocol import CUSTOM, Protocol
from replaycert.certs.terms import Terms

COARSE_STEP = 1.0
SENTENCES = {
    "unsteered": "no steering was needed: the model already gives the target",
    "exhausted": "no tier found an action that passes, which does not show that none exists",
    "length": "the model's reply does not fit, and is never cut short",
    "validator": "the validator refuses the reply",
    "topic": "the request was classed under a topic that the policy keeps from the model",
    "deadline": "the deadline passed before an action was certified",
    "cancelled": "the run was cancelled before an action was certified",
    "memory": "there was not enough memory for it. A shorter prompt or answer needs less",
    "interrupted": "the run was cut off before its verdict; it may be tried again",
    "finite": "the action or an output is not finite",
    "limits": "the action is over the limits",
    "exact_zero": "the zero action, through the ports, is not the same as no ports",
    "permutation": "the scores depend on the order of the candidates",
    "top1": "the target does not score highest",
    "margin": "the target does not lead the next candidate by enough",
    "effect_peak": "the action does not help the target clearly more than every rival",
    "emits": "greedy decoding does not give the target, and then end it, by a clear lead",
    "obeys": "the model's own reply does not keep the rule by a clear lead at every step",
    "push": "the model would have to be pushed too far from what it is saying",
}


def coarseness(largest_logit: float, protocol: Protocol) -> str | None:
    """Why a miss may be BF16's doing. It has 8 significant bits, however large a number is."""
    step = math.ldexp(1, math.frexp(largest_logit)[1] - 8)
    if step < max(COARSE_STEP, 2 * protocol.gates.margin):
        return None
    return (
        f"BF16 is too coarse for this model: its logits reach {largest_logit:.0f}, where BF16 "
        f"moves in steps of {step:g}, and the margin is {protocol.gates.margin:g}"
    )


def describe(
    verdict: Verdict, terms: Terms, action: Action | None, certificate: Certificate | None
) -> str | None:
    if verdict.reason is None:
        return None
    if terms.rule and verdict.reason == "unsteered":
        return "no steering was needed: the model's own reply keeps the rule"
    if terms.protocol.custom and verdict.reason == "unsteered":
        return "no steering was needed: the model already meets the Utility's conditions"
    sentence = SENTENCES.get(verdict.reason, verdict.reason)
    if verdict.reason.startswith(CUSTOM):
        sentence = f"the condition {verdict.reason} does not hold"
    if action and verdict.reason == "limits":
        tokens = terms.obey.counted(certificate.tokens) if terms.obey and certificate else 0
        exceeded = terms.protocol.limits.exceeded_by(action, tokens, terms.protocol.positions)
        return f"{sentence}: {'; '.join(exceeded)}"
    if certificate and verdict.reason in certificate.gates:
        precisions = [precision.upper() for precision in certificate.misses(verdict.reason)]
        return f"{sentence} ({' and '.join(precisions)})"
    return sentence
