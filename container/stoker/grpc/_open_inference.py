"""The Open Inference Protocol, as calls of /v2."""

from collections.abc import AsyncIterator
from typing import Any

import msgspec

from stoker.grpc._front import Front, model_path
from stoker.grpc._refusal import Refusal
from stoker.grpc._services import MESSAGES, Fields
from stoker.grpc._tensors import read_reply, write_request
from stoker_handler._for_server import BINARY, JSON_SIZE_HEADER

_TRUE = MESSAGES["inference.Parameter"](bool_param=True)
_IS_FINAL = {"parameters": {"triton_final_response": _TRUE}}


class OpenInference:
    name = "inference.GRPCInferenceService"

    def __init__(self, front: Front) -> None:
        self._front = front

    async def server_live(self, request: Any, context: Any) -> Fields:
        return {"is_ok": await self._front.is_ok(context, "/v2/health/live")}

    async def server_ready(self, request: Any, context: Any) -> Fields:
        return {"is_ok": await self._front.is_ok(context, "/v2/health/ready")}

    async def model_ready(self, request: Any, context: Any) -> Fields:
        path = _path(request.name, request.version)
        return {"is_ok": await self._front.is_ok(context, f"{path}/ready")}

    async def server_metadata(self, request: Any, context: Any) -> Fields:
        return dict(msgspec.json.decode(await self._front.get(context, "/v2")))

    async def model_metadata(self, request: Any, context: Any) -> Fields:
        path = _path(request.name, request.version)
        return dict(msgspec.json.decode(await self._front.get(context, path)))

    async def model_infer(self, request: Any, context: Any) -> Fields:
        path, body = _path(request.model_name, request.model_version), write_request(request)
        headers = {"Content-Type": BINARY, JSON_SIZE_HEADER: str(len(body[0]))}
        async with self._front.call(context, f"{path}/infer", body, headers) as reply:
            answer = await reply.body()
        json_bytes = int(reply.header(JSON_SIZE_HEADER.lower()) or len(answer))
        return _identity(request) | read_reply(answer, json_bytes)

    async def model_stream_infer(self, request: Any, context: Any) -> AsyncIterator[Fields]:
        try:
            yield {"infer_response": await self.model_infer(request, context) | _IS_FINAL}
        except Refusal as refusal:
            if refusal.is_denial:
                raise
            reply = _identity(request) | _IS_FINAL
            yield {"error_message": refusal.message, "infer_response": reply}


def _path(name: str, version: str) -> str:
    return f"/v2/models/{model_path(name, version, 'versions/')}"


def _identity(request: Any) -> Fields:
    return {name: getattr(request, name) for name in ("model_name", "model_version", "id")}
