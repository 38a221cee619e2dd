"""Utilities as a user would write them."""

from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from replaycert import Condition, Emit, Select, Utility


@dataclass(frozen=True)
class Band(Utility):
    name = "band"
    least: float = 0.5
    most: float = 1.5

    def conditions(self, observed):
        lead = observed.scores[observed.target] - observed.scores[observed.rivals].max()
        yield Condition("enough", lead, self.least)
        yield Condition("not too much", self.most - lead)


class Likely(Select):
    name = "likely"
    chance = 0.6

    def conditions(self, observed):
        yield Condition("chance", softmax(observed.scores)[observed.target], self.chance)


class InOrder(Emit):
    name = "in-order"

    def conditions(self, observed):
        yield from super().conditions(observed)
        ranked = sorted(observed.rivals, key=lambda rival: observed.unsteered[rival])
        yield Condition("order", np.diff(observed.scores[ranked]))


def yielding(*conditions, name="given"):
    return type("Given", (Utility,), {"name": name, "conditions": lambda *_: iter(conditions)})
