"""ReplayCert: steer a frozen language model, and admit the write only after replay proves it.

The names in `__all__` are the public API. Each is imported on first use, so that importing the
package is quick and brings no torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from replaycert.abi.action import Action as Action
    from replaycert.abi.vector import Vector as Vector
    from replaycert.certs.cell import Cell as Cell
    from replaycert.certs.gates import Certificate as Certificate
    from replaycert.certs.outcome import Outcome as Outcome
    from replaycert.certs.outcome import Piece as Piece
    from replaycert.certs.protocol import Protocol as Protocol
    from replaycert.certs.sampling import Sampling as Sampling
    from replaycert.certs.stream import Stream as Stream
    from replaycert.client.client import Client as Client
    from replaycert.engine.probe import Probe as Probe
    from replaycert.engine.probe import Search as Search
    from replaycert.errors import BadInput as BadInput
    from replaycert.errors import EvidenceError as EvidenceError
    from replaycert.errors import ReplayCertError as ReplayCertError
    from replaycert.errors import StoreError as StoreError
    from replaycert.errors import Unavailable as Unavailable
    from replaycert.formats.action_file import load_action as load_action
    from replaycert.formats.action_file import save_action as save_action
    from replaycert.formats.cells.reading import read_cells as read_cells
    from replaycert.formats.protocol_file import load_protocol as load_protocol
    from replaycert.protocols.check.generation import generate as generate
    from replaycert.protocols.check.intervention_file import load_intervention as load_intervention
    from replaycert.protocols.check.intervention_file import save_intervention as save_intervention
    from replaycert.protocols.check.plan import Standard as Standard
    from replaycert.protocols.check.study import check as check
    from replaycert.protocols.check.study import fit as fit
    from replaycert.protocols.cohort.plan import Criteria as Criteria
    from replaycert.protocols.cohort.study import Cohort as Cohort
    from replaycert.protocols.cohort.study import report_cohort as report_cohort
    from replaycert.protocols.cohort.summary import Summary as Summary
    from replaycert.protocols.explain.study import explain as explain
    from replaycert.protocols.flip.study import study_flip as study_flip
    from replaycert.protocols.frame.report import StudyReport as StudyReport
    from replaycert.protocols.offset.study import study_offset as study_offset
    from replaycert.protocols.p3c.study import P3C as P3C
    from replaycert.protocols.verification import verify_log as verify_log
    from replaycert.protocols.verification import verify_receipt as verify_receipt
    from replaycert.rules.rule import Rule as Rule
    from replaycert.runtime.activations import Activations as Activations
    from replaycert.runtime.job import Job as Job
    from replaycert.runtime.runtime import Runtime as Runtime

_HOMES = {
    "Action": "abi.action",
    "Activations": "runtime.activations",
    "BadInput": "errors",
    "Cell": "certs.cell",
    "Certificate": "certs.gates",
    "Client": "client.client",
    "Cohort": "protocols.cohort.study",
    "Criteria": "protocols.cohort.plan",
    "EvidenceError": "errors",
    "Job": "runtime.job",
    "Outcome": "certs.outcome",
    "P3C": "protocols.p3c.study",
    "Piece": "certs.outcome",
    "Probe": "engine.probe",
    "Protocol": "certs.protocol",
    "ReplayCertError": "errors",
    "Rule": "rules.rule",
    "Runtime": "runtime.runtime",
    "Sampling": "certs.sampling",
    "Search": "engine.probe",
    "Standard": "protocols.check.plan",
    "StoreError": "errors",
    "Stream": "certs.stream",
    "StudyReport": "protocols.frame.report",
    "Summary": "protocols.cohort.summary",
    "Unavailable": "errors",
    "Vector": "abi.vector",
    "check": "protocols.check.study",
    "explain": "protocols.explain.study",
    "fit": "protocols.check.study",
    "generate": "protocols.check.generation",
    "load_action": "formats.action_file",
    "load_intervention": "protocols.check.intervention_file",
    "load_protocol": "formats.protocol_file",
    "read_cells": "formats.cells.reading",
    "report_cohort": "protocols.cohort.study",
    "save_action": "formats.action_file",
    "save_intervention": "protocols.check.intervention_file",
    "study_flip": "protocols.flip.study",
    "study_offset": "protocols.offset.study",
    "verify_log": "protocols.verification",
    "verify_receipt": "protocols.verification",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
