"""One attempt at a deferred load: whether it is still good, and if not, which line ended it."""

import sys
from traceback import walk_stack
from typing import NoReturn

from stoker.template.loading._patches import Patches, is_own

MOVE_IT = "do that in predict_fn, on first use"
PRELOAD = "read the weights in preload_fn, which still runs only once"
WARM_UP = "to warm the model up, put a sample in warmup/, and do other work on the CPU"
_LOADERS = ("transformers", "accelerate", "diffusers", "safetensors")


class CannotDefer(BaseException):
    """Not an Exception, so that few libraries swallow it. The attempt remembers it anyway."""


class Attempt(Patches):
    def __init__(self, model_dir: str) -> None:
        super().__init__(model_dir)
        self.failure: str | None = None
        self.has_used_gpu = False  # An ordinary load would have initialised CUDA by now.

    def fail(self, what: str, remedy: str, where: str) -> None:
        self.failure = self.failure or f"{where} {what}; {remedy}"

    def give_up(self, what: str, remedy: str = MOVE_IT, where: str | None = None) -> NoReturn:
        self.fail(what, remedy, where or self.where())
        raise CannotDefer(self.failure)

    def check(self) -> None:
        if self.failure:
            raise CannotDefer(self.failure)


def calling_module() -> str:
    """The module that has called into torch."""
    frames = (frame for frame, _ in walk_stack(sys._getframe(1)) if not is_own(frame))
    return next((str(frame.f_globals.get("__name__")) for frame in frames), "")


def is_called_by_a_loader() -> bool:
    """These use addresses only to find tied weights, and free memory only to plan the load."""
    return calling_module().partition(".")[0] in _LOADERS


def is_called_by_the_compiler() -> bool:
    modules = (frame.f_globals.get("__name__") for frame, _ in walk_stack(sys._getframe(1)))
    return "torch._dynamo.eval_frame" in modules
