"""Copying a prediction that has to wait, since the next one may be written into its buffers."""

import copy
import dataclasses
import io
from collections.abc import MutableMapping
from typing import Any

import numpy as np
import torch

from stoker_handler._codecs.images import is_image


def snapshot(value: Any) -> Any:
    """Unlike a deep copy, it leaves other objects alone: they may hold the model."""
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if isinstance(value, memoryview):
        return bytes(value)
    if isinstance(value, np.ndarray | bytearray | io.BytesIO | io.StringIO) or is_image(value):
        return copy.copy(value)
    if type(value) in (list, tuple) or (isinstance(value, tuple) and hasattr(value, "_make")):
        return getattr(value, "_make", type(value))(map(snapshot, value))
    if isinstance(value, MutableMapping):
        value = copy.copy(value)
        for key in list(value):
            value[key] = snapshot(value[key])
    elif dataclasses.is_dataclass(value):
        value = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(value, field.name, snapshot(getattr(value, field.name)))
    return value
