"""Users' text: how its bytes are read, and how it is cut to size."""

import json

_MARKED = ("utf-8-sig", "utf-16", "utf-32")
_CUT = " [cut] "


def encoding_of(data: bytes | bytearray, charset: str | None = None) -> str:
    """A declared charset is believed, unless a byte-order mark says otherwise."""
    found = json.detect_encoding(data)
    is_settled = not charset or found in _MARKED or found.startswith(f"{charset}-")
    return found if is_settled else str(charset)


def shortened(text: str, limit_chars: int) -> str:
    """Cut in the middle, since an error may give its cause first or, like TorchScript, last."""
    if len(text) <= limit_chars:
        return text
    kept = max(0, limit_chars - len(_CUT)) // 2
    return text[:kept] + _CUT + text[len(text) - kept :]
