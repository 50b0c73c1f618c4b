"""The fields of URL-encoded and multipart forms, as bytes."""

import io
import re
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

from stoker_handler._codecs.text import Body
from stoker_handler._errors import BadInput, bad_input_quoting
from stoker_handler._media_types import bare_type, parameter_of

MAX_FIELDS = 1000
URL_ENCODED = "application/x-www-form-urlencoded"
FORM_TYPES = (URL_ENCODED, "multipart/form-data")
_PIECE = re.compile(r".{1,65536}[^%]*", re.DOTALL)  # It never ends within an escape.


class Field(NamedTuple):
    value: bytearray
    content_type: str = ""


def by_name(fields: Iterable[tuple[str, Field]]) -> dict[str, Field]:
    """A handler gets one value for each name, so a second would be lost."""
    named: dict[str, Field] = {}
    for name, field in fields:
        if named.setdefault(name, field).value != field.value:
            advice = " is given twice. Give each value a name of its own."
            raise bad_input_quoting("The field ", repr(name[:100]), advice)
    return named


def form_fields(body: Body, content_type: str) -> list[tuple[str, Field]]:
    if bare_type(content_type) == URL_ENCODED:
        return query_fields(body.decode("latin-1"))
    return _read_multipart(body, parameter_of(content_type, "boundary"))


def query_fields(query: str) -> list[tuple[str, Field]]:
    if query.count("&") >= MAX_FIELDS:
        raise BadInput(f"The form has more than {MAX_FIELDS} fields.")
    pairs = (pair.partition("=") for pair in query.split("&") if pair)
    return [
        (_unquote(name).decode(errors="replace"), Field(_unquote(text))) for name, _, text in pairs
    ]


def _unquote(text: str) -> bytearray:
    """In pieces, since urllib makes an object of every escape. Latin-1 carries any byte through."""
    pieces = (piece[0].replace("+", " ").encode("latin-1") for piece in _PIECE.finditer(text))
    return bytearray().join(map(unquote_to_bytes, pieces))


def _read_multipart(body: Body, boundary: str | None) -> list[tuple[str, Field]]:
    from werkzeug.exceptions import RequestEntityTooLarge
    from werkzeug.sansio import multipart

    if not boundary:
        raise BadInput("The multipart Content-Type names no boundary.")
    decoder = multipart.MultipartDecoder(boundary.encode(), max_parts=MAX_FIELDS)
    stream = io.BytesIO(body)
    fields: list[tuple[str, Field]] = []
    try:
        while not isinstance(event := decoder.next_event(), multipart.Epilogue):
            match event:
                case multipart.NeedData():
                    decoder.receive_data(stream.read(2**20) or None)
                case multipart.File(name=None) | multipart.Field(name=None):
                    raise BadInput("A part of the multipart body has no name.")
                case multipart.File(name=name, headers=headers):
                    fields.append((name, Field(bytearray(), headers.get("Content-Type", ""))))
                case multipart.Field(name=name):
                    fields.append((name, Field(bytearray())))
                case multipart.Data(data=data):
                    fields[-1][1].value.extend(data)
    except BadInput:
        raise
    except RequestEntityTooLarge:
        raise BadInput(f"The form has more than {MAX_FIELDS} fields.") from None
    except ValueError:
        raise BadInput("The multipart body is cut short, or has another boundary.") from None
    return fields
