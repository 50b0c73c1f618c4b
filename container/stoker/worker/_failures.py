"""Putting a handler's exception into words, for the caller and for the log."""

import re
import sysconfig
import traceback
from collections.abc import Iterator
from types import TracebackType
from typing import Any

from stoker.common import encodable, is_our_file, to_mb
from stoker.ipc import loggable
from stoker.worker import _out_of_memory as oom
from stoker_handler._for_server import RequestError, shortened

_LIBRARY_FOLDERS = tuple(f"{sysconfig.get_path(name)}/" for name in ("stdlib", "purelib"))
_TEXT_LIMIT_CHARS = 4000
_MIXED_DEVICES = re.compile(
    r"on the same device|Input type \(.*\) and weight type"
    r"|to be on (cuda|the GPU)|(must|to) be a CUDA tensor|is on (cpu|CPU), but expected"
)


def describe(error: BaseException, *, named: bool = True, is_logged: bool = False) -> str:
    try:
        text = _without_payload(str(error), error) if is_logged else str(error)
        text = encodable(shortened(text, _TEXT_LIMIT_CHARS))
    except Exception:
        text = ""
    name = type(error).__name__
    return f"{name}: {text}" if named and text else text or name


def causes_of(error: BaseException | None) -> Iterator[BaseException]:
    """The error itself, and those that led to it."""
    # Follow at most 16 causes, because exceptions can name each other as their cause.
    for _ in range(16):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__


def is_about_mixed_devices(error: BaseException) -> bool:
    for each in causes_of(error):
        if isinstance(each, RuntimeError) and _MIXED_DEVICES.search(text := describe(each)):
            # A convolution has the same words for types that differ on one device.
            return "Input type" not in text or text.count("torch.cuda.") == 1
    return False


def function_that_raised(error: BaseException) -> str | None:
    """The user's outermost function in the traceback. None if we called a library, such as json."""
    first = _first_of_the_users(error)
    code = first.tb_frame.f_code if first else None
    return code.co_name if code and not code.co_filename.startswith(_LIBRARY_FOLDERS) else None


def _first_of_the_users(error: BaseException) -> TracebackType | None:
    first = error.__traceback__
    while first and is_our_file(first.tb_frame.f_code.co_filename):
        first = first.tb_next
    return first


def format_traceback(error: BaseException) -> str:
    first = _first_of_the_users(error) or error.__traceback__
    text = "".join(traceback.format_exception(type(error), error, first))
    return loggable(_without_payload(text, error))


def _without_payload(text: str, error: BaseException | None) -> str:
    """The text, less whatever `error` or its causes quote from the request's body."""
    for each in causes_of(error):
        if isinstance(each, RequestError) and each.quotation:
            text = text.replace(each.quotation, "[not logged]")
    return text


def out_of_memory_evidence(
    shortage: oom.Shortage, allocator: dict[str, int], *, is_on_gpu: bool
) -> dict[str, Any]:
    diagnosis = oom.diagnose(shortage)
    return {
        "diagnosis": diagnosis.name,
        "hint": diagnosis.advice,
        "ran_out_on": "gpu" if is_on_gpu else "host",
        "wanted_mb": to_mb(shortage.wanted_bytes) or None,
        "request_mb": to_mb(shortage.used_bytes),
        "growth_mb": to_mb(shortage.growth_bytes),
        "allocator": {
            key.replace("_bytes", "_mb"): to_mb(value) if key.endswith("_bytes") else value
            for key, value in allocator.items()
        }
        or None,
    }
