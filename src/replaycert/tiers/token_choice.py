"""Which tokens a finder is to make lead at each step of a reply."""

from collections.abc import Collection

import numpy as np

from replaycert.certs.obey import Obey
from replaycert.engine.leads import Lead, best_of, lead_of, unbanned
from replaycert.engine.likeliest_choice import likeliest_choice, respellings
from replaycert.engine.logits_without_write import LogitsWithoutWrite
from replaycert.engine.rows import Floats
from replaycert.engine.substitution import Substitution
from replaycert.engine.token_sequence import TokenSequence
from replaycert.model.masks.matcher import ReplyMatcher
from replaycert.model.masks.token_bytes import Mask
from replaycert.rules.call_cuts import cuts_of
from replaycert.rules.cuts import GLUED_WORDS, Fork, can_cut
from replaycert.wire.v1 import Ids

UNCUT_TRIES = 32
"""Among so many of the best allowed tokens, one is sought that cuts nothing."""
RESPELLING_TIER = 3
"""From this tier on, a string of `one_of` may begin with any token that is a beginning of it."""


class TokenChoice:
    def __init__(
        self,
        sequence: TokenSequence,
        matcher: ReplyMatcher,
        obey: Obey,
        tier: int,
        is_planned: bool,
    ) -> None:
        self.plan: Ids = ()
        """The string of any `one_of` that is aimed at, with its end token."""
        self._matcher, self._eos_ids = matcher, matcher.grammar.token_bytes.eos_ids
        self._own: dict[Ids, int] = {}
        """After each beginning of a reply, the model's best token when that step had no write."""
        self._aims: dict[Ids, int] = {}
        """After each, the one token to steer to, as it was chosen then."""
        self._sampler = sequence.state.sampler
        self._aims_at_one = tier == 1 or matcher.grammar.banned or not self._sampler.is_greedy
        self._obey = obey
        self.unwritten = LogitsWithoutWrite(sequence, matcher)
        self._substitution = Substitution(matcher, self.unwritten, matcher.grammar.rule.most_push)
        self._by_first_token: dict[int, Ids] = {}
        if is_planned:
            self.plan = likeliest_choice(sequence.state, matcher.grammar, sequence.precision)
            if tier >= RESPELLING_TIER:
                self._by_first_token = respellings(matcher.grammar, self.plan)

    def lead(self, logits: Floats, is_written: bool) -> tuple[Lead, Mask]:
        """At the next step: that of the tokens which are to lead, and those tokens."""
        matcher, step = self._matcher, len(self._matcher.ids)
        scores = self._sampler.scores(matcher, step, logits, is_written)
        if not is_written:
            self.unwritten.note(step, logits)
        wanted = self._tokens_to_lead(scores, is_written)
        if not is_written and np.count_nonzero(wanted) == 1:  # as it will stand once it is written
            scores = self._sampler.scores(matcher, step, logits, is_written=True)
        return lead_of(scores, wanted), wanted

    def _tokens_to_lead(self, logits: Floats, is_written: bool) -> Mask:
        if self._by_first_token and not self._matcher.ids:
            wanted = self._matcher.grammar.token_bytes.mask_of(list(self._by_first_token))
            self.plan = self._by_first_token[lead_of(logits, wanted).allowed]
            return wanted
        if not self.plan:
            return self._free_choice(logits, is_written)
        grammar, [token] = self._matcher.grammar, self.plan[len(self._matcher.ids) :][:1]
        if token in self._eos_ids:
            return self._matcher.allowed() & grammar.token_bytes.mask_of(grammar.bare_enders)
        return grammar.token_bytes.mask_of([token])

    def back_up(self, logits: Floats, floor: int, written: Collection[int]) -> int:
        """As the executor does, from a step with no write. Returns the step to go on from."""
        matcher, step = self._matcher, len(self._matcher.ids)
        if matcher.grammar.banned is None or self.plan:
            return step
        self.unwritten.note(step, logits)
        start = self._substitution.back_up(step, floor, written)
        substitute = self._substitution.choose(start).token
        if start < step and substitute is not None:
            self._aims[tuple(matcher.ids[:start])] = substitute
        return start

    def _free_choice(self, logits: Floats, is_written: bool) -> Mask:
        matcher, mask_of = self._matcher, self._matcher.grammar.token_bytes.mask_of
        said, best, forced = tuple(matcher.ids), int(logits.argmax()), matcher.forced_token()
        if forced is not None and (is_written or not matcher.allowed()[best]):
            return mask_of([forced])  # and not its text letter by letter
        if is_written and self._aims_at_one and said in self._aims:
            return mask_of([self._aims[said]])
        allowed = unbanned(logits, matcher, len(said), self._obey.margin)
        if is_written:
            return self._fitting(logits, allowed)
        self._own[said] = best
        wanted = self._fitting(logits, allowed)
        self._aims[said] = self._aim(logits, wanted)
        is_clear = self._obey.is_clear(lead_of(logits, allowed).size)
        if is_clear or not self._aims_at_one:
            return allowed if is_clear else wanted
        return mask_of([self._aims[said]])

    def _aim(self, logits: Floats, wanted: Mask) -> int:
        step = len(self._matcher.ids)
        is_banned = self._matcher.is_banned(step, self._substitution.own(step))
        substitute = self._substitution.choose(step).token if is_banned else None
        return best_of(logits, wanted) if substitute is None else substitute

    def _fitting(self, logits: Floats, allowed: Mask) -> Mask:
        """Less what the run audit would refuse: a cut, or silence, which would keep any ban."""
        matcher = self._matcher
        if can_cut(matcher.grammar.rule) or matcher.is_in_call():
            return self._without_cuts(logits, self._without_padding(allowed))
        if matcher.grammar.rule.form:
            return allowed
        own, enders = self._own.get(tuple(matcher.ids)), matcher.enders()
        ends_by_itself = own is not None and allowed[own] and enders[own]
        return allowed if ends_by_itself else allowed & ~enders

    def _without_padding(self, allowed: Mask) -> Mask:
        """JSON is not steered from white space to more of it, which would only use up its room."""
        matcher, blanks = self._matcher, self._matcher.grammar.token_bytes.blanks
        own = self._own.get(tuple(matcher.ids))
        is_json = matcher.grammar.rule.json_schema is not None or matcher.is_in_call()
        if not is_json or own is None or allowed[own] or blanks[own]:
            return allowed
        others = allowed & ~blanks
        return others if matcher.ids and blanks[matcher.ids[-1]] and others.any() else allowed

    def _without_cuts(self, logits: Floats, allowed: Mask) -> Mask:
        """Less the best tokens that would cut a value, if another is near."""
        own = self._own.get(tuple(self._matcher.ids))
        wanted = allowed.copy()
        for _ in range(min(UNCUT_TRIES, int(allowed.sum()))):
            token = lead_of(logits, wanted).allowed
            if own is None or not self._cuts(token, own):
                return wanted
            wanted[token] = False
        return allowed

    def _cuts(self, token: int, own: int) -> bool:
        grammar, eos_ids = self._matcher.grammar, self._eos_ids
        ours, its = (
            b"" if each in eos_ids else grammar.token_bytes.of[each] for each in (token, own)
        )
        go_alike = ours and its and (ours.startswith(its) or its.startswith(ours))
        if token == own or go_alike:
            return False
        fork = Fork.of(self._matcher.said(), its, ours, grammar.form_scope)
        cuts = cuts_of(grammar.rule, grammar.calls.reader if grammar.calls else None)
        # The run abstains for glued words. To dodge that would end "The capital is" at "The".
        return fork is not None and cuts.at(fork) not in (None, GLUED_WORDS)
