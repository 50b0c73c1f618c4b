"""Content-Type and Accept headers, and the types of files."""

import mimetypes
from collections.abc import Sequence
from functools import lru_cache
from pathlib import PurePath

from stoker_handler._errors import NotAcceptable

JSON = "application/json"
CSV = "text/csv"
NPY = "application/x-npy"
BINARY = "application/octet-stream"
GZIP_MAGIC = b"\x1f\x8b\x08"
JSON_LINES_TYPES = (
    "application/jsonlines",
    "application/x-jsonlines",
    "application/jsonl",
    "application/x-ndjson",
)
SAFETENSORS_TYPES = ("application/x-safetensors", "application/safetensors")

# The spellings that SageMaker's SDK and toolkits use, where mimetypes has another or none.
_TYPES_BY_SUFFIX = {
    ".avif": "image/avif",
    ".jsonl": JSON_LINES_TYPES[0],
    ".npy": NPY,
    ".safetensors": SAFETENSORS_TYPES[0],
    ".webp": "image/webp",
}


def type_of_file(name: str) -> str:
    """The media type that a file's suffix stands for."""
    suffix = PurePath(name).suffix.lower()
    return _TYPES_BY_SUFFIX.get(suffix) or mimetypes.guess_type(f"file{suffix}")[0] or BINARY


def bare_type(content_type: str | None) -> str:
    """A Content-Type in lower case and without its parameters."""
    return (content_type or "").partition(";")[0].strip().lower()


def parameter_of(content_type: str | None, name: str) -> str | None:
    """The value of a parameter, such as `charset`."""
    if not content_type or ";" not in content_type:
        return None
    return _parameters(content_type).get(name)


def is_json(media_type: str) -> bool:
    return media_type in (JSON, "text/json") or media_type.endswith("+json")


def is_image_type(media_type: str) -> bool:
    return media_type.startswith("image/") or media_type == "application/x-image"


@lru_cache(maxsize=128)
def preferred_type(accept: str) -> str:
    """The one type that best stands for an Accept header, to label a reply that names none."""
    if not any(mark in accept for mark in (",", "*", "q=")):
        return accept
    from werkzeug.http import parse_accept_header

    ranked = (bare_type(item) for item, q in parse_accept_header(accept) if q > 0)
    return next((item for item in ranked if "*" not in item), BINARY)


def choose_type(accept: str | None, offers: Sequence[str]) -> str:
    """The offer that an Accept header prefers; the first one if it has no preference.

    Understands lists, wildcards and q values. Raises NotAcceptable if no offer fits.
    """
    if not accept:
        return offers[0]
    if accept in offers:
        return accept
    chosen = _best_match(accept, tuple(offers))
    if chosen is None:
        raise NotAcceptable(f"Cannot answer in {accept!r}. Accept one of: {', '.join(offers)}.")
    return chosen


@lru_cache(maxsize=128)
def _best_match(accept: str, offers: tuple[str, ...]) -> str | None:
    # Imported here because werkzeug takes 80 ms to load, and most callers name one exact type.
    from werkzeug.datastructures import MIMEAccept
    from werkzeug.http import parse_accept_header

    ranges = MIMEAccept([(bare_type(item), q) for item, q in parse_accept_header(accept)])
    # Among equals the caller's order decides, as under AWS's toolkit. best_match would take ours.
    fitting = [offer for offer in offers if ranges.quality(offer) > 0]
    return min(fitting, key=lambda each: (-ranges.quality(each), ranges.find(each)), default=None)


@lru_cache(maxsize=128)
def _parameters(content_type: str) -> dict[str, str]:
    from werkzeug.http import parse_options_header

    return parse_options_header(content_type)[1]
