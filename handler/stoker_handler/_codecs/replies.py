"""Writing a prediction in the type that the caller prefers, among those that can hold it."""

from collections.abc import Callable, Mapping
from typing import Any

from stoker_handler._codecs import arrays, images
from stoker_handler._codecs.csv_ import write_csv
from stoker_handler._codecs.json_ import write_json
from stoker_handler._errors import NotAcceptable
from stoker_handler._media_types import (
    BINARY,
    CSV,
    JSON,
    JSON_LINES_TYPES,
    NPY,
    SAFETENSORS_TYPES,
    choose_type,
)

_SDK_ADVICE = (
    "The SageMaker SDK's PyTorchPredictor asks for NPY by default: give it "
    "deserializer=JSONDeserializer(). "
)
_ANY_IMAGE = "image/x-image"  # The Hugging Face toolkit's name.
_BINARY_TYPES = (NPY, *SAFETENSORS_TYPES, *images.FORMATS, BINARY, _ANY_IMAGE)
WRITTEN_TYPES = (JSON, *JSON_LINES_TYPES, CSV, *_BINARY_TYPES)


def write_reply(
    prediction: Any,
    accept: str,
    *,
    to_json: Callable[[Any], bytes] = write_json,
    record_count: int | None = None,
    with_header: bool | None = None,
) -> tuple[bytes, str]:
    """The body and its type. `record_count` is how many records came in, if that is known."""
    if isinstance(prediction, bytes | bytearray):
        return bytes(prediction), choose_type(accept, [BINARY])
    if accept == JSON:
        return to_json(prediction), JSON
    offers, reasons = list(WRITTEN_TYPES), ""
    while True:
        try:
            media_type = choose_type(accept, offers)
        except NotAcceptable as error:
            raise NotAcceptable(f"{reasons}{error}") from None
        if media_type == JSON:
            return to_json(prediction), JSON
        if media_type in JSON_LINES_TYPES:
            records = _as_records(prediction, record_count)
            return b"".join(to_json(record) + b"\n" for record in records), media_type
        if media_type == CSV:
            return write_csv(_as_records(prediction, record_count), with_header=with_header), CSV
        try:
            return _write_binary(prediction, media_type), media_type
        except (TypeError, ValueError) as error:
            advice = _SDK_ADVICE if media_type == NPY else ""
            reasons = reasons or f"The result does not fit {media_type}: {error}. {advice}"
            offers.remove(media_type)


def _write_binary(prediction: Any, media_type: str) -> bytes:
    if media_type == NPY:
        return arrays.write_npy(prediction)
    if media_type in SAFETENSORS_TYPES:
        return arrays.write_safetensors(prediction)
    if media_type == BINARY:
        return prediction.encode() if isinstance(prediction, str) else arrays.write_raw(prediction)
    return images.write_image(prediction, "image/png" if media_type == _ANY_IMAGE else media_type)


def _as_records(prediction: Any, record_count: int | None) -> list[Any]:
    records = _split(prediction)
    # A model that squeezes its output has still answered just one record.
    return [prediction] if record_count == 1 and len(records) != 1 else records


def _split(prediction: Any) -> list[Any]:
    if isinstance(prediction, Mapping | tuple):
        is_named = isinstance(prediction, Mapping)
        columns = list(prediction.values() if isinstance(prediction, Mapping) else prediction)
        lengths = {len(column) if _is_sequence(column) else None for column in columns}
        if len(lengths) != 1 or None in lengths:
            return [prediction]
        rows = zip(*map(_split, columns), strict=True)
        return [dict(zip(prediction, row, strict=True)) if is_named else row for row in rows]
    if not _is_sequence(prediction):
        return [prediction]
    return prediction if isinstance(prediction, list) else list(prediction.tolist())


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list) or (hasattr(value, "tolist") and getattr(value, "ndim", 0) > 0)
