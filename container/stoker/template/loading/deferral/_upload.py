"""A worker's part: sending each storage to its GPU once, and pointing the tensors at it."""

import torch

from stoker.common import MB
from stoker.template.loading.deferral._storages import view_of

_PIECE_BYTES = 32 * MB


def upload(groups: list[list[torch.Tensor]]) -> None:
    """The tensors stay the same objects, so globals, closures and tied weights all follow."""
    if not groups:
        return
    staging = _Staging(sum(group[0].untyped_storage().nbytes() for group in groups))
    while groups:  # Each is let go of in turn, which unmaps it.
        tensors = groups.pop(0)
        source = torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensors[0].untyped_storage())
        target = torch.empty(len(source), dtype=torch.uint8, device="cuda")
        staging.send(source, target)
        for tensor in tensors:
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = view_of(target.untyped_storage(), tensor)
    torch.cuda.synchronize()


class _Staging:
    """Two pinned buffers, so that one is filled from the host while the GPU drains the other."""

    def __init__(self, total_bytes: int) -> None:
        size_bytes = max(1, min(_PIECE_BYTES, total_bytes))
        self._buffers = [
            (
                torch.empty(size_bytes, dtype=torch.uint8, device="cpu", pin_memory=True),
                torch.cuda.Event(),  # type: ignore[no-untyped-call]
            )
            for _ in range(2)
        ]
        self._free = self._buffers[0][0]

    def send(self, source: torch.Tensor, target: torch.Tensor) -> None:
        while len(source):
            if not len(self._free):
                self._swap()
            size_bytes = min(len(source), len(self._free))
            piece, self._free = self._free[:size_bytes], self._free[size_bytes:]
            target[:size_bytes].copy_(piece.copy_(source[:size_bytes]), non_blocking=True)
            source, target = source[size_bytes:], target[size_bytes:]

    def _swap(self) -> None:
        self._buffers[0][1].record()
        self._buffers.reverse()
        self._free, drained = self._buffers[0]
        drained.synchronize()
