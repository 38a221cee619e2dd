import pytest

from replaycert.daemon.callers import Caller


def test_nobody_is_the_operator_by_default():
    with pytest.raises(TypeError, match="scope"):
        Caller()
