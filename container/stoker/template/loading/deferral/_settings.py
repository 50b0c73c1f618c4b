"""torch's settings that bear on what a GPU computes. A load may change them as it goes."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import Any

import torch

from stoker.template.loading.deferral._storages import names

Settings = dict[str, Any]


def _attribute(path: str) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    owner, _, name = path.rpartition(".")
    return (
        partial(attrgetter(path), torch.backends),
        lambda value: setattr(attrgetter(owner)(torch.backends), name, value),
    )


# How each is read and set. The older names for TF32 come first, since they set the newer too.
_ACCESSORS: dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]] = {
    "grad": (torch.is_grad_enabled, torch._C._set_grad_enabled),
    "dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "autocast": (torch.is_autocast_enabled, torch.set_autocast_enabled),
    "autocast_dtype": (
        partial(torch.get_autocast_dtype, "cuda"),
        partial(torch.set_autocast_dtype, "cuda"),
    ),
    "deterministic": (
        lambda: (
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
        ),
        lambda pair: torch._C._set_deterministic_algorithms(pair[0], warn_only=pair[1]),
    ),
    "matmul": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    "cudnn_tf32": _attribute("cudnn.allow_tf32"),
    **{
        f"{kind}_attention": (
            getattr(torch.backends.cuda, f"{kind}_sdp_enabled"),
            getattr(torch.backends.cuda, f"enable_{kind}_sdp"),
        )
        for kind in ("flash", "mem_efficient", "math", "cudnn")
    },
    **{
        path: _attribute(path)
        for path in names("""
            cudnn.enabled cudnn.benchmark cudnn.deterministic cudnn.conv.fp32_precision
            cuda.matmul.fp32_precision cuda.matmul.allow_fp16_accumulation
            cuda.matmul.allow_fp16_reduced_precision_reduction
            cuda.matmul.allow_bf16_reduced_precision_reduction
        """)
    },
}


def read_settings() -> Settings:
    return {name: value for name in _ACCESSORS if (value := _read(name)) is not None}


def apply_settings(settings: Settings) -> None:
    for name, value in settings.items():
        if _read(name) != value:
            _ACCESSORS[name][1](value)


def _read(name: str) -> Any:
    # Older versions of torch lack some. Newer ones refuse an old name once its new one is used.
    with suppress(AttributeError, RuntimeError):
        return _ACCESSORS[name][0]()
    return None
