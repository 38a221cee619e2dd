import subprocess
import sys
import weakref
from contextlib import closing

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from replaycert import P3C, BadInput, EvidenceError, verify_log
from replaycert.audit.export import export
from replaycert.audit.ledger import Ledger
from replaycert.audit.store import Store
from replaycert.certs.study import Step, StudyVerdict
from replaycert.engine import loading
from replaycert.protocols.frame.sealed_study import SealedStudy
from replaycert.protocols.p3c.measure import registered, rescaled
from replaycert.protocols.p3c.wire import Freeze, Open
from replaycert.protocols.p3c.wording import SHIPPED, load_wording
from replaycert.wire.encoding import encode
from tests import wired

BOTH = [
    "transparent|integer_mod16--letters16|successor->predecessor",
    "transparent|integer_mod16--letters16|predecessor->successor",
]


@pytest.fixture
def plan(wired_model, tmp_path):
    path = tmp_path / "plan.toml"
    path.write_text(wired.p3c_plan(wired_model, replicate="[]"))
    return path


@pytest.fixture(scope="module")
def alive_at_each_load():
    """How many of the models that `whole` had loaded were still in memory."""
    return []


@pytest.fixture(scope="module")
def whole(wired_model, alive_at_each_load, tmp_path_factory):
    folder, loaded, load = tmp_path_factory.mktemp("p3c"), weakref.WeakSet(), loading._load
    (folder / "plan.toml").write_text(wired.p3c_plan(wired_model))

    def watched(*arguments):
        alive_at_each_load.append(len(loaded))
        engine = load(*arguments)
        loaded.add(engine.backend)
        return engine

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loading, "_load", watched)
        return folder, P3C(folder / "plan.toml", store=folder / "store").run()


@pytest.mark.slow
def test_a_transfer_that_holds_passes_alike_through_every_back_end(whole):
    _, report = whole
    figures = report.figures
    assert (report.status, figures["passed"]) == ("pass", BOTH)
    assert (figures["localisation"]["layers"], figures["localisation"]["onset"]) == ([0, 1], 2)
    assert len(figures["replication"]) == 4
    for place, replicated in figures["replication"].items():
        ours = figures[place.split(", ")[1]]["candidates"][BOTH[0]]
        assert replicated["components"] == ours["components"]
        assert len(ours["components"]) == 12
        assert replicated["no_op_failures"] == ours["no_op_failures"] == 0
        assert (ours["states"], ours["norm_rejections"], ours["top1"]["real"]) == (16, 0, 1)
        assert ours["components"][9]["estimate"] == pytest.approx(1, abs=0.05)
    assert all(each["passed"] for each in figures["other_precision"]["candidates"].values())
    assert "Limits of the claim" in report.page.read_text()


@pytest.mark.slow
def test_only_the_steps_through_a_library_are_logged_as_on_stock_kernels(whole):
    with closing(Store(whole[0] / "store")) as store:
        events = SealedStudy(store, whole[1].study_id).events()
    steps = [each for each in events if isinstance(each, Step)]
    on_stock = [step for step in steps if not step.environment.is_portable]
    assert on_stock == [step for step in steps if b"nnsight" in step.ask or b"pyvene" in step.ask]
    assert on_stock
    assert all(step.passes for step in on_stock)
    periods = [each for each in events if not isinstance(each, Step)]
    assert [each.rehashed_runs for each in periods][1] == len(on_stock)


@pytest.mark.slow
def test_replication_frees_one_model_before_it_loads_another(whole, alive_at_each_load):
    assert alive_at_each_load == [0, 0, 0]


@pytest.mark.slow
def test_a_stranger_recomputes_the_verdict_without_torch(whole, tmp_path):
    with closing(Store(whole[0] / "store")) as store:
        export(store, tmp_path / "export")  # a redacted one gives the verdict only as signed
        key = str(store.verifier())
    script = "import sys; sys.modules['torch'] = None; import replaycert.cli.main as m; m.main()"
    arguments = "verify", tmp_path / "export", "--key", key
    assert b"p3c with 864 sealed cells, pass" in subprocess.check_output(
        [sys.executable, "-c", script, *arguments]
    )


@pytest.mark.slow
def test_where_each_domain_has_its_own_mechanism_nothing_passes(wired_model, plan, store):
    plan.write_text(wired.p3c_plan(wired_model, shares_cues=False, diagnostic=f'"{BOTH[0]}"'))
    report = P3C(plan).run()
    assert report.figures["construction"]["eligible"] == BOTH
    assert report.status == "fail"
    assert "confirmation" not in report.figures
    assert not report.figures["construction"].get("passed")
    assert verify_log(store).studies[0].reasons == report.reasons


@pytest.mark.slow
def test_a_closed_gate_is_a_verdict(plan, cli, store):
    assert cli("study", "p3c", "design", plan, "--json").json["design"]["eligible"] == BOTH
    plan.write_text(plan.read_text().replace("transparent predecessor", "transparent ?"))
    done = cli("study", "p3c", plan, "--json")
    assert (done.code, done.json["reasons"]) == (3, ["no_eligible_candidate"])
    assert "the study ended in construction" in cli("study", "p3c", "confirmation", plan).err
    assert P3C(plan).run().study_id == done.json["study_id"]
    assert [study.replayed for study in verify_log(store, replay=True).studies] == ["exact"] * 2


@pytest.mark.slow
def test_stages_open_in_order_and_once_and_resume_after_a_crash(plan, whole, store):
    study = P3C(plan)
    with pytest.raises(BadInput, match="not sealed"):
        study.run("confirmation")
    study.seal()

    def crash(done, total, label):
        if "controls" in label and done == 7:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        study.run("construction", crash)
    with pytest.raises(BadInput, match="construction has not finished"):
        study.run("confirmation")
    assert study.run("construction").status == "unfinished"
    assert study.run("confirmation").figures["confirmation"] == whole[1].figures["confirmation"]
    with pytest.raises(BadInput, match="opens once"):
        study.run("confirmation")
    assert study.run().status == verify_log(store).studies[0].status == "pass"


@pytest.mark.slow
def test_wording_that_was_tuned_on_cannot_confirm(plan, store):
    P3C(plan).design()
    swapped = plan.read_text().replace("design {}", "? {}").replace("confirmation {}", "design {}")
    plan.write_text(swapped)
    with pytest.raises(BadInput, match="already put these confirmation prompts"):
        P3C(plan).run()
    assert verify_log(store).studies[1].status == "unfinished"


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [("chat =", 'serving = "fp32"\nchat =', "serving"), ("confirmation {}", "? {}", "cell 432")],
)
def test_a_sealed_plan_cannot_be_edited(old, new, changed, plan):
    P3C(plan).seal()
    plan.write_text(plan.read_text().replace(old, new))
    with pytest.raises(BadInput, match=f"differs in: {changed}"):
        P3C(plan).run()


def _opens_early(steps, at):
    return [steps[at], *steps[:at], *steps[at + 1 :]]


def _opens_twice(steps, at):
    return [*steps[: at + 2], *steps[at:]]


def _reselects(steps, at):
    return [*steps[: at - 1], replace(steps[at - 1], ask=encode(Freeze((BOTH[1],), (0, 1))))]


@pytest.mark.parametrize(
    ("forge", "changes", "check"),
    [
        (_opens_early, {}, "study"),
        (_opens_twice, {}, "study"),
        (_reselects, {}, "study"),
        (lambda steps, at: steps[:30], {"serving": "fp32"}, "study"),
        (lambda steps, at: steps[:30], {}, "verdict"),
    ],
    ids=["early", "twice", "reselected", "another plan", "concluded unfinished"],
)
@pytest.mark.slow
def test_a_log_forged_to_hide_a_breach_fails(forge, changes, check, whole, store):
    with closing(Store(whole[0] / "store")) as honest, closing(Ledger(store)) as ledger:
        real = SealedStudy(honest, whole[1].study_id)
        steps = [event for event in real.events() if isinstance(event, Step)]
        forged = SealedStudy.seal(ledger, "f" * 32, replace(real.plan, **changes), real.cells)
        for step in forge(steps, [step.ask for step in steps].index(encode(Open()))):
            forged.observe(ledger, step)
        forged.conclude(ledger, StudyVerdict("pass"))
    with pytest.raises(EvidenceError) as caught:
        verify_log(store)
    assert caught.value.check == check


@pytest.mark.slow
def test_a_log_that_opens_the_same_prompts_under_a_second_seal_fails(whole, store):
    with closing(Store(whole[0] / "store")) as honest, closing(Ledger(store)) as ledger:
        real = SealedStudy(honest, whole[1].study_id)
        steps = [event for event in real.events() if isinstance(event, Step)]
        opening = [step.ask for step in steps].index(encode(Open()))
        for study_id in ("e" * 32, "f" * 32):
            forged = SealedStudy.seal(ledger, study_id, real.plan, real.cells)
            for step in steps[: opening + 2]:
                forged.observe(ledger, step)
    with pytest.raises(EvidenceError, match="already put these confirmation prompts"):
        verify_log(store)


def test_controls_meet_the_fp16_norm_bit_for_bit():
    for real, control in torch.tensor(np.random.default_rng(0).normal(size=(300, 2, 960))).float():
        norm = registered(real * real[0].exp())
        assert registered(rescaled(control, norm)) == norm


def test_the_shipped_plan_is_the_one_that_is_printed(cli, tmp_path):
    (tmp_path / "mine.toml").write_text(cli("study", "p3c", "plan").out)
    assert load_wording(tmp_path / "mine.toml") == load_wording(SHIPPED)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"confirmation {}', '"design {}', "also in the design split"),
        ("routes.abstract.binary4.successor", "#", "lacks routes.abstract.binary4.successor"),
        ('= "successor->reflection"', '= "successor->predecessor"', "`shuffle` must send"),
        ("chat =", "chatty =", "unknown field `chatty`"),
    ],
)
def test_a_bad_plan_is_refused_by_its_cause(old, new, cause, plan):
    plan.write_text(plan.read_text().replace(old, new))
    with pytest.raises(BadInput, match=cause):
        P3C(plan).seal()
