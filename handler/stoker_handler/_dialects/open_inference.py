"""A request of the Open Inference Protocol, on its way to a script's `predict_fn` and back."""

import gzip
import zlib
from typing import Any

from stoker_handler._codecs.inference_replies import write_inference_reply
from stoker_handler._codecs.inference_requests import BYTES, NamedTensors, read_inference_request
from stoker_handler._codecs.json_ import read_json
from stoker_handler._errors import BadInput
from stoker_handler._media_types import BINARY, JSON
from stoker_handler._open_inference import JSON_SIZE_HEADER, SAGEMAKER_TYPE, json_size_bytes
from stoker_handler._protocol import HandlerRequest

_COMPRESSORS: dict[str, Any] = {"gzip": gzip.compress, "deflate": zlib.compress}
_COMPRESSION_LEVEL = 1


def has_sagemakers_type(request: HandlerRequest) -> bool:
    return request.headers.get("CONTENT-TYPE", "").startswith(SAGEMAKER_TYPE)


def cannot_take_tensors(handler: str) -> BadInput:
    return BadInput(f"{handler} takes bodies, not named tensors. Call it at /invocations.")


def read_tensors(request: HandlerRequest) -> NamedTensors:
    size_bytes = json_size_bytes(request.headers, len(request.body))
    tensors, request.reply_plan = read_inference_request(request.body, size_bytes)
    if request.reply_plan.parameters.sequence_id and not request.session:
        raise BadInput("A sequence_id works only at /v2. Here, use SageMaker's sessions.")
    return tensors


def read_as_json(request: HandlerRequest) -> Any:
    """With every input's values in its `data`, for code that knows no binary tensors."""
    size_bytes = json_size_bytes(request.headers, len(request.body))
    sent = read_json(request.body[:size_bytes])
    if size_bytes < len(request.body) or request.header(JSON_SIZE_HEADER):
        tensors, _ = read_inference_request(request.body, size_bytes)
        for each in sent["inputs"]:
            if (each.get("parameters") or {}).pop("binary_data_size", None) is not None:
                values = tensors[each["name"]].ravel().tolist()
                each["data"] = list(map(_as_text, values)) if each["datatype"] == BYTES else values
    return sent


def _as_text(element: bytes) -> str | bytes:
    """What is not text, such as an image, stays as it is."""
    try:
        return element.decode()
    except UnicodeDecodeError:
        return element


def write_tensors(prediction: Any, request: HandlerRequest, model_name: str) -> bytes:
    head, binary = write_inference_reply(prediction, request.reply_plan, model_name)
    content_type = BINARY if binary else JSON
    if binary:
        request.set_reply_header(JSON_SIZE_HEADER, str(len(head)))
        if has_sagemakers_type(request):
            content_type = f"{SAGEMAKER_TYPE};json-header-size={len(head)}"
    request.set_reply_header("Content-Type", content_type)
    body = b"".join([head, *binary])
    # SageMaker would drop the header that says so.
    accepted = request.header("Accept-Encoding") if request.operation == "infer" else None
    for encoding in (each.strip() for each in (accepted or "").lower().split(",")):
        if encoding in _COMPRESSORS:
            request.set_reply_header("Content-Encoding", encoding)
            return bytes(_COMPRESSORS[encoding](body, _COMPRESSION_LEVEL))
    return body
