"""Explaining a certified action: which of its writes and which of the model's updates it needs."""

from typing import Any, ClassVar

import msgspec

from replaycert.abi.abi import Layers
from replaycert.abi.action import Action
from replaycert.certs.protocol import Protocol, Tier
from replaycert.certs.study import StudyVerdict
from replaycert.protocols.lifecycle.steps import Ask, Procedure, StepPlan, StudyState, TableAsk
from replaycert.protocols.lifecycle.study_trial import StudyTrial
from replaycert.protocols.methods.attribution import (
    Controls,
    Depth,
    Rule,
    Updates,
    downstream,
    groups,
    named,
    weigh,
)
from replaycert.protocols.methods.statistics import median
from replaycert.wire.encoding import Record, decode
from replaycert.wire.v1 import PHASES, PORTS, Count, Id

AS_CHEAP = 1.5
"""Another target is as cheap if it needs no more than this many times the energy."""
REASONS = {
    "no_effect": "the action does not improve the target's lead, so there is nothing to explain",
    "rejected": "the gain needs no new computation downstream",
    "narrowed": "downstream computation is needed, but much of the gain comes without it",
    "supported": "the gain needs new computation downstream",
    "as_cheap": "another target is as cheap, so the certificate says little about mechanism",
}


class Vary(TableAsk, frozen=True):
    """The target's narrowest lead: bare, steered, without each write, and under each control."""

    controls: int

    @property
    def shape(self) -> tuple[int, int]:
        return 1, 2 + PHASES * PORTS + self.controls


class FreezeUpdates(TableAsk, frozen=True):
    """The same when steered, with each set of updates frozen."""

    frozen: tuple[Updates, ...]

    @property
    def shape(self) -> tuple[int, int]:
        return 1, len(self.frozen)


class Reached(Record, frozen=True):
    action: bytes
    """The last that the search proposed, or the zero action."""
    tried: StudyTrial


REACHED = msgspec.msgpack.Decoder(Reached)


class Reach(Ask, frozen=True):
    """Search for a cell's least energy."""

    measures: ClassVar[bool] = True
    cell: int

    def read(self, found: bytes) -> Any:
        return decode(found, REACHED)


class ExplainPlan(StepPlan, frozen=True, kw_only=True, tag="explain"):
    """Its first cell is the run's. The others have the same prompt and another target."""

    run_id: Id
    action: bytes
    protocol: Protocol
    layers: Layers
    depth: Depth
    controls: Controls
    rule: Rule
    seed: Count

    def __post_init__(self) -> None:
        if not 0 <= self.layers[0] < self.depth:
            raise ValueError("the port layers do not fit the model")

    @property
    def needs(self) -> str:
        return "only whole evidence, since it describes and does not judge"

    @property
    def search(self) -> Protocol:
        """A user's own finder cannot be named, and one search must serve every target alike."""
        short = Tier("short-solve", 32)
        return self.protocol.extend(tiers=[short], accept_unsteered=True).for_least_energy()

    def procedure(self, state: StudyState) -> Procedure:
        figures, sets = state.figures, groups(downstream(self.layers[0], self.depth))
        asks = [Vary(self.controls), FreezeUpdates(tuple(sets.values()))]
        [varied], [still] = yield from state.gather("Ablating and freezing", asks)
        bare, steered, frozen = float(varied[0]), float(varied[1]), named(sets, still.tolist())
        ablated, random = varied[2 : -self.controls], float(varied[-self.controls :].mean())
        rivals = {"direct": frozen["everything"], "random": random}
        lost = (steered - ablated) / (steered - bare) if steered > bare else 0 * ablated
        figures |= weigh(bare, steered, rivals, self.rule) | {
            "run_id": self.run_id,
            "leads": {"bare": bare, "steered": steered, **rivals},
            "frozen": frozen,
            "write_shares": lost.reshape(PHASES, PORTS).tolist(),
            "energy": Action.from_blob(self.action).energy,
        }
        found = yield from state.gather("Other targets", list(map(Reach, range(self.cells))))
        own, *others = figures["least_energies"] = list(map(self._energy, found))
        steered_others = [energy for energy in others if energy]
        least = min(filter(None, (own, figures["energy"])), default=0.0)
        figures["others_median_energy"] = median(steered_others)
        figures["as_cheap"] = sum(energy <= AS_CHEAP * least for energy in steered_others)
        return StudyVerdict(
            "pass", (figures["verdict"], *(["as_cheap"] if figures["as_cheap"] else []))
        )

    def _energy(self, reached: Reached) -> float | None:
        action = Action.from_blob(reached.action)
        certificate = reached.tried.certificate(self.search, None if action.is_zero else action)
        return action.energy if certificate.passed else None
