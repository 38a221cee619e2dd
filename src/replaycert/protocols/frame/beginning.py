"""What a study began on, as the log has it. A study that is continued goes on with the same."""

from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from replaycert.audit.store import DATABASE, Store
from replaycert.certs.terms import Environment, ModelIdentity
from replaycert.errors import BadInput, ReplayCertError
from replaycert.protocols.frame import folder
from replaycert.protocols.frame.sealed_study import SealedStudy
from replaycert.verify.study_kind import Plan


class Beginning(NamedTuple):
    out: Path
    """The study's folder."""
    plan: Plan
    model: ModelIdentity | None
    environment: Environment | None
    """Those of its first run or step, if it has one."""

    @classmethod
    def of(cls, study: SealedStudy[Plan], out: Path) -> "Beginning":
        first = study.first_measured()
        if first is None:
            return cls(out, study.plan, None, None)
        return cls(out, study.plan, first.model, first.environment)

    @property
    def revision(self) -> str | None:
        return self.model.revision if self.model else self.plan.revision

    def require_same(self, found: ModelIdentity) -> None:
        """Evidence from another model would make the study Invalid for good."""
        differences = self.model.differences(found) if self.model else []
        if differences:
            raise BadInput(
                f"the model has changed since the {self.plan.noun} in {self.out} began: "
                f"{'; '.join(differences)}. Restore it, or name another folder for the results"
            )


def beginnings(store: Path, folders: list[Path]) -> list[Beginning]:
    """Of the studies in these folders. What is wrong with any other is said when it is opened."""
    found: list[Beginning] = []
    claimed = [out for out in folders if (out / folder.POINTER).exists()]
    if not claimed or not (store / DATABASE).exists():
        return found
    with suppress(ReplayCertError), closing(Store(store)) as opened:
        for out in claimed:
            with suppress(ReplayCertError):
                study = SealedStudy[Plan](opened, folder.read_pointer(out).study_id)
                found.append(Beginning.of(study, out))
    return found
