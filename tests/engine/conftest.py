import functools

import numpy as np
import pytest

from replaycert import Action
from replaycert.engine.loading import ModelSource
from tests.tiny import HIDDEN


@pytest.fixture(scope="session")
def pair_of(model_of):
    return functools.cache(lambda family="llama": ModelSource(model_of(family)).load())


@pytest.fixture(scope="session")
def action():
    return Action(np.random.default_rng(0).normal(size=(3, 3, HIDDEN)) * 0.0025, (1, 2, 3))
