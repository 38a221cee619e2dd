"""Studies that are given a `Runtime` as their model."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from replaycert import P3C, BadInput, Cohort, Runtime, explain, fit, study_offset, verify_log
from replaycert.engine import loading
from tests import wired
from tests.cells import EASY, GIVEN, HASTY
from tests.protocols.frame.studies import CELLS, EITHER_STUDY, begin, run_check, run_cohort

OFFSET_PLAN = """
model = "outranked"
layer = 1
bos = false
template = "design design {} ="
fit = ["1", "2", "3"]
cases = {a = "b", b = "c", c = "d", d = "e", e = "f", f = "g", g = "h", h = "i"}
prefixes = {next = "successor ", other = "abstract "}
"""


@pytest.fixture
def loads(monkeypatch):
    """The kernels of each load."""
    made, load_on = [], loading.load_on

    def counted(source, kernels, *rest):
        made.append(kernels)
        return load_on(source, kernels, *rest)

    monkeypatch.setattr(loading, "load_on", counted)
    return made


@pytest.fixture
def in_memory(model):
    return AutoModelForCausalLM.from_pretrained(model), AutoTokenizer.from_pretrained(model)


@pytest.mark.slow
@pytest.mark.usefixtures("one_arbitrary_target")
def test_a_notebook_loads_once_and_logs_in_one_store(in_memory, loads, out, store, tmp_path):
    own, key = tmp_path / "own", tmp_path / "signing.key"
    with Runtime(*in_memory, store=own, key_file=key, protocol=HASTY) as runtime:
        waiting = runtime.start(EASY)
        assert run_cohort(out, model=runtime).status == "pass"
        run_check(None, model=runtime)
        fit(CELLS, tmp_path / "v.gguf", static=True, controls=1, model=runtime)
        run_id = waiting.result().run_id
        assert explain(run_id, model=runtime, others=["grey"], controls=1).status == "measured"
        assert runtime.commit(run_id).status == "committed"
        assert runtime.recheck()
    assert (len(loads), store.exists()) == (1, False)
    found = verify_log(own, protocol=HASTY, replay=True)
    assert (len(found.studies), set(found.replayed)) == (4, {"exact"})


@pytest.mark.slow
def test_the_studies_of_a_plan_file_take_one_too(wired_model, loads, tmp_path):
    plan = tmp_path / "offset.toml"
    plan.write_text(OFFSET_PLAN)
    p3c_plan = tmp_path / "p3c.toml"
    p3c_plan.write_text(wired.p3c_plan("outranked", replicate="[]"))
    with Runtime(wired_model, store=tmp_path / "own") as runtime:
        reports = study_offset(plan, model=runtime), P3C(p3c_plan, model=runtime).design()
    assert [report.model for report in reports] == [wired_model] * 2
    assert (len(loads), len(verify_log(tmp_path / "own").studies)) == (1, 2)


@EITHER_STUDY
def test_what_is_given_outranks_the_runtimes_settings(study, model, loads, out, store, tmp_path):
    with Runtime(model, protocol=HASTY) as runtime:
        with pytest.raises(BadInput, match="the device 'tpu'"):
            study(out, model=runtime, device="tpu")
        study(out, model=runtime, protocol="default", store=tmp_path / "other", device="cpu")
        runtime.load()
    [verified] = verify_log(tmp_path / "other").studies
    assert (verified.protocol, len(loads)) == ("default", 1)


@pytest.mark.slow
@EITHER_STUDY
def test_another_thread_gets_its_turn_while_a_study_runs(study, runtime, out):
    statuses = []
    with ThreadPoolExecutor(1) as other:

        def meanwhile(*_):
            statuses.append(other.submit(runtime.run, GIVEN).result(timeout=60).status)

        assert study(out, model=runtime, on_progress=meanwhile).status != "invalid"
    assert set(statuses) == {"committed"}


@pytest.mark.slow
def test_a_study_begun_in_memory_goes_on_from_the_hub(hub, model, out, store):
    hub.push("lab/tiny", model)
    loaded = AutoModelForCausalLM.from_pretrained("lab/tiny")
    with Runtime(loaded, AutoTokenizer.from_pretrained("lab/tiny")) as runtime:
        begin(run_check, out, model=runtime)
    assert run_check(out, model="lab/tiny").status != "invalid"


def test_a_finished_study_is_not_reported_as_a_retrained_models(in_memory, out):
    with Runtime(*in_memory) as runtime:
        Cohort([GIVEN], out, model=runtime).run()
    with torch.no_grad():
        in_memory[0].lm_head.weight *= 2
    with Runtime(*in_memory) as runtime, pytest.raises(BadInput, match="the model has changed"):
        Cohort([GIVEN], out, model=runtime).run()


def test_weights_that_changed_in_memory_spoil_no_study(runtime, model, out):
    runtime.load()
    runtime._engine.backend.panels[0].fp32.add_(1)
    with pytest.raises(BadInput, match="weights have changed in memory"):
        Cohort([GIVEN], out, model=runtime).run()
    assert Cohort([GIVEN], out, model=model).run().status == "pass"


def test_what_cannot_work_is_refused_before_the_seal(in_memory, out):
    with pytest.raises(BadInput, match=r"give `Runtime\(model, tokenizer\)`"):
        run_cohort(out, model=in_memory[0])
    with Runtime(*in_memory) as runtime:
        with pytest.raises(BadInput, match="Ray's workers load the model by its name or folder"):
            Cohort([GIVEN], out, model=runtime).run(ray="local")
        with pytest.raises(BadInput, match="Give it to the Runtime"):
            run_cohort(out, model=runtime, revision="main")
    with pytest.raises(BadInput, match="has been closed"):
        run_check(out, model=runtime)
    assert not out.exists()
