"""What the probe measures under a rule: the reply that a mask would give, and each step's slack."""

import math

import numpy as np
import torch
from torch import Tensor

from replaycert.abi.action import Action, Array
from replaycert.certs.gates import Gate
from replaycert.certs.obey import Obey
from replaycert.certs.protocol import Precision
from replaycert.certs.terms import Subject
from replaycert.engine.pacing import Paced
from replaycert.engine.passes import Network
from replaycert.engine.probe import Query, Reading
from replaycert.engine.replay import best_token
from replaycert.engine.reply.cursor import Cursor
from replaycert.engine.reply.decoder import Decoder
from replaycert.engine.reply.leads import lead_of
from replaycert.engine.reply.replay import guess_after
from replaycert.engine.reply.spellings import Mask
from replaycert.engine.state import State
from replaycert.errors import BadInput
from replaycert.rules.cuts import Cuts, Fork, can_cut
from replaycert.tiers.likeliest_choice import likeliest_choice, respellings
from replaycert.tiers.objective import TEMPERATURE
from replaycert.tiers.probe_models import ProbeModels
from replaycert.wire.v1 import Ids

GATE: Gate = "obeys"
UNCUT_TRIES = 32
"""Among so many of the best allowed tokens, one is sought that cuts nothing."""
RESPELLING_TIER = 3
"""From this tier on, a string of `one_of` may begin with any token that is a beginning of it."""
GRADIENT_STEPS = 256
"""A gradient is taken over so many steps at a time, since a pass holds up every other run."""
GRADIENT_OVERLAP = 16
"""Each such stretch also reaches the writes of so many steps before it."""


class ReplyObjective:
    """Serves one tier, so that none of a tier's work can reach the next."""

    def __init__(self, state: State, subject: Subject, obey: Obey, tier: int) -> None:
        self._state, self._subject, self._obey, self._tier = state, subject, obey, tier
        self._paths: dict[Precision, _Path] = {}

    def answer(self, probe_models: ProbeModels, query: Query) -> Paced[Reading | Array]:
        path = self._paths.get(query.precision)
        if query.call == "read":
            if path is None:
                path = _Path(self._state, self._subject, self._obey, query.precision)
                yield from path.choose(query.precision, self._tier)
                self._paths[query.precision] = path
            return (yield from path.read(query.argument, query.whole))
        if path is None or query.argument.shape[-1] != len(path.slacks):
            raise BadInput(
                f"a gradient needs a reading in {query.precision}, and a weight for each slack"
            )
        weights = np.atleast_2d(query.argument)
        gradients = yield from path.gradients(probe_models[query.precision], weights, query.since)
        return gradients if query.argument.ndim == 2 else gradients[0]


class _Path:
    """The reply in one precision. A reading runs again only from the first write that changed."""

    def __init__(self, state: State, subject: Subject, obey: Obey, precision: Precision) -> None:
        self._state, self._obey = state, obey
        self._cursor = Cursor(state.pair.tokens.grammars.of(subject))
        self._decoder = Decoder(state, precision, at_once=True)
        self._values: Array | None = None
        self._wanted: list[bytes] = []
        """For each step, the packed mask of the tokens that are to lead."""
        self._leads: list[float] = []
        self.slacks = np.zeros(0)
        self._plan: Ids = ()
        """The string of any `one_of` that is aimed at, with its end token."""
        self._own: dict[Ids, int] = {}
        """After each beginning of a reply, the model's best token when that step had no write."""
        self._has_choice = subject.rule.one_of is not None
        self._by_first_token: dict[int, Ids] = {}

    def choose(self, precision: Precision, tier: int) -> Paced[None]:
        """The string of any `one_of` to aim at."""
        if self._has_choice:
            choice = yield from likeliest_choice(self._state, self._cursor.grammar, precision)
            self._plan = choice
            if tier >= RESPELLING_TIER:
                self._by_first_token = respellings(self._cursor.grammar, choice)

    def read(self, values: Array, whole: bool) -> Paced[Reading]:
        cursor = self._cursor
        self._rewind_to_change(values)
        action = Action.of_steps(values)
        is_stuck = not (yield from self._go_on(action, whole))
        if cursor.ending == "limit" and self._has_choice:
            is_stuck = True
        self._state.draft = tuple(cursor.ids)
        slacks = [lead - self._obey.margin for lead in self._leads]
        self.slacks = np.array([*slacks, -math.inf] if is_stuck else slacks)
        return Reading(np.zeros(0), self.slacks.copy(), (GATE,) * len(self.slacks))

    def gradients(self, network: Network, weights: Array, since: int) -> Paced[Array]:
        """[rows of weights, steps, port, hidden], which is zero before `since`."""
        if self._values is None:
            raise BadInput("a gradient needs a reading")
        found = np.zeros((len(weights), *self._values.shape))
        weighed = np.flatnonzero(weights[:, : len(self._leads)].any(axis=0)).tolist()
        for start in range(since, len(self._leads), GRADIENT_STEPS):
            steps = [step for step in weighed if start <= step < start + GRADIENT_STEPS]
            if steps:
                reach, stop = max(since, start - GRADIENT_OVERLAP), steps[-1] + 1
                values = self._values[:stop]
                found[:, reach:stop] += self._pull_back(network, values, weights, steps, reach)
                yield
        return found

    def _pull_back(
        self, network: Network, written: Array, weights: Array, steps: list[int], reach: int
    ) -> Array:
        """From the leads of these steps to the writes from `reach` on."""
        first, stop = self._decoder.resumable(reach), len(written)
        device = self._state.pair.device
        values = torch.tensor(written[first:], dtype=torch.float32, device=device)
        with torch.enable_grad():
            values.requires_grad_()
            logits = self._decoder.run_with(network, first, self._cursor.ids[: stop - 1], values)
            rows = logits[[step - first for step in steps]]
            leads = _smooth_leads(rows, np.stack([self._unpacked(step) for step in steps]))
        found = []
        for each in weights:
            cotangent = torch.tensor(each[steps], dtype=leads.dtype, device=device)
            [gradient] = torch.autograd.grad(leads, values, cotangent, retain_graph=True)
            found.append(gradient[reach - first :].cpu().numpy())
        return np.stack(found)

    def _rewind_to_change(self, values: Array) -> None:
        kept = len(self._leads)
        if self._values is not None:
            changed = np.flatnonzero((values[:kept] != self._values[:kept]).any(axis=(1, 2)))
            if len(changed):
                kept = self._decoder.resumable(int(changed[0]))
        self._values = values
        self._state.draft = tuple(self._cursor.ids) or self._state.draft
        self._cursor.rewind(kept)
        del self._leads[kept:], self._wanted[kept:]

    def _go_on(self, action: Action, whole: bool) -> Paced[bool]:
        """To the end, or unless `whole`, past a miss only as far as the text is settled."""
        cursor = self._cursor
        steps = self._decoder.follow(cursor.ids, action, self._guess)
        while cursor.ending is None:
            has_missed = not all(map(self._obey.is_clear, self._leads))
            if has_missed and not whole and not self._plan and cursor.forced_token() is None:
                break
            if not cursor.allowed().any():
                return False
            logits = next(steps).logits
            wanted = self._tokens_to_lead(logits, len(cursor.ids) in (action.steps or ()))
            lead = lead_of(logits, wanted)
            self._leads.append(lead.size)
            self._wanted.append(np.packbits(wanted).tobytes())
            cursor.take(lead.allowed)
            yield
        return cursor.ending != "miss"

    def _tokens_to_lead(self, logits: Tensor, is_written: bool) -> Mask:
        if self._by_first_token and not self._cursor.ids:
            wanted = self._cursor.grammar.spellings.mask_of(list(self._by_first_token))
            self._plan = self._by_first_token[lead_of(logits, wanted).allowed]
            return wanted
        if not self._plan:
            return self._free_choice(logits, is_written)
        grammar, [token] = self._cursor.grammar, self._planned(1)
        if token in self._obey.rule.ends:
            return self._cursor.allowed() & grammar.spellings.mask_of(grammar.bare_enders)
        return grammar.spellings.mask_of([token])

    def _free_choice(self, logits: Tensor, is_written: bool) -> Mask:
        cursor, grammar = self._cursor, self._cursor.grammar
        allowed, best, forced = cursor.allowed(), best_token(logits), cursor.forced_token()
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

    def _without_cuts(self, logits: Tensor, allowed: Mask) -> Mask:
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
        grammar, ends = self._cursor.grammar, self._obey.rule.ends
        ours, its = (b"" if each in ends else grammar.spellings.of[each] for each in (token, own))
        go_alike = ours and its and (ours.startswith(its) or its.startswith(ours))
        if token == own or go_alike:
            return False
        fork = Fork.of(self._cursor.said(), its, ours, grammar.joiner)
        return Cuts(grammar.rule).at(fork) is not None

    def _planned(self, most: int) -> Ids:
        return self._plan[len(self._cursor.ids) :][:most]

    def _guess(self, most: int) -> Ids:
        if self._plan:
            return self._planned(most + 1)[:-1]
        return guess_after(self._state, self._cursor, most)

    def _unpacked(self, step: int) -> Mask:
        packed = np.frombuffer(self._wanted[step], np.uint8)
        return np.unpackbits(packed, count=self._cursor.grammar.spellings.size).view(bool)


def _smooth_leads(logits: Tensor, wanted: Mask) -> Tensor:
    """Leads whose gradients push on every close rival: [steps, vocabulary] -> [steps]."""
    logits, is_wanted = logits.float(), torch.from_numpy(wanted).to(logits.device)
    best = logits.masked_fill(~is_wanted, -torch.inf).max(dim=-1).values
    rivals = logits.masked_fill(is_wanted, -torch.inf)
    return best - TEMPERATURE * (rivals / TEMPERATURE).logsumexp(dim=-1)
