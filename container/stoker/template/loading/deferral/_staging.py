"""Uploading through two pinned buffers, so that one is filled while the GPU drains the other."""

import torch

from stoker.common import MB

_PIECE_BYTES = 32 * MB


class Staging:
    def __init__(self, total_bytes: int) -> None:
        self._size_bytes = max(1, min(_PIECE_BYTES, total_bytes))
        self._buffers: list[tuple[torch.Tensor, torch.cuda.Event]] = []
        self._free = torch.empty(0, device="cpu")

    def finish(self) -> None:
        torch.cuda.synchronize()
        self._buffers.clear()
        del self._free

    def send(self, source: torch.Tensor, target: torch.Tensor) -> None:
        while len(source):
            if not len(self._free):
                self._swap()
            size_bytes = min(len(source), len(self._free))
            piece, self._free = self._free[:size_bytes], self._free[size_bytes:]
            target[:size_bytes].copy_(piece.copy_(source[:size_bytes]), non_blocking=True)
            source, target = source[size_bytes:], target[size_bytes:]

    def _swap(self) -> None:
        if self._buffers:
            self._buffers[0][1].record()
        if len(self._buffers) < 2:
            buffer = torch.empty(self._size_bytes, dtype=torch.uint8, device="cpu", pin_memory=True)
            self._buffers.append((buffer, torch.cuda.Event()))  # type: ignore[no-untyped-call]
        self._buffers.reverse()
        self._free, drained = self._buffers[0]
        drained.synchronize()
