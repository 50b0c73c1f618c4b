"""What a handler returned as its body, as bytes that cannot change and are what their type says."""

import io
from collections.abc import Iterator
from typing import Any

import torch

from stoker_handler import _media_types as types
from stoker_handler._codecs.images import FORMATS, is_image
from stoker_handler._codecs.json_ import write_json
from stoker_handler._codecs.replies import WRITTEN_TYPES, write_reply
from stoker_handler._errors import NotAcceptable
from stoker_handler._protocol import HandlerRequest

TEXT = "text/plain; charset=utf-8"
_NEVER_TEXT = (types.NPY, *types.SAFETENSORS_TYPES, *FORMATS)


def contents_of(value: Any) -> Any:
    """A buffer's bytes, or all of a file: one that has just been written stands at its end."""
    if isinstance(value, io.IOBase) and value.seekable():
        value.seek(0)
        return value.read()
    return bytes(value) if isinstance(value, bytearray | memoryview) else value


def write_body(value: Any, request: HandlerRequest, accepted: str) -> bytes | Iterator[bytes]:
    """The reply has the type that the handler set, or else `accepted` if the body suits that."""
    named = request.reply_header("Content-Type") if request.reply_headers else None
    if isinstance(value := contents_of(value), Iterator):
        request.set_reply_header("Content-Type", named or accepted)
        return _write_chunks(value, request, named, accepted)
    body, content_type = _write(value, named, accepted, b"")
    request.set_reply_header("Content-Type", content_type)
    return body


def _write_chunks(
    items: Iterator[Any], request: HandlerRequest, named: str | None, accepted: str
) -> Iterator[bytes]:
    try:
        for index, item in enumerate(items):
            if not index and (label := request.reply_header("Content-Type")) != accepted:
                named = label  # A generator can set it only once it runs.
            chunk, content_type = _write(contents_of(item), named, accepted, b"\n")
            if not index:
                request.set_reply_header("Content-Type", named := content_type)
            yield chunk
    finally:
        getattr(items, "close", lambda: None)()


def _write(value: Any, named: str | None, accepted: str, line_end: bytes) -> tuple[bytes, str]:
    label = named or accepted
    if isinstance(value, bytes):
        return value, label
    media_type = types.bare_type(types.preferred_type(label))
    if isinstance(value, str):
        if media_type in _NEVER_TEXT:
            return value.encode(), types.JSON if value.startswith(("{", "[")) else TEXT
        return value.encode(types.parameter_of(label, "charset") or "utf-8"), label
    is_plain = not (hasattr(value, "tolist") or is_image(value))
    is_text = media_type.startswith("text/") and media_type != types.CSV
    is_lines = media_type in types.JSON_LINES_TYPES
    holds_plain = is_lines or media_type == types.BINARY
    if (
        is_text
        or types.is_json(media_type)
        or (is_lines and line_end)
        or (is_plain and holds_plain)
    ):
        return write_json(value) + line_end, label
    if is_plain and not named:
        return write_json(value) + line_end, types.JSON
    if media_type in WRITTEN_TYPES and media_type != types.BINARY:
        return write_reply(value, media_type)
    if isinstance(value, torch.Tensor) and not line_end and media_type.startswith("application/"):
        torch.save(value, stream := io.BytesIO())  # As TorchServe sends a tensor.
        return stream.getvalue(), label if "torch" in media_type else types.BINARY
    if media_type == types.BINARY:
        return write_reply(value, media_type)
    raise NotAcceptable(
        f"The handler returned a {type(value).__name__}, which Stoker cannot write as "
        f"{media_type[:100]}. It must return the bytes."
    )
