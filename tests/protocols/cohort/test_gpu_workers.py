import os
from functools import partial

import pytest

from replaycert.model.source import ModelSource


@pytest.mark.slow
def test_each_ray_worker_is_shown_a_gpu_of_its_own(model, monkeypatch):
    import ray

    from replaycert.protocols.cohort import ray_pool

    class Reporting:
        """It loads nothing, since these GPUs are only declared."""

        def __init__(self, name, revision, device, kernels, threads):
            self.given = device, os.environ["CUDA_VISIBLE_DEVICES"]

        def weights(self):
            return [self.given]

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(ray, "init", partial(ray.init, num_gpus=2))
    monkeypatch.setattr(ray_pool, "_Actor", Reporting)
    source = ModelSource(model, device="cuda:1", is_remote=True)
    with ray_pool.ray_pool("local", source, None, workers=2) as pool:
        assert sorted(pool.weights()) == [("cuda", "0"), ("cuda", "1")]
