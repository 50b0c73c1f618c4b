"""Refusing an id that is out of range before it reaches a GPU's kernel.

On a CPU, torch raises an IndexError. On a GPU it is a device-side assert, which costs the worker.
"""

from functools import cache
from typing import Any

import torch


@cache
def check_ids_on_the_gpu() -> torch.library.Library:
    """For the rest of this process's life, in TorchScript and exported programs too."""
    library: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    library.impl("embedding", _embedding, "CUDA")
    if hasattr(torch.ops.aten, "_embedding_bag"):
        library.impl("embedding_bag.padding_idx", _embedding_bag, "CUDA")
    return library  # type: ignore[no-any-return]


def _embedding(table: torch.Tensor, ids: torch.Tensor, *for_training: Any) -> torch.Tensor:
    _check(table, ids)
    return table.index_select(0, ids.reshape(-1)).view(*ids.shape, *table.shape[1:])


def _embedding_bag(table: torch.Tensor, ids: torch.Tensor, *options: Any) -> Any:
    _check(table, ids)
    *others, padding_id = options
    padding_id = -1 if padding_id is None else padding_id % len(table)
    return torch.ops.aten._embedding_bag(table, ids, *others, padding_id)


def _check(table: torch.Tensor, ids: torch.Tensor) -> None:
    """In the CPU's own words, by which the callers of a model know a misfit."""
    if ids.dtype not in (torch.int32, torch.int64):
        raise RuntimeError(
            f"Expected tensor for argument #1 'indices' to be Long or Int, but got {ids.dtype}"
        )
    if ids.numel() and not torch.cuda.is_current_stream_capturing():
        least, most = torch.stack(ids.aminmax()).tolist()
        if least < 0 or most >= len(table):
            raise IndexError("index out of range in self")
