"""Loading a model in stages. The template begins; each worker does whatever is left."""

import errno
import os
from collections.abc import Callable
from typing import Any

import torch

from stoker.common import to_mb
from stoker.ipc import PreforkStage, wire
from stoker.worker._compile_cache import load_compile_cache
from stoker.worker._failures import causes_of, describe, format_traceback, is_about_mixed_devices
from stoker.worker._modes import let_modes_decorate_async_functions
from stoker.worker._out_of_memory import find_out_of_memory, is_about_the_host, wanted_bytes_in
from stoker_handler._for_server import LoadError
from stoker_handler._for_workers import Context, Handler, import_handler

# Something else has the port, lock, descriptors or disk that the load wanted.
_CROWDED = (errno.EADDRINUSE, errno.EAGAIN, errno.EMFILE, errno.ENFILE, errno.ENOSPC)


class Loader:
    def __init__(self, order: wire.Load) -> None:
        # Or transformers fetches native code from the Hub for any model that it puts on a GPU,
        # and fails where the Hub is out of reach.
        os.environ.setdefault("USE_HUB_KERNELS", "0")
        let_modes_decorate_async_functions()
        load_compile_cache(order.model_dir)
        self.order = order
        self.context = Context(order.model_dir, device=order.device)
        self.context.model_name = order.model_name or self.context.model_name
        self.stage = PreforkStage.TORCH
        self.handler: Handler | None = None
        self.upload: Callable[[], None] | None = None  # What a deferred load leaves to be done.

    def next_stage(self, limit: PreforkStage) -> PreforkStage | None:
        """The next stage that has anything to do, or None if `limit` leaves none."""
        for stage in PreforkStage:
            is_empty = stage is PreforkStage.WEIGHTS and not (
                self.handler and self.handler.can_preload
            )
            if self.stage < stage <= limit and not is_empty:
                return stage
        return None

    def load(self, stage: PreforkStage) -> None:
        if self.handler is None:
            os.chdir(self.order.model_dir)  # As under TorchServe.
            self.handler = import_handler(self.context, self.order.dialect)
            self.context.model_name = self.order.model_name or self.context.model_name
            batch_size = self.handler.batch_size(self.order.max_batch_size)
            self.context.system_properties["batch_size"] = batch_size
        elif stage is PreforkStage.WEIGHTS:
            self.handler.preload(self.context)
        else:
            self.handler.load(self.context)
        self.stage = stage

    def finish(self) -> Handler:
        if self.upload:
            self.upload()
        while stage := self.next_stage(PreforkStage.MODEL):
            self.load(stage)
        assert self.handler
        return self.handler


def load_failure(error: BaseException, *, was_deferred: bool = False) -> wire.LoadFailed:
    if was_deferred and is_about_mixed_devices(error):
        details: dict[str, Any] = {"cause": wire.MIXED_DEVICES}
        return wire.LoadFailed(describe(error), details | {"traceback": format_traceback(error)})
    if shortage := find_out_of_memory(error):
        details = {"cause": wire.OUT_OF_MEMORY, **describe_shortage(describe(shortage))}
    elif any(getattr(each, "errno", None) in _CROWDED for each in causes_of(error)):
        details = {"cause": wire.CROWDED}
    else:
        details = {"cause": error.cause if isinstance(error, LoadError) else None}
    if isinstance(error, LoadError):
        traceback = format_traceback(error.__cause__) if error.__cause__ else None
        return wire.LoadFailed(describe(error, named=False), details | {"traceback": traceback})
    return wire.LoadFailed(describe(error), details | {"traceback": format_traceback(error)})


def describe_shortage(message: str) -> dict[str, Any]:
    wanted_mb = to_mb(wanted_bytes_in(message))
    is_on_gpu = torch.cuda.is_initialized() and not is_about_the_host(message)  # type: ignore[no-untyped-call]
    return {"wanted_mb": wanted_mb or None, "ran_out_on": "gpu" if is_on_gpu else "host"}
