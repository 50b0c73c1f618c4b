"""The other servers' error classes, as Stoker's refusals.

Classes are known by name, so that none of their packages has to be imported, or even present.
"""

import re
from traceback import walk_tb
from typing import Any

from stoker_handler._errors import (
    BadInput,
    NotAcceptable,
    RequestError,
    UnsupportedMediaType,
)

_DAMAGE = re.compile(
    r"truncated|broken|data stream|decoder error|(could not|failed to) .*decode|Out of bound read",
    re.IGNORECASE,
)
_CODES = {
    404: "not_found",
    406: "not_acceptable",
    413: "payload_too_large",
    415: "unsupported_media_type",
    503: "unavailable",
}


def as_refusal(error: Exception, *, is_about_reply: bool = False) -> RequestError | None:
    """The refusal that another server's exception stands for, if it is one of theirs."""
    names = {kind.__name__ for kind in type(error).__mro__}
    message = str(getattr(error, "message", error))
    if "BaseInferenceToolkitError" in names:
        return _refusal(getattr(error, "status_code", None), message)
    if "PredictionException" in names:  # TorchServe's, or Multi Model Server's.
        return _refusal(getattr(error, "error_code", None), message)
    if "UnsupportedFormatError" in names:
        return (NotAcceptable if is_about_reply else UnsupportedMediaType)(message.split("\n")[0])
    if "UnidentifiedImageError" in names:
        return BadInput("The body is not an image in a format that Pillow knows.")
    if "DecompressionBombError" in names or _is_about_a_damaged_image(error):
        refusal = BadInput(f"The image is damaged, cut short or too large: {message}")
        refusal.is_inferred = True
        return refusal
    return None


def _is_about_a_damaged_image(error: Exception) -> bool:
    """Pillow and torchvision have no class for that. An errno would mean a fault of the disk."""
    if not isinstance(error, OSError | SyntaxError | RuntimeError) or getattr(error, "errno", None):
        return False
    modules = [frame.f_globals.get("__name__") for frame, _ in walk_tb(error.__traceback__)]
    is_decoding = any(str(name).startswith(("PIL.", "torchvision.io")) for name in modules)
    return is_decoding and bool(_DAMAGE.search(str(error)))


def _refusal(status: Any, message: str) -> RequestError:
    refusal = RequestError(message)
    if isinstance(status, int) and 400 <= status <= 599:
        refusal.status = int(status)
        refusal.code = _CODES.get(status, "bad_input" if status < 500 else "handler_error")
    return refusal
