"""Telling whether two replies differ only by rounding. A GPU need not add in one order twice."""

import re
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from stoker_handler._codecs.arrays import read_npy, read_safetensors, to_numpy
from stoker_handler._codecs.images import read_image
from stoker_handler._errors import RequestError

_DECIMAL = re.compile(rb"(-?\d+(?:\.\d+(?:e[-+]?\d+)?|e[-+]?\d+))")
_TOLERANCE = 2e-3  # Two steps of a 16-bit float.


def differ_only_by_rounding(left: bytes, right: bytes) -> bool:
    """Whole numbers and words must be the same, since they are ids, counts and labels."""
    for are_close in (_are_arrays_close, _are_tensors_close, _are_images_close):
        with suppress(RequestError):  # They are not in that format.
            return are_close(left, right)
    lefts, rights = _DECIMAL.split(left), _DECIMAL.split(right)
    return lefts[::2] == rights[::2] and _are_close(
        [float(each) for each in lefts[1::2]], [float(each) for each in rights[1::2]]
    )


def _are_arrays_close(left: bytes, right: bytes) -> bool:
    return _are_close(read_npy(left), read_npy(right))


def _are_tensors_close(left: bytes, right: bytes) -> bool:
    lefts, rights = read_safetensors(left), read_safetensors(right)
    return lefts.keys() == rights.keys() and all(
        _are_close(to_numpy(lefts[name]), to_numpy(rights[name])) for name in lefts
    )


def _are_images_close(left: bytes, right: bytes) -> bool:
    lefts, rights = (np.asarray(read_image(each), np.int16) for each in (left, right))
    return lefts.shape == rights.shape and bool(np.abs(lefts - rights).max() <= 1)


def _are_close(left: ArrayLike, right: ArrayLike) -> bool:
    lefts: Any = np.asarray(left)
    rights: Any = np.asarray(right)
    if lefts.shape != rights.shape or not lefts.size or lefts.dtype.kind != "f":
        return np.array_equal(lefts, rights)
    # A value near 0 may be the difference of two ordinary ones, and so carry their error.
    usual = np.median(np.abs(np.nan_to_num(rights)))
    return np.allclose(lefts, rights, _TOLERANCE, _TOLERANCE * usual, equal_nan=True)
