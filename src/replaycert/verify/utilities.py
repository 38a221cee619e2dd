"""Users' own Utilities in a log: each is derived again if its class is given, and else is listed.

A log chooses among the classes that the caller gave, by name. It can never bring in any code.
"""

import inspect
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from replaycert.certs.custom_conditions import are_derived
from replaycert.certs.custom_utility import CustomUtility
from replaycert.certs.gates import Replay
from replaycert.certs.protocol import CUSTOM, Protocol
from replaycert.certs.summary import TrialSummary
from replaycert.certs.terms import Terms
from replaycert.certs.utility import Utility
from replaycert.errors import BadInput, EvidenceError
from replaycert.verify.report import UtilityFound

GivenUtility = type[Utility] | Utility
MOST_NAMED = 32


@dataclass
class _Seen:
    is_given: bool
    derived: dict[str, None] = field(default_factory=dict)
    stated: dict[str, None] = field(default_factory=dict)


class LoggedUtilities:
    def __init__(self, given: Sequence[GivenUtility] = ()) -> None:
        for each in given:
            if not issubclass(each if isinstance(each, type) else type(each), Utility):
                raise BadInput(f"{each!r} is not a subclass of `Utility`, nor an instance of one")
            if not isinstance(getattr(each, "name", None), str):
                raise BadInput(f"{each!r} has no `name` to find in the log. Give an instance")
        self._given = given
        self._seen: dict[CustomUtility, _Seen] = {}

    def see_protocol(self, protocol: Protocol | None, adds_select: bool = False) -> None:
        """Attach the code, if that was given."""
        logged = protocol.custom if protocol else None
        if logged is None:
            return
        named = [each for each in self._given if CUSTOM + each.name == logged.name]
        self._seen.setdefault(logged, _Seen(is_given=bool(named)))
        if not named:
            return
        described = [_described(each, logged) for each in named]
        for each in described:
            has_gates = each.extends == logged.extends or (
                adds_select and logged.extends == "select"
            )
            if has_gates and each.parameters == logged.parameters:
                logged.attach(each.code)
                return
        detail = f"the log has the Utility {_spell(logged)}, and not {_spell(described[0])}"
        raise EvidenceError("conditions", detail)

    def see_trial(self, terms: Terms, *replays: Replay) -> None:
        logged = terms.protocol.custom
        if logged is None:
            return
        seen = self._seen.setdefault(logged, _Seen(is_given=False))
        names = dict.fromkeys(each.name for replay in replays for each in replay.conditions)
        if not logged.has_code:
            seen.stated |= names
            return
        try:
            is_same = are_derived(terms.protocol, terms.shape, *replays)
        except BadInput as error:
            raise EvidenceError("conditions", f"on the logged scores, {error}") from error
        if not is_same:
            detail = (
                f"the Utility {logged} does not give the logged conditions from their scores. "
                "Give it as it was in that run, and as an instance if `__init__` took an array"
            )
            raise EvidenceError("conditions", detail)
        seen.derived |= names

    def see_summaries(self, terms: Terms, trials: Iterable[TrialSummary]) -> None:
        """Of a run whose scores are withheld."""
        if terms.protocol.custom:
            gates = (gate for trial in trials for gate in (*trial.fp32, *trial.bf16))
            own = dict.fromkeys(gate for gate in gates if gate.startswith(CUSTOM))
            self._seen[terms.protocol.custom].stated |= own

    @property
    def found(self) -> tuple[UtilityFound, ...]:
        return tuple(
            UtilityFound(logged, tuple(seen.derived), tuple(seen.stated))
            for logged, seen in self._seen.items()
        )

    def not_checked(self) -> list[str]:
        sentences = []
        for logged, seen in self._seen.items():
            if seen.stated:
                names, more = list(seen.stated)[:MOST_NAMED], len(seen.stated) - MOST_NAMED
                listed = ", ".join(names) + (f" and {more:,} more" if more > 0 else "")
                why = "where their scores are withheld" if seen.is_given else "(--utility)"
                sentences.append(
                    f"the conditions {listed} of the Utility {logged}, and what rests on them. "
                    f"They are as the writer states them {why}"
                )
        return sentences


def _described(given: GivenUtility, logged: CustomUtility) -> CustomUtility:
    """A class is made with those of the logged parameters that its `__init__` takes."""
    if isinstance(given, type):
        try:
            takes, parameters = inspect.signature(given).parameters, json.loads(logged.parameters)
            given = given(**{name: parameters[name] for name in takes if name in parameters})
        except Exception as error:
            detail = f"the class cannot be made as the Utility {logged}: {error}. Give an instance"
            raise EvidenceError("conditions", detail) from error
    described = given.describe()
    if not isinstance(described, CustomUtility):
        raise BadInput(f"the Utility {described} is shipped, and need not be given")
    return described


def _spell(utility: CustomUtility) -> str:
    return f"{utility} on {utility.extends}" if utility.extends else str(utility)
