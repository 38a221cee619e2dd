"""Short ways to ask an engine for rows, and to see what it ran."""

from replaycert.abi.abi import Abi
from replaycert.engine.rows import Context, Rows
from replaycert.engine.state import State
from tests import raw_bits
from tests.bits import same_bits
from tests.tiny import HIDDEN


def run(engine, ids, precision="fp32", **asked):
    """With nothing before them."""
    [result] = engine.client().run(Rows(Context(precision), ids, **asked))
    return result


def state_of(engine, prompt_ids):
    return State(engine, engine.client(), prompt_ids, Abi((1, 2, 3), HIDDEN))


def same_caches(engine, first, second):
    ours, theirs = (sum(raw_bits.keys_and_values(engine, each), []) for each in (first, second))  # noqa: RUF017
    return all(map(same_bits, ours, theirs))


def watch_passes(engine, patch):
    """The list that it returns gains, for each pass, how many rows each work had in it."""
    passes, run_pass = [], engine.backend.run

    def watched(shares, threads):
        passes.append([count for _, count in shares])
        run_pass(shares, threads)

    patch.setattr(engine.backend, "run", watched)
    return passes
