"""Loading as much of the model as a fork can carry, one stage at a time."""

import gc
import os
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING

import torch

from stoker.ipc import PreforkStage, wire
from stoker.template.loading._after_fork import AfterFork
from stoker.template.loading._fork_safety import ForkInspector, Taint
from stoker.template.loading._kept_paths import kept_paths
from stoker.worker import Loader, require_cuda_build

if TYPE_CHECKING:
    from stoker.template.loading.deferral import Deferral

# Deferring leans on torch's private names. Extend the range once test_deferred.py passes there.
_TRIED_VERSIONS = ("2.7", "2.10", "2.11", "2.13", "2.14")
_ACTIVITIES = {
    PreforkStage.IMPORTS: "importing the handler",
    PreforkStage.WEIGHTS: "preloading the weights",
    PreforkStage.MODEL: "loading the model",
}


class StagedLoad:
    """`abandon` reports to the front and exits, from any thread."""

    def __init__(
        self, loader: Loader, after_fork: AfterFork, abandon: Callable[[wire.Message], object]
    ) -> None:
        self._loader = loader
        self._after_fork = after_fork
        self._abandon = abandon
        self._safe_stage = PreforkStage.TORCH  # Known to be forkable, even with nothing deferred.

    def run(self) -> wire.Message:
        order = self._loader.order
        if order.device != "cuda":
            os.environ["CUDA_VISIBLE_DEVICES"] = ""  # So that "cuda if available" agrees with us.
            return self._load(order.stage)
        require_cuda_build()
        # NVML may start a thread, and would count every GPU where a worker sees only its own.
        # The name is private. If it moves, asking for the count costs a stage, and nothing worse.
        torch.cuda._device_count_nvml = lambda: order.gpus_per_worker
        if order.stage < PreforkStage.MODEL:
            return self._load(order.stage)
        if obstacle := _find_obstacle(order):
            return self._load(PreforkStage.WEIGHTS, obstacle=obstacle)
        # Only now, so that a private name that has moved stops no server on another version.
        from stoker.template.loading.deferral import CannotDefer, Deferral

        try:
            with Deferral(order, lambda why: self._abandon(self._fallback(why))) as deferral:
                return self._load(order.stage, deferral)
        except CannotDefer as failure:
            return self._fallback(str(failure))

    def _load(
        self, limit: PreforkStage, deferral: "Deferral | None" = None, obstacle: str | None = None
    ) -> wire.Message:
        loader, after_fork = self._loader, self._after_fork
        inspector = ForkInspector(loader.order.model_dir)
        while stage := loader.next_stage(limit):
            if not (deferral and deferral.has_used_gpu):
                self._safe_stage = loader.stage
            with after_fork.loading(), deferral.step() if deferral else nullcontext():
                inspector.watch(partial(loader.load, stage))
            taint = inspector.find_taint()
            if not taint:
                paths = kept_paths(loader.order.model_dir, loader.handler)
                what = after_fork.load_files.inspect(self._safe_stage, paths)
                what = what or after_fork.randomness.inspect()
                taint = Taint(what) if what else None
            if taint:
                reason = f"{_ACTIVITIES[stage]} {taint}"
                return wire.Tainted(self._safe_stage, reason, taint.cause, taint.is_exclusive)
        gc.collect()
        if deferral:
            loader.upload = deferral.finish()
        after_fork.settle(inspector.files_being_read())
        return wire.Loaded(
            loader.stage, loader.handler.dialect if loader.handler else None, obstacle
        )

    def _fallback(self, reason: str) -> wire.Tainted:
        return wire.Tainted(self._safe_stage, reason, "gpu", is_exclusive=False)


def _find_obstacle(order: wire.Load) -> str | None:
    """Why no load could be deferred here."""
    if order.gpus_per_worker > 1:
        return "uploads are deferred only for workers that have one GPU; set gpus_per_worker=1"
    if ".".join(torch.__version__.split(".")[:2]) not in _TRIED_VERSIONS:
        tried = ", ".join(_TRIED_VERSIONS)
        return f"uploads are deferred only with torch {tried}, and this is {torch.__version__}"
    return None
