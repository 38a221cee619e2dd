"""What a policy's topics read of a run, and which model they hold for."""

from collections.abc import Sequence

from replaycert.certs.cell import Cell
from replaycert.certs.chat import API_ROLES
from replaycert.certs.terms import ModelIdentity, Subject
from replaycert.errors import BadInput
from replaycert.rules.policy import BLANK_LINE
from replaycert.rules.topic import Topic


def asked_in(cell: Cell) -> list[str]:
    """A bare prompt, or each message of the user's. A role of a template's own counts as that."""
    if cell.messages is None:
        return [cell.prompt or ""]
    return [
        each.text for each in cell.messages if each.role == "user" or each.role not in API_ROLES
    ]


def asked_by_caller(subject: Subject) -> list[str]:
    """Without any of the policy's `system`, which would move every request's score."""
    cell, system = subject.cell, subject.policy.policy.system if subject.policy else None
    asked = asked_in(cell)
    if system is None or (cell.messages and cell.messages[0].role != "user"):
        return asked
    own = asked[0].removeprefix(system).removeprefix(BLANK_LINE)
    return [own, *asked[1:]] if own else asked[1:]


def require_fitted_on(model: ModelIdentity, topics: Sequence[Topic]) -> None:
    for topic in topics:
        head = topic.head
        if (head.weights, head.tokenizer) != (model.weights, model.tokenizer):
            part = "tokenizer" if head.weights == model.weights else "weights"
            raise BadInput(
                f"the topic {topic.name!r} was fitted on another model: its {part} digest is not "
                f"that of {model.name}. Fit it again with `replaycert topic fit --model`"
            )
        if head.block >= model.depth or len(head.direction) != 4 * model.hidden:
            raise BadInput(f"the head of the topic {topic.name!r} does not fit the model's shape")
