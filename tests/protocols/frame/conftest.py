import pytest

from tests.hub import serving


@pytest.fixture
def hub(tmp_path):
    with serving(tmp_path / "cache") as served:
        yield served


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"
