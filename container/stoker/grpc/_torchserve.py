"""TorchServe's inference service, as calls of /ping and /predictions."""

import json
import os
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, aclosing
from typing import Any
from urllib.parse import quote

from stoker.grpc._front import Front, Reply, model_path
from stoker.grpc._refusal import Refusal, refuse_too_many
from stoker.grpc._services import Fields
from stoker_handler._for_server import FIELD_HEADER, sequence_header

_SEQUENCE_ID = sequence_header("id", os.environ).lower()
# TorchServe's callers send these among the inputs, and its handlers look for them in the headers.
_SEQUENCE_START, _SEQUENCE_END = (sequence_header(x, os.environ) for x in ("start", "end"))
# A script chooses its formats by these. gRPC keeps `content-type` for itself.
_HEADERS_BY_METADATA = {"x-content-type": "Content-Type", "accept": "Accept"}


class TorchServe:
    name = "org.pytorch.serve.grpc.inference.InferenceAPIsService"

    def __init__(self, front: Front) -> None:
        self._front = front

    async def ping(self, request: Any, context: Any) -> Fields:
        status = "Healthy" if await self._front.is_ok(context, "/ping") else "Unhealthy"
        return {"health": json.dumps({"status": status}, indent=2) + "\n"}

    async def predictions(self, request: Any, context: Any) -> Fields:
        async with self._predict(request, context) as reply:
            return {"prediction": await reply.body(), "sequence_id": reply.header(_SEQUENCE_ID)}

    async def stream_predictions(self, request: Any, context: Any) -> AsyncGenerator[Fields, None]:
        async with self._predict(request, context) as reply:
            async for chunk in reply.chunks():
                yield {"prediction": chunk, "sequence_id": reply.header(_SEQUENCE_ID)}

    async def stream_predictions2(self, request: Any, context: Any) -> AsyncIterator[Fields]:
        try:
            if not (request.sequence_id or _says(request, _SEQUENCE_START)):
                raise Refusal(400, f"Send a sequence_id, or the input {_SEQUENCE_START} as true.")
            async with aclosing(self.stream_predictions(request, context)) as replies:
                async for reply in replies:
                    yield reply
        except Refusal as refusal:
            if refusal.is_denial:
                raise
            yield {"status": {"code": refusal.code.value[0], "message": refusal.message}}

    def _predict(self, request: Any, context: Any) -> AbstractAsyncContextManager[Reply]:
        body, headers = write_inputs(request.input)
        for name, value in context.invocation_metadata():
            if name in _HEADERS_BY_METADATA:
                headers.setdefault(_HEADERS_BY_METADATA[name], value)
        if request.sequence_id:
            headers[_SEQUENCE_ID] = request.sequence_id
        for mark in (_SEQUENCE_START, _SEQUENCE_END):
            if _says(request, mark):
                headers[mark] = "true"
        path = f"/predictions/{model_path(request.model_name, request.model_version)}"
        return self._front.call(context, path, body, headers)


def write_inputs(inputs: Mapping[str, bytes]) -> tuple[list[bytes], dict[str, str]]:
    """A body and its headers. A lone input is the whole body, which suits any kind of handler."""
    if len(inputs) == 1:
        ((name, value),) = inputs.items()
        if name.isascii() and name.isidentifier():
            return [value], {FIELD_HEADER: name}
    refuse_too_many(len(inputs))
    boundary, body = secrets.token_hex(16), []
    for name in sorted(inputs):
        parameter = f"name*=UTF-8''{quote(name, safe='')}" if name else 'name=""'
        head = f"--{boundary}\r\nContent-Disposition: form-data; {parameter}\r\n\r\n"
        body += [head.encode(), inputs[name], b"\r\n"]
    body.append(f"--{boundary}--\r\n".encode())
    return body, {"Content-Type": f"multipart/form-data; boundary={boundary}"}


def _says(request: Any, mark: str) -> bool:
    return mark in request.input and request.input[mark].lower() == b"true"
