import pytest

from replaycert.engine.known_answers import checked_library


@pytest.fixture(scope="session")
def library():
    return checked_library()
