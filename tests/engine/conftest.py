import functools
from contextlib import closing

import numpy as np
import pytest

from replaycert import Action
from replaycert.engine.loading import load
from replaycert.model.source import ModelSource
from tests.tiny import HIDDEN


@pytest.fixture(scope="session")
def engine_of(model_of):
    """Shared by the whole session, so a test must leave each as it was."""

    @functools.cache
    def loaded(family="llama", kernels="portable"):
        return load(ModelSource(model_of(family)), kernels)

    return loaded


@pytest.fixture
def engine(model):
    """A test's own."""
    with closing(load(ModelSource(model))) as loaded:
        yield loaded


@pytest.fixture(scope="session")
def action():
    return Action(np.random.default_rng(0).normal(size=(3, 3, HIDDEN)) * 0.0025, (1, 2, 3))
