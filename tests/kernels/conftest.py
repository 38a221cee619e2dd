import pytest
from replaycert.kernels.known_answers import checked_library


@pytest.fixture(scope="session")
def library():
    return checked_library()
