"""The one place that decides how users' bytes become text."""

import json

_MARKED = ("utf-8-sig", "utf-16", "utf-32")


def encoding_of(data: bytes | bytearray, charset: str | None = None) -> str:
    """A declared charset is believed, unless a byte-order mark says otherwise."""
    found = json.detect_encoding(data)
    is_settled = not charset or found in _MARKED or found.startswith(f"{charset}-")
    return found if is_settled else str(charset)
