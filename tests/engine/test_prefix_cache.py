"""Which prompts are kept, and which wait for another to be read."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from replaycert.engine.prefix_cache import PrefixCache
from replaycert.engine.scheduler import Stopped
from replaycert.kernels.records import SLOTS
from tests.engine.asking import watch_passes

SYSTEM = tuple(range(100, 100 + 3 * SLOTS))


@pytest.mark.parametrize("is_cached", [False, True])
def test_a_prompt_waits_for_another_only_if_that_saves_it_rows(is_cached, engine, monkeypatch):
    if is_cached:
        engine.prefixes.snapshots(engine.client(), SYSTEM)
    first, second = engine.client(), engine.client(lambda: True)
    entered, released, read = threading.Event(), threading.Event(), first.run
    monkeypatch.setattr(
        first, "run", lambda *rows: (entered.set(), released.wait(), read(*rows))[2]
    )

    def go_on(*rows):
        raise InterruptedError

    monkeypatch.setattr(second, "run", go_on)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(engine.prefixes.snapshots, first, (*SYSTEM, 7, 8))
        entered.wait()
        try:
            with pytest.raises(InterruptedError if is_cached else Stopped):
                engine.prefixes.snapshots(second, (*SYSTEM, 9))
        finally:
            released.set()


def test_a_prompt_that_cannot_be_kept_drives_no_other_out(engine, monkeypatch):
    engine.prefixes.snapshots(engine.client(), SYSTEM)
    prefixes = PrefixCache(engine.backend, engine.prefixes.size)
    for ids in (SYSTEM, (7,) * 4 * len(SYSTEM)):
        prefixes.snapshots(engine.client(), ids)
    passes = watch_passes(engine, monkeypatch)
    prefixes.snapshots(engine.client(), SYSTEM)
    assert not passes


def test_a_budget_below_zero_keeps_nothing(engine):
    prefixes = PrefixCache(engine.backend, -1)
    prefixes.snapshots(engine.client(), SYSTEM)
    assert prefixes.size == 0
