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
    if type(value) is not bytes and isinstance(value := contents_of(value), Iterator):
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
        # Parsing the label would import Werkzeug in each new worker.
        charset = None if label.lower().endswith("utf-8") else types.parameter_of(label, "charset")
        return value.encode(charset or "utf-8"), label
    is_plain = not (hasattr(value, "tolist") or is_image(value))
    if _holds_json(media_type, is_plain=is_plain, is_chunk=bool(line_end)):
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


def _holds_json(media_type: str, *, is_plain: bool, is_chunk: bool) -> bool:
    """Arrays and images have better forms in some types than one JSON document."""
    if media_type in types.JSON_LINES_TYPES:
        return is_plain or is_chunk
    if media_type == types.BINARY:
        return is_plain
    return "json" in media_type or (media_type.startswith("text/") and media_type != types.CSV)
