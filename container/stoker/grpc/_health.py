"""grpc.health.v1, which says what /ping says."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from stoker.grpc._front import Front
from stoker.grpc._open_inference import OpenInference
from stoker.grpc._refusal import Refusal
from stoker.grpc._services import MESSAGES, Drain, Fields
from stoker.grpc._torchserve import TorchServe

# These differ only under `stoker torchserve`, whose /ping needs a token and passes during a load.
_PATHS = {"": "/ping", TorchServe.name: "/ping", OpenInference.name: "/v2/health/ready"}
_Verdict = MESSAGES["grpc.health.v1.Verdict"]
_WATCH_INTERVAL_S = 0.25
_NOT_SERVING = {"status": "NOT_SERVING"}


class Health:
    name = "grpc.health.v1.Health"

    def __init__(self, front: Front, drain: Drain) -> None:
        self._front, self._drain = front, drain

    async def check(self, request: Any, context: Any) -> Fields:
        if request.service not in _PATHS:
            raise Refusal(404, f"There is no service {request.service[:200]!r}.")
        return await self._verdict(request.service, context)

    async def watch(self, request: Any, context: Any) -> AsyncIterator[Fields]:
        is_known, last = request.service in _PATHS, None
        while True:
            verdict = await self._verdict(request.service, context)
            if verdict != last:
                yield (last := verdict)
            try:
                async with self._drain.waiting():
                    await asyncio.sleep(_WATCH_INTERVAL_S)
            except Refusal:
                if is_known and last != _NOT_SERVING:
                    yield _NOT_SERVING
                raise

    async def list(self, request: Any, context: Any) -> Fields:
        return {
            "statuses": {name: _Verdict(**await self._verdict(name, context)) for name in _PATHS}
        }

    async def _verdict(self, service: str, context: Any) -> Fields:
        if service not in _PATHS:
            return {"status": "SERVICE_UNKNOWN"}
        is_ok = await self._front.is_ok(context, _PATHS[service])
        return {"status": "SERVING"} if is_ok else _NOT_SERVING
