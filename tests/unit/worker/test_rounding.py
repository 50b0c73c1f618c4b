"""Which differences between two replies are only rounding."""

import io

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

from stoker.worker._rounding import differ_only_by_rounding
from tests.local_handler import npy

SCORES = np.float32([0.25, -3.5, 1e-7])


def png(grey):
    file = io.BytesIO()
    Image.new("L", (4, 4), grey).save(file, "PNG")
    return file.getvalue()


@pytest.mark.parametrize(
    "write",
    [
        lambda scores: str(scores.tolist()).encode(),
        lambda scores: ",".join(f"{each:.7f}" for each in scores).encode(),
        npy,
        lambda scores: safetensors.numpy.save({"scores": scores}),
    ],
    ids=["json", "csv", "npy", "safetensors"],
)
def test_floats_may_round_in_any_format(write):
    assert differ_only_by_rounding(write(SCORES + np.float32(2e-6)), write(SCORES))
    assert not differ_only_by_rounding(write(SCORES * np.float32(1.02)), write(SCORES))
    assert not differ_only_by_rounding(write(SCORES[:2]), write(SCORES))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        (b'{"id": 50001}', b'{"id": 50000}'),
        (b'["cat", 0.5]', b'["dog", 0.5]'),
        (npy(np.int64([50001])), npy(np.int64([50000]))),
        (png(102), png(100)),
        (b"\xff\x00", b"\xff\x01"),
        (b"", npy(SCORES)),
    ],
)
def test_nothing_else_may_change(left, right):
    assert not differ_only_by_rounding(left, right)


def test_a_pixel_may_round():
    assert differ_only_by_rounding(png(101), png(100))
