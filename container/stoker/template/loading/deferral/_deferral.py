"""A deferred load, from its start to the upload that it leaves for each worker."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from traceback import walk_stack, walk_tb
from typing import Self

import torch
from torch.overrides import _get_current_function_mode
from torch.utils._python_dispatch import _get_current_dispatch_mode

from stoker.ipc import Load
from stoker.system import is_cuda_initialised
from stoker.template.loading.deferral._attempt import MOVE_IT, Attempt, CannotDefer
from stoker.template.loading.deferral._device_queries import DeviceQueries
from stoker.template.loading.deferral._file_loaders import FileLoaders
from stoker.template.loading.deferral._native_code import NativeCode
from stoker.template.loading.deferral._recording import Recording
from stoker.template.loading.deferral._replay import Replay
from stoker.template.loading.deferral._storages import Storages
from stoker.template.loading.deferral._tensor_calls import FunctionMode, TensorCalls
from stoker.template.loading.deferral._trial import OperatorMode, without_importing_the_compiler
from stoker.worker import describe
from stoker_handler._for_server import shortened

_WATCH_INTERVAL_S = 0.01
_UNWIND_S = 3.0


class Deferral:
    """Load within a `with` block. `on_stuck` must exit, if a load that has failed does not end."""

    def __init__(self, order: Load, on_stuck: Callable[[str], object]) -> None:
        self._order = order
        self._on_stuck = on_stuck
        self._attempt = attempt = Attempt(order.model_dir)
        self._storages = Storages(attempt)
        self._recording = Recording(attempt, self._storages)
        self._calls = TensorCalls(attempt, self._storages, self._recording)
        self._queries = DeviceQueries(attempt, self._storages, self._calls, order.gpus)
        self._has_ended = threading.Event()

    def __enter__(self) -> Self:
        attempt, start = self._attempt, threading.Thread.start
        watcher = threading.Thread(target=self._watch, name="stoker-deferral", daemon=True)
        watcher.start()
        attempt.cleanups.callback(watcher.join)
        attempt.cleanups.callback(self._has_ended.set)

        def start_in_modes(thread: threading.Thread) -> None:
            thread.run = self._modes()(thread.run)  # type: ignore[method-assign]
            start(thread)

        attempt.replace(threading.Thread, "start", start_in_modes)
        attempt.replace(torch.cuda.random, "_lazy_call", self._recording.add_seeding)
        self._queries.install()
        NativeCode(attempt, self._storages).install()
        FileLoaders(attempt, self._storages, self._calls).install()
        attempt.cleanups.enter_context(without_importing_the_compiler())
        attempt.cleanups.enter_context(self._modes())
        return self

    def __exit__(self, *exception: object) -> None:
        self._attempt.end()

    @property
    def has_used_gpu(self) -> bool:
        """Whether an ordinary load would have initialised CUDA by now."""
        return self._attempt.has_used_gpu

    @contextmanager
    def step(self) -> Iterator[None]:
        """Raises CannotDefer, whatever the load has made of that in the meantime."""
        attempt = self._attempt
        try:
            yield
        except CannotDefer:
            raise
        except BaseException as error:
            if not (attempt.has_used_gpu or isinstance(error, RuntimeError)):
                attempt.check()
                raise
            # It may be our doing, or for want of CUDA. If not, the ordinary load will say so.
            frames = list(walk_tb((error.__cause__ or error).__traceback__))
            what = f"raised {shortened(describe(error), 200)!r} with its uploads deferred"
            attempt.fail(what, "set preload=weights", attempt.where(reversed(frames)))
        attempt.check()

    def finish(self) -> Callable[[], None]:
        """Call last, after collecting garbage. Returns the upload, for a worker to run."""
        innermost = _get_current_function_mode(), _get_current_dispatch_mode()  # type: ignore[no-untyped-call]
        if tuple(map(type, innermost)) != (FunctionMode, OperatorMode):
            what = "enters a torch mode or device and never leaves it"
            self._attempt.give_up(what, "use torch.set_default_device", "the handler")
        self._queries.check_fit(self._order.workers_per_gpu)
        size_bytes = self._storages.size_bytes
        with torch._C.DisableTorchFunction():
            return Replay(self._recording, self._storages.hand_over(), size_bytes)

    @contextmanager
    def _modes(self) -> Iterator[None]:
        """They hold for one thread."""
        with FunctionMode(self._calls), OperatorMode(self._calls.run_operator):
            yield

    def _watch(self) -> None:
        """Native code can go to the driver unseen, and a library can swallow any exception."""
        attempt, main = self._attempt, threading.main_thread().ident or 0
        while not self._has_ended.wait(_WATCH_INTERVAL_S):
            if is_cuda_initialised():
                where = attempt.where(walk_stack(sys._current_frames()[main]))
                attempt.fail(
                    "initialises CUDA from native code", MOVE_IT, f"the code at or before {where}"
                )
            if attempt.failure and not self._has_ended.wait(_UNWIND_S):
                self._on_stuck(attempt.failure)
