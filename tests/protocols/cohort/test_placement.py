import pytest

from replaycert import BadInput
from replaycert.protocols.cohort.placement import size_workers

GB = 10**9
NODE = {"CPU": 8, "memory": 16 * GB}


@pytest.mark.parametrize(
    ("nodes", "workers", "gpus", "cores"),
    [
        ([NODE, NODE], 3, 0, 4),
        ([NODE, NODE], 2, 0, 8),
        ([NODE, NODE], 5, 0, 2),
        ([NODE, {"CPU": 1, "memory": 16 * GB}, {"memory": GB}], 2, 0, 4),
        ([NODE, {"CPU": 64, "memory": GB}], 2, 0, 4),
        ([NODE | {"GPU": 2}, {"CPU": 64, "memory": 64 * GB}], 2, 1, 4),
    ],
)
def test_workers_are_as_large_as_the_nodes_can_place(nodes, workers, gpus, cores):
    assert size_workers(nodes, workers, gpus, 4 * GB) == (cores, gpus, 4 * GB)


@pytest.mark.parametrize(
    ("workers", "gpus", "memory", "room"),
    [(17, 0, GB, 16), (3, 0, 10 * GB, 2), (1, 0, 20 * GB, 0), (1, 1, GB, 0)],
)
def test_what_cannot_be_placed_is_refused(workers, gpus, memory, room):
    with pytest.raises(BadInput, match=f"room for {room} worker"):
        size_workers([NODE, NODE], workers, gpus, memory)
