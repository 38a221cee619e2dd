"""The reason of a verdict, as a sentence for its user."""

from replaycert.abi.action import Action
from replaycert.certs.entries import Verdict
from replaycert.certs.gates import GATES, Certificate
from replaycert.certs.terms import Terms

SENTENCES = {
    "unsteered": "no steering was needed: the model already gives the target",
    "exhausted": "no tier found an action that passes, which does not show that none exists",
    "deadline": "the deadline passed before an action was certified",
    "cancelled": "the run was cancelled before an action was certified",
    "interrupted": "the run was cut off before its verdict; it may be tried again",
    "finite": "the action or an output is not finite",
    "limits": "the action is over the limits",
    "exact_zero": "the zero action, through the ports, is not the same as no ports",
    "permutation": "the scores depend on the order of the candidates",
    "top1": "the target does not score highest",
    "margin": "the target does not lead the next candidate by enough",
    "effect_peak": "the action does not help the target clearly more than every rival",
    "emits": "greedy decoding does not give the target, and then end it, by a clear lead",
}


def describe(
    verdict: Verdict, terms: Terms, action: Action | None, certificate: Certificate | None
) -> str | None:
    if verdict.reason is None:
        return None
    sentence = SENTENCES.get(verdict.reason, verdict.reason)
    if action and verdict.reason == "limits":
        return f"{sentence}: {'; '.join(terms.protocol.limits.exceeded_by(action))}"
    if certificate and verdict.reason in GATES:
        precisions = [precision.upper() for precision in certificate.misses(verdict.reason)]
        return f"{sentence} ({' and '.join(precisions)})"
    return sentence
