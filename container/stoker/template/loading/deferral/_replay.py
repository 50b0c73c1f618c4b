"""A worker's part: doing on its GPU what the load did, and pointing the stand-ins at the result."""

from functools import cache
from typing import Any

import torch

from stoker.ipc import wire
from stoker.template.loading.deferral._layout import Layout, leaves, substitute
from stoker.template.loading.deferral._recording import Place, Recording, Step
from stoker.template.loading.deferral._settings import apply_settings, read_settings
from stoker.template.loading.deferral._staging import Staging
from stoker.template.loading.deferral._storages import Block
from stoker.worker import describe
from stoker_handler._for_server import LoadError


class WentOtherwise(LoadError):
    """The GPU did not do as the load was told, so each worker must load for itself."""

    cause = wire.MIXED_DEVICES


class Replay:
    """Each step and block is let go of in turn, so it takes no more memory than the load would."""

    def __init__(
        self, recording: Recording, groups: list[tuple[Block, list[torch.Tensor]]], size_bytes: int
    ) -> None:
        self._recording = recording
        self._groups = groups
        self._staging = Staging(size_bytes)

    def __call__(self) -> None:
        final_settings = read_settings()
        with torch._C.DisableTorchFunction(), torch.inference_mode(False):
            while self._recording.steps:
                self._replay(self._recording.steps.popleft())
            apply_settings(final_settings)
            while self._groups:
                block, tensors = self._groups.pop(0)
                storage = self._on_gpu(block)
                # They stay the same objects, so globals, closures and tied weights all follow.
                for tensor in tensors:
                    with torch.inference_mode(tensor.is_inference()):
                        tensor.data = Layout.of(tensor).view(storage)
        self._staging.finish()

    def _replay(self, step: Step) -> None:
        tensor_at = cache(lambda place: place.layout.tensor(self._on_gpu(place.block)))
        args, kwargs = substitute(step.arguments, lambda e: tensor_at(e) if type(e) is Place else e)
        apply_settings(step.settings)
        try:
            results = leaves(step.function(*args, **kwargs))
            for place, result in zip(step.results, results, strict=True):
                if place:
                    self._take(place, result)
        except torch.OutOfMemoryError:
            raise  # A load of the worker's own would fare no better.
        except Exception as error:  # The load might have caught it.
            raise WentOtherwise(
                f"{step.origin} did not run as expected on the GPU: {describe(error)}"
            ) from error

    def _take(self, place: Place, result: Any) -> None:
        block, expected, found = place.block, place.layout, Layout.of(result)
        is_alike = found[:4] == expected[:4]
        if not result.is_cuda or found[:2] != expected[:2]:
            raise TypeError(f"its result is a {result.type()} of shape {found.shape}")
        if self._recording.has_shown_strides and not is_alike:
            raise TypeError(f"its result has the strides {found.strides}")
        storage = result.untyped_storage()
        if block.on_gpu is None and is_alike and storage.nbytes() >= block.size_bytes:
            block.on_gpu = storage
        else:  # The load has made its views of it already.
            expected.view(self._on_gpu(block)).copy_(result.detach())

    def _on_gpu(self, block: Block) -> torch.UntypedStorage:
        if block.on_gpu is None:
            target = torch.empty(block.size_bytes, dtype=torch.uint8, device="cuda")
            if block.on_host is not None:
                source = torch.empty(0, dtype=torch.uint8, device="cpu").set_(block.on_host)
                self._staging.send(source, target)
            block.on_gpu, block.on_host = target.untyped_storage(), None
        return block.on_gpu
