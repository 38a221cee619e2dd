import tarfile
from contextlib import closing

import pytest

from replaycert import BadInput, Runtime, verify_log
from replaycert.audit.store import Store
from replaycert.audit.stored_run import StoredRun
from replaycert.model.kernel_choice import kernels_of
from tests.cells import EASY, EASY_FLAGS
from tests.test_earlier_releases import ARCHIVE


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2"])
def test_each_kernel_is_named_and_they_agree(family, model_of, monkeypatch):
    with Runtime(model_of(family)) as runtime:
        portable = runtime.certify(EASY, protocol="paper")
    monkeypatch.setenv("REPLAYCERT_MATMUL", "stock")
    with Runtime(model_of(family)) as runtime:
        stock = runtime.certify(EASY, protocol="paper", action=portable.action)
        assert runtime.run(EASY, protocol="paper").status == "committed"
        assert runtime.recheck()
        with pytest.raises(BadInput, match="matmul was 'portable 1"):
            runtime.commit(portable.run_id)
    assert (stock.certificate.environment.matmul, stock.model) == ("stock", portable.model)
    expected = pytest.approx(portable.certificate.fp32.scores, abs=1e-4)
    assert stock.certificate.fp32.scores == expected


@pytest.mark.usefixtures("on_stock")
def test_stock_kernels_need_no_onednn_and_say_when_it_is_off(model, monkeypatch):
    monkeypatch.setattr("torch.backends.mkldnn.enabled", False)
    with Runtime(model) as runtime:
        outcome = runtime.run(EASY)
    assert outcome.status == "committed"
    assert outcome.certificate.environment.matmul == "stock, no oneDNN"


@pytest.mark.parametrize(
    ("setting", "advice"),
    [("packed", "are gone. Unset REPLAYCERT_MATMUL"), ("quick", "is `portable` or `stock`")],
)
def test_other_kernels_are_refused_with_advice(setting, advice, model, cli, monkeypatch):
    monkeypatch.setenv("REPLAYCERT_MATMUL", setting)
    done = cli("run", *EASY_FLAGS, "--model", model)
    assert done.code == 2
    assert advice in " ".join(done.err.split())


@pytest.mark.parametrize("stock", [False, True])
def test_runs_that_were_logged_on_packed_kernels_replay_within_the_bounds(stock, tmp_path):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    with closing(Store(tmp_path / "v1-store")) as opened:
        [logged] = {StoredRun.of(opened, run_id).terms.environment for run_id in opened.ids()}
    assert ("packed" in logged.matmul, kernels_of(logged)) == (True, "stock")
    found = verify_log(tmp_path / "v1-store", replay=True, model=tmp_path / "model", stock=stock)
    assert (found.status, found.replayed) == ("verified", {"tolerant": 3})
