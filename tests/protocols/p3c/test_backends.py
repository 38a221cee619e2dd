"""nnsight and pyvene against the engine, on a model with random weights."""

import numpy as np
import pytest

from replaycert.engine.loading import load_on
from replaycert.engine.rows import Site, Write
from replaycert.model.source import ModelSource
from replaycert.protocols.lifecycle.audited_model import AuditedModel
from replaycert.protocols.methods.prompt_batch import PromptBatch, added, replaced
from replaycert.protocols.p3c.backends import LIBRARIES
from tests import tiny

PROMPTS = [(0, *range(40, 52), last) for last in (60, 61)]
ANSWERS = (70, 71, 1), (72, 1)
SITES = Site(1, "output"), Site(2, "output")
VALUES = np.random.default_rng(0).normal(size=(2, tiny.HIDDEN)).astype(np.float32)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("name", LIBRARIES)
def test_a_library_reads_and_writes_each_row_as_the_engine_does(name, family, model_of):
    source = ModelSource(model_of(family))
    model = AuditedModel(source, load_on(source, "stock"), "2030-01-01")
    batch, library = PromptBatch(model, "fp32", PROMPTS), LIBRARIES[name](model.engine, "fp32")
    clean = [batch.variant(prompt, ANSWERS) for prompt in (0, 0, 1)]
    writes = (
        added(SITES[0], VALUES[0]),
        added(SITES[0], VALUES[1]),
        replaced(SITES[0], VALUES[:1]),
        Write(SITES[0], [0], None),
    )
    patched = [clean[0]._replace(writes=[write]) for write in writes]
    for variants, captures in (clean, SITES), (patched, ()):
        ours, theirs = (list(batch.run(variants, captures, each)) for each in (None, library))
        for expected, found in zip(ours, theirs, strict=True):
            assert found.logits == pytest.approx(expected.logits, abs=1e-3)
            for site in captures:
                assert found.captured[site] == pytest.approx(expected.captured[site], abs=1e-3)
    assert len({trace.logits.tobytes() for trace in theirs}) == len(writes)
    assert {(each.misfired, each.after.hooks) for each in model.take_passes()} == {(0, 0)}
