"""AWS's binary event stream format, which botocore can read but not write. No I/O."""

import struct
from zlib import crc32

import msgspec

CONTENT_TYPE = "application/vnd.amazon.eventstream"
_STRING_TYPE = 7
_PRELUDE_BYTES = 12
_CHECKSUM_BYTES = 4


def payload_part(data: bytes) -> bytes:
    return _message("event", "PayloadPart", "application/octet-stream", data)


def model_stream_error(error_code: str, message: str) -> bytes:
    payload = msgspec.json.encode({"ErrorCode": error_code, "Message": message})
    return _message("exception", "ModelStreamError", "application/json", payload)


def _message(kind: str, name: str, content_type: str, payload: bytes) -> bytes:
    headers = (
        _header(":message-type", kind)
        + _header(f":{kind}-type", name)
        + _header(":content-type", content_type)
    )
    total_bytes = _PRELUDE_BYTES + len(headers) + len(payload) + _CHECKSUM_BYTES
    return _checked(_checked(struct.pack(">II", total_bytes, len(headers))) + headers + payload)


def _header(name: str, value: str) -> bytes:
    layout = f">B{len(name)}sBH{len(value)}s"
    return struct.pack(layout, len(name), name.encode(), _STRING_TYPE, len(value), value.encode())


def _checked(data: bytes) -> bytes:
    return data + struct.pack(">I", crc32(data))
