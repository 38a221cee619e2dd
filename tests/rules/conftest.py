import pytest
from replaycert.runtime.model_runner import ModelRunner

from replaycert import Runtime
from replaycert.model.source import ModelSource
from tests.rules.asking import ROOMY


@pytest.fixture(scope="session")
def portable_pair(model):
    return ModelSource(model, None, "cpu").load_on("portable")


@pytest.fixture
def runtime(model, store, portable_pair):
    """With a store and states of its own, on weights that are loaded once. Leave those unharmed."""
    with Runtime(model, store=store, protocol=ROOMY) as opened:
        opened._loaded = ModelRunner(portable_pair, cache_bytes=2**28)
        yield opened
