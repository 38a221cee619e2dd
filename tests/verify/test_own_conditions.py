"""A forged log cannot pass a user's conditions by leaving them out or by misstating them."""

import pytest
from msgspec.structs import replace

from replaycert import EvidenceError, verify_log
from replaycert.audit.batch import Batch
from replaycert.audit.commit import FinalReplay, derive_commit
from replaycert.audit.run_audit import RunAudit
from replaycert.certs.gates import LeastLead
from replaycert.certs.protocol import DEFAULT
from replaycert.certs.summary import summarise
from replaycert.verify.stated import RedactedRun
from tests import records
from tests.own_utilities import Band
from tests.verify.forging import decision, forge, refusals, start

TERMS = replace(records.TERMS, protocol=DEFAULT.extend(utility=Band))
ENOUGH = LeastLead("custom:enough", 1.0, 0.5)
NOT_TOO_MUCH = LeastLead("custom:not too much", 0.5, 0.0)
HONEST = ENOUGH, NOT_TOO_MUCH


def events(fp32, bf16, terms=TERMS, scores=(-1.0, -2.0)):
    half = replace(records.FP32, scores=scores, reordered=scores, conditions=fp32)
    trial = records.trial(terms=terms, fp32=half, scores=scores, conditions=bf16)
    return records.restored(terms), records.opened(1, terms), trial


def certified(fp32, bf16, terms=TERMS):
    return start(terms), decision(*events(fp32, bf16, terms), terms=terms)


@pytest.mark.parametrize(
    "makers",
    [
        certified((), ()),
        certified(HONEST, (ENOUGH,)),
        certified((ENOUGH, ENOUGH), (ENOUGH, ENOUGH)),
        certified(HONEST, (replace(ENOUGH, lead=0.4), NOT_TOO_MUCH)),
        certified(HONEST, HONEST, records.TERMS),
    ],
)
def test_both_verifiers_refuse_it_with_no_class(makers, tmp_path):
    assert refusals(tmp_path, *makers) == {"verdict"}


def test_only_the_class_shows_a_lead_that_was_invented(tmp_path):
    invented = (replace(ENOUGH, lead=1.01), NOT_TOO_MUCH)
    key = forge(tmp_path / "honest", *certified(HONEST, HONEST))
    forge(tmp_path / "false", *certified(invented, invented))
    assert verify_log(tmp_path / "honest", key=key, utilities=[Band]).runs == {"certified": 1}
    assert verify_log(tmp_path / "false", key=key).utilities[0].not_checked
    with pytest.raises(EvidenceError, match="entry 1 fails `conditions`"):
        verify_log(tmp_path / "false", key=key, utilities=[Band])


def test_a_redacted_witness_must_state_some_conditions():
    trial = events(HONEST, HONEST)[-1]
    honest = summarise(TERMS, trial, records.ACTION)
    ours = dict.fromkeys(("finite", "limits", "exact_zero"), True)
    RedactedRun(TERMS).see(decision(trials=(honest,))(Batch()))
    with pytest.raises(EvidenceError, match="does not agree with the gates"):
        RedactedRun(TERMS).see(decision(trials=(replace(honest, fp32=ours, bf16=ours),))(Batch()))


@pytest.mark.parametrize("release", [{}, {"text": "", "continuation_ids": (1,)}])
def test_nothing_is_released_for_a_target_that_lost(release):
    audit = RunAudit(TERMS, TERMS.binding, records.SUBJECT)
    *begun, trial = events(HONEST, HONEST, scores=(-2.0, -1.0))
    for event in begun:
        audit.see(event)
    audit.see(trial, records.ACTION)
    fp32, bf16 = (replace(h, unsteered=(), conditions=()) for h in (trial.fp32, trial.bf16))
    final = replace(trial, source="final", fp32=fp32, bf16=bf16)
    with pytest.raises(EvidenceError, match="`release`"):
        derive_commit(
            audit.certified,
            records.SUBJECT,
            FinalReplay(final, replace(records.RELEASE, **release)),
        )
