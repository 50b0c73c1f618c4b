"""The Open Inference Protocol over REST, for Triton's clients. A worker reads the tensors."""

import msgspec
from flask import Blueprint, Response

import stoker
from stoker.common import MB, Failure
from stoker.front.http import Answer, Connection, Uploads, json_answer
from stoker.front.models import Models
from stoker.front.routes._invoker import Invoker
from stoker.front.routes._responses import flask_connection, inference, json_response
from stoker.front.routes._sessions import triton_sequence
from stoker.pool import Invocation
from stoker_handler._for_server import NO_INPUTS, json_size_bytes

_MODEL = "/models/<name>"
_VERSION = f"{_MODEL}/versions/<version>"
_MOST_READ_BYTES = 1 * MB  # More would hold up the front.
_SEQUENCE_ID = b'"sequence_id"'


class _Parameters(msgspec.Struct):
    timeout: float | None = None  # In microseconds.
    sequence_id: int | str | None = None
    sequence_start: bool | None = None
    sequence_end: bool | None = None


class _Outline(msgspec.Struct):
    inputs: list[msgspec.Raw] | None = None
    parameters: _Parameters | None = None


def open_inference_routes(models: Models, invoker: Invoker) -> Blueprint:
    routes = Blueprint("open_inference", __name__, url_prefix="/v2")

    @routes.get("")
    def server() -> Response:
        about = {"name": "stoker", "version": stoker.__version__}
        return json_response(
            about | {"extensions": ["binary_tensor_data", "sequence", "sequence(string_id)"]}
        )

    @routes.get("/health/live")
    def live() -> Response:
        is_live = models.health.state != "dead"
        return json_response({"live": is_live}, 200 if is_live else 503)

    @routes.get("/health/ready")
    def ready() -> Response:
        is_ready = models.health.is_ok
        return json_response({"live": is_ready, "ready": is_ready}, 200 if is_ready else 503)

    @routes.get(f"{_MODEL}/ready")
    @routes.get(f"{_VERSION}/ready")
    def model_ready(name: str, version: str | None = None) -> Response:
        is_ready = models.find(name, version).health.is_ok
        return json_response({"name": name, "ready": is_ready}, 200 if is_ready else 503)

    @routes.get(_MODEL)
    @routes.get(_VERSION)
    def metadata(name: str, version: str | None = None) -> Response:
        pool = invoker.find(flask_connection(), name, version)
        about = {"name": name, "versions": [pool.model.version], "platform": "pytorch"}
        return json_response(about | {"inputs": [], "outputs": []} | pool.signature)

    @routes.post(f"{_MODEL}/infer")
    @routes.post(f"{_VERSION}/infer")
    @inference
    def infer(connection: Connection, name: str, version: str | None = None) -> Answer:
        pool = invoker.find(connection, name, version)
        return invoker.invoke(
            connection, pool, "infer", model_name=name, prepare=_prepare, explain=explain_in_v2
        )

    return routes


def explain_in_v2(failure: Failure, request_id: str) -> Answer:
    """In this protocol `error` is text."""
    error = msgspec.json.decode(failure.body(request_id))["error"]
    answer = json_answer(failure.status, {"error": error.pop("message"), **error})
    answer.headers.append(("X-Request-Id", request_id))
    return answer


def _prepare(invocation: Invocation, uploads: Uploads) -> None:
    encoding = invocation.headers.pop("CONTENT-ENCODING", "identity").strip().lower()
    if encoding in ("gzip", "deflate"):
        uploads.decompress(invocation)
    elif encoding != "identity":
        raise Failure("unsupported_media_type", "The Content-Encoding must be gzip or deflate.")
    if not (outline := _read_outline(invocation)):
        return
    if not outline.inputs:  # It need not wait for a worker to be told so.
        raise Failure("bad_input", NO_INPUTS)
    if given := outline.parameters:
        if given.timeout and given.timeout > 0:
            invocation.shorten(given.timeout / 1e6)
        starts, ends = bool(given.sequence_start), bool(given.sequence_end)
        call = triton_sequence(given.sequence_id or 0, starts=starts, ends=ends)
        invocation.session_call = call or invocation.session_call


def _read_outline(invocation: Invocation) -> _Outline | None:
    """A fault, or a large body, is left to the worker, unless it may belong to a sequence."""
    text = b""
    try:
        size_bytes = json_size_bytes(invocation.headers, invocation.body_bytes)
        text = _first_bytes(invocation.body, size_bytes)
        if size_bytes <= _MOST_READ_BYTES or _SEQUENCE_ID in text:
            return msgspec.json.decode(text, type=_Outline) if text else _Outline()
    except (ValueError, RecursionError) as error:
        if _SEQUENCE_ID in text:
            raise Failure("bad_input", f"A sequence's request cannot be read: {error}.") from None
    return None


def _first_bytes(pieces: list[bytes], size_bytes: int) -> bytes:
    first = []
    for piece in pieces:
        first.append(piece[:size_bytes])
        size_bytes -= len(first[-1])
    return b"".join(first)
