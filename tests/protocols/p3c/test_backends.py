"""nnsight and pyvene against the engine, on a model with random weights."""

from contextlib import closing

import numpy as np
import pytest

from replaycert import P3C
from replaycert.audit.store import Store
from replaycert.engine.loading import load_modules, load_on
from replaycert.engine.rows import Context, Rows, Site, Write
from replaycert.model.source import ModelSource
from replaycert.protocols.frame.audited_model import AuditedModel
from replaycert.protocols.frame.sealed_study import SealedStudy
from replaycert.protocols.methods.prompt_batch import PromptBatch, added, replaced
from replaycert.protocols.p3c.backends import LIBRARIES
from replaycert.protocols.p3c.judge import P3CProcedure
from replaycert.protocols.p3c.measure import P3CMeasure
from replaycert.protocols.p3c.wire import NO_OPS, REAL, Buckets, recipient_index
from tests import tiny, wired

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


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2"])
@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_modules_in_one_precision_are_those_of_the_whole_stock_model(precision, family, model_of):
    source = ModelSource(model_of(family))
    whole, one = load_on(source, "stock"), load_modules(source, precision)
    rows = Rows(Context(precision), PROMPTS[0])
    [expected], [found] = (engine.client().run(rows) for engine in (whole, one))
    assert found.logits.tobytes() == expected.logits.tobytes()
    assert (one.identity, one.environment()) == (whole.identity, whole.environment())
    assert list(one.backend.models) == [precision]


@pytest.mark.slow
def test_on_stock_kernels_no_ops_are_exact_though_the_answers_differ_in_length(
    model, store, tmp_path
):
    (tmp_path / "plan.toml").write_text(wired.p3c_plan(model))
    study_id = P3C(tmp_path / "plan.toml").seal().study_id
    with closing(Store(store)) as opened:
        study = SealedStudy(opened, study_id)
        plan, cells = study.plan, list(study.cells)
    source = ModelSource(model)
    audited = AuditedModel(source, load_on(source, "stock"), "2030-01-01")
    measure = P3CMeasure(audited, plan, cells, P3CProcedure(plan))
    hypothesis = "transparent|integer_mod16--letters16|successor->predecessor"
    state = next(each for each in range(16) if recipient_index(each) == 9)  # "10" against "8"
    for backend in "hooks", *LIBRARIES:
        ask = Buckets("construction", "fp32", backend, hypothesis, 1, state, (1,))
        patched, clean, *_ = measure(ask).T
        assert patched[NO_OPS].tolist() == clean[NO_OPS].tolist()
        assert patched[REAL] != clean[REAL]
