import pytest

from tests.daemon.serving import in_thread


@pytest.fixture
def http(model, store):
    with in_thread(model, store) as connected:
        yield connected
