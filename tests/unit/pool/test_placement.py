"""Which GPUs each worker gets."""

import pytest

from stoker.common._errors import StartError
from stoker.common._settings import Settings
from stoker.machine._machine import visible_gpus
from stoker.pool.policy._placement import place_workers

INVENTORY = ["GPU-aa", "GPU-ab", "GPU-c"]


@pytest.mark.parametrize(
    ("variable", "visible"),
    [
        (None, INVENTORY),
        ("", []),
        ("-1", []),
        ("2, 0", ["GPU-c", "GPU-aa"]),
        ("0,7,1", ["GPU-aa"]),
        ("GPU-ab,GPU-a", ["GPU-ab"]),
        ("0,0", []),
        ("MIG-x", ["MIG-x"]),
    ],
)
def test_cuda_visible_devices_is_read_as_cuda_reads_it(variable, visible):
    assert visible_gpus(INVENTORY, variable) == visible


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"workers": 4, "spare_workers": 1}, [("a", 2, 1), ("b", 1, 0), ("c", 1, 0)]),
        ({"workers": 1}, [("a", 1, 0)]),
        ({"gpus_per_worker": 2}, [("ab", 1, 0)]),
        ({"device": "cpu"}, [("", 1, 0)]),
    ],
)
def test_workers_are_dealt_out_over_the_gpus(settings, expected):
    placements = place_workers(Settings(**settings), "abc")
    assert [("".join(each.gpus), each.workers, each.spares) for each in placements] == expected


def test_more_gpus_per_worker_than_there_are_is_refused():
    with pytest.raises(StartError, match="only 3 GPUs"):
        place_workers(Settings(gpus_per_worker=4), "abc")
