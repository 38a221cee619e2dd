"""How large an action may be."""

import math

from msgspec import Struct

from replaycert.abi.action import Action, write_energies
from replaycert.wire.v1 import Limit


class Limits(Struct, frozen=True, forbid_unknown_fields=True):
    write: Limit = 0.05
    """The norm of one write."""
    prompt_energy: Limit = 0.006
    """The energy of phase 0."""
    answer_energy: Limit = 0.015
    """The energy of phases 1 and 2 together."""
    energy: Limit = 0.021
    """The energy of the whole action."""
    cohort_energy: Limit = 0.018
    """A cohort's P99 energy. Finders stay under it, but it never rejects one action."""

    def exceeded_by(self, action: Action) -> list[str]:
        """Describe each limit that the action breaks. There is no tolerance."""
        energies = write_energies(action.values)
        sizes = {
            "write": (math.sqrt(energies.max()), self.write),
            "prompt_energy": (energies[0].sum(), self.prompt_energy),
            "answer_energy": (energies[1:].sum(), self.answer_energy),
            "energy": (energies.sum(), self.energy),
        }
        return [
            f"{name} is {size:.10g}, over {limit:g}"
            for name, (size, limit) in sizes.items()
            if not size <= limit
        ]
