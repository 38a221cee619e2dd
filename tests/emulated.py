"""The emulator in the place of a card, so that `--device cuda` takes its usual way to it."""

from functools import cache
from unittest import mock

from replaycert.kernels.gpu import driver
from replaycert.kernels.gpu.emulator import Emulator


@cache
def shared_emulator():
    """One for the process, since each device must give its known answers."""
    return Emulator(capacity=2**27)


def as_the_gpu(device):
    return mock.patch.object(driver, "open_device", return_value=device)
