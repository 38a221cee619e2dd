import functools

import numpy as np
import pytest

from replaycert import Action
from replaycert.model.source import ModelSource
from tests.tiny import HIDDEN


@pytest.fixture(scope="session")
def pair_of(model_of):
    @functools.cache
    def load(family="llama", kernels="portable"):
        return ModelSource(model_of(family)).load_on(kernels)

    return load


@pytest.fixture(scope="session")
def action():
    return Action(np.random.default_rng(0).normal(size=(3, 3, HIDDEN)) * 0.0025, (1, 2, 3))
