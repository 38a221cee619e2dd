"""How large an action may be."""

import math

from msgspec import Struct

from replaycert.abi.abi import PAPER_POSITIONS, Positions, count_prompt_phases
from replaycert.abi.action import Action, write_energies
from replaycert.wire.v1 import Limit
from replaycert.wire.v3 import ENERGY_TOKENS


class Limits(Struct, frozen=True, forbid_unknown_fields=True):
    write: Limit = 0.05
    """The norm of one write."""
    prompt_energy: Limit = 0.006
    """The energy of the writes to the prompt."""
    answer_energy: Limit = 0.015
    """The energy of the writes to the answer."""
    energy: Limit = 0.021
    """The energy of the whole action."""
    cohort_energy: Limit = 0.018
    """A cohort's P99 energy. It rejects no action, and a search passes it only as a last resort."""
    reply_energy: Limit = 0.5
    """Under a rule, the energy of the whole action. It replaces the four above."""

    def energy_of_reply(self, tokens: int) -> float:
        """`reply_energy`, and in proportion for a reply of more than `ENERGY_TOKENS`."""
        return self.reply_energy * max(tokens / ENERGY_TOKENS, 1)

    def exceeded_by(
        self, action: Action, tokens: int = 0, positions: Positions = PAPER_POSITIONS
    ) -> list[str]:
        """Describe each limit that the action breaks. There is no tolerance."""
        return [
            f"{name} is {size:.10g}, over {limit:g}"
            for name, (size, limit) in self.sizes(action, tokens, positions).items()
            if not size <= limit
        ]

    def sizes(
        self, action: Action, tokens: int = 0, positions: Positions = PAPER_POSITIONS
    ) -> dict[str, tuple[float, float]]:
        """By each limit that applies: how large the action is, and how large it may be.

        Under a rule, `tokens` is the length of its reply.
        """
        energies = write_energies(action.values)
        sizes = {"write": (math.sqrt(energies.max(initial=0)), self.write)}
        if action.steps is not None:
            return sizes | {"reply_energy": (energies.sum(), self.energy_of_reply(tokens))}
        in_prompt = count_prompt_phases(positions)
        return sizes | {
            "prompt_energy": (energies[:in_prompt].sum(), self.prompt_energy),
            "answer_energy": (energies[in_prompt:].sum(), self.answer_energy),
            "energy": (energies.sum(), self.energy),
        }
