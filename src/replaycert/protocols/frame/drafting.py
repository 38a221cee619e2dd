"""Drafting a study: its inputs are checked against the model before anything is sealed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import msgspec

from replaycert.abi.action import Action
from replaycert.certs.cell import Cell
from replaycert.certs.custom_utility import attach_code, custom_utilities
from replaycert.certs.protocol import Protocol
from replaycert.certs.terms import Subject
from replaycert.errors import BadInput
from replaycert.verify.study_kind import Plan

if TYPE_CHECKING:
    from replaycert.engine.probe import Finder
    from replaycert.model.source import BaseSource

P = TypeVar("P", bound=Plan)


@dataclass(frozen=True)
class Draft(Generic[P]):
    """What a command would seal."""

    plan: P
    splits: Sequence[Sequence[Cell]]
    file: str
    """What the cells came from."""
    skipped: Sequence[tuple[int, str]] = ()
    extras: Sequence[Mapping[str, Any]] = ()
    """For each cell, the fields of its row that go only into the results."""


class UnloadedModel:
    """A model's config and tokenizer. Through it, a study's own drafting imports no torch."""

    def __init__(self, source: "BaseSource") -> None:
        self.source = source
        self.name = source.name
        self.depth: int = source.config.num_hidden_layers

    def subject(self, cell: Cell) -> Subject:
        """Refuses a cell that this model cannot take."""
        from replaycert.runtime.requests import make_subject

        return make_subject(self.source, cell)

    def require_steerable(self, protocol: Protocol, cell: Cell) -> None:
        """Refuse a cell that this model, or the protocol's positions, cannot take."""
        self.subject(cell).token_written_under(protocol)

    def require_runnable(
        self,
        cell: Cell,
        protocol: Protocol,
        *,
        finders: "Sequence[Finder | str] | None" = None,
        action: Action | None = None,
        first_proposal: Action | None = None,
    ) -> None:
        from replaycert.runtime.requests import make_request

        subject = self.subject(cell)
        make_request(
            self.source,
            subject,
            protocol,
            finders=finders,
            action=action,
            first_proposal=first_proposal,
        )


MakeDraft = Callable[[UnloadedModel], Draft[P]]


def require_blocks(layers: Sequence[int], depth: int, whose: str) -> None:
    if not all(0 <= layer < depth for layer in layers):
        raise BadInput(f"this model's blocks are 0 to {depth - 1}, and {whose} are {list(layers)}")


def parse_plan(plan_type: type[P], **settings: Any) -> P:
    """A plan from a user's settings."""
    try:
        plan = msgspec.convert(msgspec.to_builtins(settings), plan_type)
    except (msgspec.ValidationError, TypeError) as error:
        raise BadInput(f"not a plan: {error}") from error
    attach_code(plan, custom_utilities(list(settings.values())))
    return plan
