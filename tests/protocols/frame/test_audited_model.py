"""What a study's measurements rest on: prompts held together, and work side by side."""

import numpy as np
import pytest
import torch

from replaycert import EvidenceError
from replaycert.audit.run_audit import check_state
from replaycert.engine.loading import load
from replaycert.engine.rows import Context, Rows, Site
from replaycert.engine.scheduler import Stopped
from replaycert.model.source import ModelSource
from replaycert.protocols.frame.audited_model import AuditedModel
from replaycert.protocols.methods.prompt_batch import PromptBatch, added
from replaycert.runtime.sizing import RUNS_TOGETHER, RunSize
from tests import plain, tiny

OPENING = tuple(range(5, 25))
PROMPTS = [(*OPENING, 7, 8, 9), (*OPENING, 7, 30, 5, 9), (*OPENING, 31), OPENING[:3]]


def audited(model, kernels="portable"):
    source = ModelSource(model)
    return AuditedModel(source, load(source, kernels), "2026-01-01")


@pytest.mark.parametrize("gap", [(0, 0), (0, 5), (1, 5), (2, 5), (21, 5)])
@pytest.mark.parametrize("kernels", ["portable", "stock"])
def test_prompts_held_together_give_the_stock_models_logits(kernels, gap, model):
    batch, (start, distance) = PromptBatch(audited(model, kernels), "fp32", PROMPTS, gap), gap
    traces = batch.run([batch.variant(number) for number in range(len(PROMPTS))])
    for ids, trace in zip(PROMPTS, traces, strict=True):
        positions = [place + distance if place >= start else place for place in range(len(ids))]
        with torch.no_grad():  # without a mask, it would take a gap for another sequence
            expected = plain.load(model)(
                torch.tensor([ids]),
                attention_mask=torch.ones(1, len(ids)),
                position_ids=torch.tensor([positions]),
            )
        np.testing.assert_allclose(trace.logits[0], expected.logits[0, -1], atol=1e-4)


def test_what_only_some_of_the_prompts_share_is_read_once(model, monkeypatch):
    ours, read = audited(model), []
    begin = ours.engine.backend.begin
    monkeypatch.setattr(
        ours.engine.backend, "begin", lambda rows: read.extend(rows.ids) or begin(rows)
    )
    PromptBatch(ours, "bf16", PROMPTS)
    assert sorted(read) == sorted([*OPENING, 7, 8, 30, 5])


def test_many_variants_are_run_a_batch_at_a_time_to_the_same_bits(model):
    ours = audited(model)
    batch = PromptBatch(ours, "bf16", PROMPTS[:3])
    traces = list(batch.run([batch.variant(1)] * (RUNS_TOGETHER + 1)))
    assert len({trace.logits.tobytes() for trace in traces}) == 1
    assert (len(traces), len(ours.take_passes())) == (RUNS_TOGETHER + 1, 2)


@pytest.mark.parametrize("gap", [(0, 0), (21, 5)])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_variants_of_one_tree_start_at_their_own_blocks_with_the_same_bits(
    precision, gap, model, monkeypatch
):
    batch = PromptBatch(audited(model), precision, PROMPTS[:2], gap)
    values = np.random.default_rng(0).normal(size=tiny.HIDDEN).astype(np.float32)
    sites = Site(0, "output"), Site(1, "attention"), Site(2), Site(2, "output")
    variants = [
        plain._replace(writes=[added(site, values)])
        for plain in (batch.variant(prompt, [(70, 71, 1), (72, 1)]) for prompt in (0, 1))
        for site in sites
    ]
    alone = [next(batch.run([variant])).logits.tobytes() for variant in variants]
    run, starts = batch._client.run, []

    def noting(*asked):
        starts.extend(rows.midway.block if rows.midway else 0 for rows in asked if rows.writes)
        return run(*asked)

    monkeypatch.setattr(batch._client, "run", noting)
    assert [trace.logits.tobytes() for trace in batch.run(variants)] == alone
    assert len(set(alone)) == len(variants)
    assert starts == [0, 1, 2, 2] * 2


@pytest.mark.parametrize("fault", ["preempted", "written"])
def test_the_audit_tells_a_written_snapshot_from_one_that_was_computed_again(fault, model):
    ours = audited(model)
    batch = PromptBatch(ours, "fp32", PROMPTS[:3])
    if fault == "preempted":
        assert batch._client.preempt()
    else:
        batch._snapshots[0].cache.blocks[-1]._memory[0] ^= 1
    list(batch.run([batch.variant(0)]))
    [seen] = ours.take_passes()
    if fault == "preempted":
        assert seen.original == seen.before.snapshot == seen.after.snapshot
    else:
        with pytest.raises(EvidenceError, match="snapshot"):
            check_state(seen.original, seen.before, seen.after)


def test_an_error_stops_the_work_beside_it(model):
    ours, ended = audited(model), []

    def work(number):
        if number == 1:
            raise ZeroDivisionError
        client = ours.client()
        try:
            for _ in range(10_000):
                client.run(Rows(Context("fp32"), [5]))
        except Stopped:
            ended.append(number)
            raise

    with pytest.raises(ZeroDivisionError):
        ours.side_by_side(work, [0, 2, 1], lambda _: RunSize(1))
    assert sorted(ended) == [0, 2]
