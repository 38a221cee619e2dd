"""Checks on what a caller asks for. They need a model's config and tokenizer, but no weights."""

import secrets
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple

from msgspec.structs import replace

from replaycert.abi.abi import Abi
from replaycert.abi.action import Action
from replaycert.certs.cell import Cell
from replaycert.certs.entries import TokenTerms
from replaycert.certs.obey import Obey
from replaycert.certs.policy import require_kept, require_no_more
from replaycert.certs.protocol import Protocol
from replaycert.certs.terms import Subject, Terms
from replaycert.certs.utility import Utility
from replaycert.engine.probe import Finder
from replaycert.errors import BadInput, MissingUtility
from replaycert.model.source import BaseSource
from replaycert.model.text.roles import require_known_roles
from replaycert.runtime.sizing import require_room, working_bytes
from replaycert.tiers.registry import FINDERS, RULE_FINDERS
from replaycert.tiers.shrinking import shrinking
from replaycert.tiers.widening import widening

MAX_MORE_TOKENS = 4096


class CheckedRequest(NamedTuple):
    """A run that has passed every check that needs no weights."""

    subject: Subject
    protocol: Protocol
    finders: Sequence[Finder]
    action: Action | None
    first_proposal: Action | None
    commits: bool
    more: int
    """Uncertified tokens to generate after a commit."""
    working_bytes: int
    token: TokenTerms | None = None


def make_subject(
    source: BaseSource,
    cell: Cell | dict[str, Any],
    salt: bytes | None = None,
    fits_window: bool = False,
) -> Subject:
    """With `fits_window`, `max_tokens` is lowered to the room that the prompt leaves."""
    salt = salt or secrets.token_bytes(32)
    cell = Cell.parse(cell)
    if cell.sampling:
        cell = replace(cell, sampling=cell.sampling.seeded(salt))
    if cell.conversation:  # not in `Tokens.subject`, which also replays runs that had such a role
        require_known_roles(source.tokens.tokenizer, cell.conversation)
    subject = source.tokens.subject(cell, salt, today(), fits_window=fits_window)
    require_room(source, subject)
    return subject


def today() -> str:
    return datetime.now().date().isoformat()


def make_request(
    source: BaseSource,
    subject: Subject,
    protocol: Protocol,
    *,
    finders: Sequence[Finder | str] | None = None,
    action: Action | None = None,
    first_proposal: Action | None = None,
    commits: bool = False,
    more: int = 0,
) -> CheckedRequest:
    has_rule = subject.cell.rule is not None
    abi = source.abi(protocol, has_rule)
    check_more(more)
    require_kept(subject, protocol)
    if subject.policy:
        require_no_more(more)
    if has_rule:
        Obey.require_valid(protocol)
        Obey.require_no_more(more)
    else:
        Utility.kind_of(protocol).require_valid(protocol, len(subject.candidate_ids))
        _check_more_under(protocol, more)
        subject.token_written_under(protocol)
    if protocol.custom and not protocol.custom.has_code:
        raise MissingUtility(protocol.custom.name)
    if action is not None and (first_proposal is not None or finders is not None):
        raise BadInput("a supplied action is only checked; offer it as `first_proposal` to search")
    for supplied in (action, first_proposal):
        if supplied is not None:
            check_action(supplied, abi, has_rule)
    depth = source.config.num_hidden_layers
    action = action and action.for_ports(abi, depth)
    first_proposal = first_proposal and first_proposal.for_ports(abi, depth)
    if finders is not None:
        protocol = protocol.with_finders(finders)
    # A supplied action is not searched for, so a user's finder need not be at hand.
    named = [tier.finder for tier in protocol.tiers if action is None or not tier.is_custom]
    chosen = [_finder(each, has_rule) for each in finders or named]
    if not protocol.tiers[-1].is_custom:
        chosen[-1] = widening(chosen[-1])
    if protocol.shrink:
        chosen = [shrinking(finder, protocol.shrink) for finder in chosen]
    is_whole = first_proposal is not None or any(tier.is_custom for tier in protocol.tiers)
    size = working_bytes(source, subject, abi.ports, is_whole)
    return CheckedRequest(subject, protocol, chosen, action, first_proposal, commits, more, size)


def check_more(tokens: int) -> None:
    if not isinstance(tokens, int) or not 0 <= tokens <= MAX_MORE_TOKENS:
        raise BadInput(f"further text is 0 to {MAX_MORE_TOKENS} tokens, not {tokens!r}")


def check_more_after(terms: Terms, tokens: int) -> None:
    if terms.policy:
        require_no_more(tokens)
    if terms.rule:
        Obey.require_no_more(tokens)
    _check_more_under(terms.protocol, tokens)


def _check_more_under(protocol: Protocol, tokens: int) -> None:
    if tokens and protocol.shipped_utility is None:
        raise BadInput(
            f"the Utility {protocol.utility} may not release the target, so no `more` can follow "
            "it. Subclass `Select` or `Emit` for that"
        )


def check_action(action: Action, abi: Abi, has_rule: bool) -> None:
    if not isinstance(action, Action):
        raise BadInput("wrap the array in `Action`, or read the file with `load_action`")
    action.require_made_for(has_rule)
    if action.hidden != abi.hidden:
        raise BadInput(
            f"the action has the shape {list(action.values.shape)}, "
            f"and this model needs {[len(action.values), *abi.shape[1:]]}"
        )
    if not action.is_finite:
        raise BadInput("the action holds NaN or infinity")


def _finder(finder: Finder | str, has_rule: bool) -> Finder:
    if callable(finder):
        return finder
    if finder not in FINDERS:
        raise BadInput(f"no finder is named {finder!r}. The finders are {', '.join(FINDERS)}")
    if has_rule and finder not in RULE_FINDERS:
        raise BadInput(f"the finder {finder!r} takes no rule. These do: {', '.join(RULE_FINDERS)}")
    return (RULE_FINDERS if has_rule else FINDERS)[finder]
