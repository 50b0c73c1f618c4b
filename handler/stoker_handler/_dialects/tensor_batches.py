"""Joining several requests' tensors into one call, for a model that nobody has vouched for.

Nothing in a saved model says that its first axis is a batch, or that its rows are independent. So
the first input of each rank is tried between made-up ones, and all must answer as they do alone.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch

from stoker_handler._codecs.inference_requests import NamedTensors
from stoker_handler._errors import BadInput

Predict = Callable[[Any], Any]

# Batched kernels add up in another order, so answers agree to rounding and not to the bit.
_TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 5e-2}
_TOLERANCE = 1e-3

_log = logging.getLogger("stoker")


class _NotRows(Exception):
    """The model's output does not have a row for each row of its input."""


class TensorBatcher:
    def __init__(self) -> None:
        self._is_safe_by_ranks: dict[tuple[int, ...], bool] = {}

    def predict(self, items: list[Any], predict: Predict) -> list[Any]:
        """A prediction, or a refusal, for each item."""
        groups: dict[Any, list[int]] = defaultdict(list)
        for index, item in enumerate(items):
            groups[_kind(item) or index].append(index)
        results: dict[int, Any] = {}
        for indexes in groups.values():
            group = [items[index] for index in indexes]
            results.update(zip(indexes, self._predict_alike(group, predict), strict=True))
        return [results[index] for index in range(len(items))]

    def _predict_alike(self, group: list[Any], predict: Predict) -> list[Any]:
        try:
            if len(group) > 1 and self._is_safe(group[0], predict):
                return _predict_joined(group, predict)
        except (BadInput, _NotRows):
            pass
        return [_or_refusal(predict, item) for item in group]

    def _is_safe(self, item: Any, predict: Predict) -> bool:
        shapes = [tuple(tensor.shape) for tensor in _tensors(item)]
        if (ranks := tuple(map(len, shapes))) not in self._is_safe_by_ranks:
            self._is_safe_by_ranks[ranks] = is_safe = _answers_alike(item, predict)
            if not is_safe:
                _log.warning(
                    "Inputs of shape %s get another answer in a batch, so they run one by one.",
                    ", ".join(map(str, shapes)),
                )
        return self._is_safe_by_ranks[ranks]


def _tensors(item: Any) -> list[torch.Tensor]:
    return list(item.values()) if type(item) is NamedTensors else [item]


def _map(function: Callable[..., torch.Tensor], *items: Any) -> Any:
    """Apply it to the items, or to their tensors of each name."""
    if type(items[0]) is not NamedTensors:
        return function(*items)
    return NamedTensors({name: function(*(item[name] for item in items)) for name in items[0]})


def _kind(item: Any) -> tuple[Any, ...] | None:
    if type(item) is NamedTensors:
        rows = {len(each) if _kind(each) and each.ndim > 1 else None for each in item.values()}
        is_joinable = len(rows) == 1 and None not in rows
        return tuple((name, _kind(each)) for name, each in item.items()) if is_joinable else None
    if not isinstance(item, torch.Tensor) or not item.ndim or not item.numel():
        return None
    return item.ndim, item.shape[1:] if item.ndim > 1 else item.shape, item.dtype


def _answers_alike(item: Any, predict: Predict) -> bool:
    alone = predict(_map(torch.clone, item))
    ones, zeros = _map(torch.ones_like, item), _map(torch.zeros_like, item)
    try:
        expected = [predict(_map(torch.clone, ones)), alone, predict(_map(torch.clone, zeros))]
        return _is_close(_predict_joined([ones, item, zeros], predict), expected)
    except (MemoryError, torch.cuda.OutOfMemoryError):
        raise
    except Exception:
        return False


def _predict_joined(group: list[Any], predict: Predict) -> list[Any]:
    """A vector is one row. Anything larger already has rows."""
    if _tensors(group[0])[0].ndim == 1:
        return _share_out(predict(torch.stack(group)), len(group), torch.Tensor.unbind)
    sizes = [len(_tensors(item)[0]) for item in group]
    output = predict(_map(lambda *tensors: torch.cat(tensors), *group))
    return _share_out(output, sum(sizes), lambda rows: torch.split(rows, sizes))


def _share_out(output: Any, rows: int, split: Callable[[torch.Tensor], Any]) -> list[Any]:
    if isinstance(output, torch.Tensor) and output.ndim and len(output) == rows:
        return list(split(output.cpu()))
    if isinstance(output, Mapping) and output:
        parts = _share_out(list(output.values()), rows, split)
        return [dict(zip(output, part, strict=True)) for part in parts]
    if isinstance(output, list | tuple) and output:
        shares = zip(*(_share_out(each, rows, split) for each in output), strict=True)
        return list(map(getattr(output, "_make", type(output)), shares))
    raise _NotRows


def _is_close(left: Any, right: Any) -> bool:
    if isinstance(left, Mapping):
        return _is_close(list(left.values()), [right[name] for name in left])
    if isinstance(left, list | tuple):
        return all(_is_close(*pair) for pair in zip(left, right, strict=True))
    tolerance = _TOLERANCES.get(left.dtype, _TOLERANCE) if left.is_floating_point() else 0
    scale = float(right.double().nan_to_num(0, 0, 0).abs().max())
    return left.shape == right.shape and torch.allclose(
        left.double(), right.cpu().double(), 0, tolerance * scale, equal_nan=True
    )


def _or_refusal(predict: Predict, item: Any) -> Any:
    try:
        return predict(item)
    except BadInput as refusal:
        return refusal
