from types import SimpleNamespace

import pytest
import torch

from replaycert import BadInput
from replaycert.engine.loading import load
from replaycert.model import memory
from replaycert.model.source import ModelSource
from tests import plain

AVAILABLE = 10**9
UNLIMITED_V1 = 9223372036854771712


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=AVAILABLE))
    return tmp_path / "cgroup"


def free(own_groups=None):
    if own_groups:
        memory.OWN_CGROUPS.write_text(own_groups)
    return memory.free_bytes(torch.device("cpu"))


def v1(root, path, limit, used, cached=0):
    group = root / "memory" / path
    group.mkdir(parents=True, exist_ok=True)
    (group / "memory.limit_in_bytes").write_text(f"{limit}\n")
    (group / "memory.usage_in_bytes").write_text(f"{used}\n")
    counts = f"active_file 1\ntotal_active_file {cached}\ntotal_inactive_file {2 * cached}\n"
    (group / "memory.stat").write_text(counts)


def v2(root, path, limit, used, cached=0):
    group = root / path
    group.mkdir(parents=True, exist_ok=True)
    (group / "memory.max").write_text(f"{limit}\n")
    (group / "memory.current").write_text(f"{used}\n")
    (group / "memory.stat").write_text(
        f"anon 1\nactive_file {cached}\ninactive_file {2 * cached}\n"
    )


EACH_VERSION = pytest.mark.parametrize(
    ("group", "own", "unlimited"),
    [
        (v1, "5:cpu,cpuacct:/other\n4:memory:/pod/box\n1:name=systemd:/\n0::/\n", UNLIMITED_V1),
        (v2, "0::/pod/box\n", "max"),
    ],
    ids=["v1", "v2"],
)


@EACH_VERSION
def test_what_is_in_use_is_not_free_but_cached_files_are(group, own, unlimited, root):
    group(root, "pod/box", 1000, used=700, cached=50)
    group(root, "other", 10, used=0)
    assert free(own) == 450


@EACH_VERSION
def test_the_tightest_group_on_the_way_up_counts(group, own, unlimited, root):
    group(root, "pod/box", unlimited, used=100)
    assert free(own) == AVAILABLE
    group(root, "", 5000, used=950)
    group(root, "pod", 1000, used=900)
    assert free(own) == 100


@EACH_VERSION
def test_a_container_that_shows_only_its_own_group(group, own, unlimited, root):
    group(root, "", 1000, used=400)
    assert free(own) == 600


@EACH_VERSION
def test_a_group_over_its_limit_has_nothing_free(group, own, unlimited, root):
    group(root, "pod/box", 1000, used=1200)
    assert free(own) == 0


def test_with_no_cgroups_the_machines_memory_counts(root):
    assert free() == AVAILABLE


def test_a_bf16_checkpoint_fits_where_two_copies_would_not(root, model_of, monkeypatch):
    narrow, wide = model_of(saved_as=torch.bfloat16), model_of()
    parameters = plain.load(narrow).num_parameters()
    v2(root, "", 3 * parameters, used=0)
    free("0::/\n")
    assert load(ModelSource(narrow)).kernels == "portable"
    with pytest.raises(BadInput, match="too large"):
        load(ModelSource(narrow), "stock")
    with pytest.raises(BadInput, match="too large"):
        ModelSource(wide)
    v2(root, "", 3 * parameters, used=2 * parameters)
    with pytest.raises(BadInput, match="too large"):
        ModelSource(narrow)
