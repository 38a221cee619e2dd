import pytest

from replaycert import Runtime
from replaycert.engine.loading import load_on
from replaycert.model.source import ModelSource
from tests.rules.asking import ROOMY


@pytest.fixture(scope="session")
def portable_engine(model):
    return load_on(ModelSource(model, None, "cpu"), "portable")


@pytest.fixture
def runtime(model, store, portable_engine):
    """With a store of its own, on weights that are loaded once. Leave those unharmed."""
    portable_engine.forget()
    with Runtime(model, store=store, protocol=ROOMY) as opened:
        opened._loaded = portable_engine
        yield opened
