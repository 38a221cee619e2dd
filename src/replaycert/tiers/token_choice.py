"""Which tokens a finder is to make lead at each step of a reply."""

from replaycert.certs.protocol import Precision
from replaycert.engine.leads import lead_of
from replaycert.engine.rows import Floats
from replaycert.engine.state import State
from replaycert.model.masks.cursor import Cursor
from replaycert.model.masks.spellings import Mask
from replaycert.rules.cuts import Cuts, Fork, can_cut
from replaycert.tiers.likeliest_choice import likeliest_choice, respellings
from replaycert.wire.v1 import Ids

UNCUT_TRIES = 32
"""Among so many of the best allowed tokens, one is sought that cuts nothing."""
RESPELLING_TIER = 3
"""From this tier on, a string of `one_of` may begin with any token that is a beginning of it."""


class TokenChoice:
    def __init__(self, state: State, cursor: Cursor, precision: Precision, tier: int) -> None:
        self.plan: Ids = ()
        """The string of any `one_of` that is aimed at, with its end token."""
        self._cursor, self._ends = cursor, cursor.grammar.spellings.ends
        self._own: dict[Ids, int] = {}
        """After each beginning of a reply, the model's best token when that step had no write."""
        self._by_first_token: dict[int, Ids] = {}
        if cursor.grammar.rule.one_of is not None:
            self.plan = likeliest_choice(state, cursor.grammar, precision)
            if tier >= RESPELLING_TIER:
                self._by_first_token = respellings(cursor.grammar, self.plan)

    def tokens_to_lead(self, logits: Floats, is_written: bool) -> Mask:
        if self._by_first_token and not self._cursor.ids:
            wanted = self._cursor.grammar.spellings.mask_of(list(self._by_first_token))
            self.plan = self._by_first_token[lead_of(logits, wanted).allowed]
            return wanted
        if not self.plan:
            return self._free_choice(logits, is_written)
        grammar, [token] = self._cursor.grammar, self.plan[len(self._cursor.ids) :][:1]
        if token in self._ends:
            return self._cursor.allowed() & grammar.spellings.mask_of(grammar.bare_enders)
        return grammar.spellings.mask_of([token])

    def _free_choice(self, logits: Floats, is_written: bool) -> Mask:
        cursor, grammar = self._cursor, self._cursor.grammar
        allowed, best, forced = cursor.allowed(), int(logits.argmax()), cursor.forced_token()
        if forced is not None and (is_written or not allowed[best]):
            return grammar.spellings.mask_of([forced])  # and not its text letter by letter
        if can_cut(grammar.rule):
            if not is_written:
                self._own[tuple(cursor.ids)] = best
            return self._without_cuts(logits, self._without_padding(allowed))
        enders = cursor.enders()
        ends_by_itself = not is_written and allowed[best] and enders[best]
        return allowed if ends_by_itself else allowed & ~enders  # silence would keep any `never`

    def _without_padding(self, allowed: Mask) -> Mask:
        """JSON is not steered from white space to more of it, which would only use up its room."""
        cursor, blanks = self._cursor, self._cursor.grammar.spellings.blanks
        own = self._own.get(tuple(cursor.ids))
        if cursor.grammar.rule.json_schema is None or own is None or allowed[own] or blanks[own]:
            return allowed
        others = allowed & ~blanks
        return others if cursor.ids and blanks[cursor.ids[-1]] and others.any() else allowed

    def _without_cuts(self, logits: Floats, allowed: Mask) -> Mask:
        """Less the best tokens that would cut a value or reach a dead end, if another is near."""
        own = self._own.get(tuple(self._cursor.ids))
        wanted = allowed.copy()
        for _ in range(min(UNCUT_TRIES, int(allowed.sum()))):
            token = lead_of(logits, wanted).allowed
            cuts = own is not None and self._cuts(token, own)
            if not (cuts or self._cursor.leads_to_a_dead_end(token)):
                return wanted
            wanted[token] = False
        return allowed

    def _cuts(self, token: int, own: int) -> bool:
        grammar, ends = self._cursor.grammar, self._ends
        ours, its = (b"" if each in ends else grammar.spellings.of[each] for each in (token, own))
        go_alike = ours and its and (ours.startswith(its) or its.startswith(ours))
        if token == own or go_alike:
            return False
        fork = Fork.of(self._cursor.said(), its, ours, grammar.joiner)
        return Cuts(grammar.rule).at(fork) is not None
