"""grpc.health.v1, which says what /ping says."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from typing import Any

from stoker.grpc._front import Front
from stoker.grpc._refusal import Refusal
from stoker.grpc._services import MESSAGES, Drain, Fields

_WATCH_INTERVAL_S = 0.25
_NOT_SERVING = {"status": "NOT_SERVING"}


class Health:
    name = "grpc.health.v1.Health"

    def __init__(self, front: Front, drain: Drain, services: Iterable[str]) -> None:
        self._front, self._drain = front, drain
        self._services = ("", *services)

    async def check(self, request: Any, context: Any) -> Fields:
        if request.service not in self._services:
            raise Refusal(404, f"There is no service {request.service[:200]!r}.")
        return await self._verdict(context)

    async def watch(self, request: Any, context: Any) -> AsyncIterator[Fields]:
        is_known, last = request.service in self._services, None
        while True:
            verdict = await self._verdict(context) if is_known else {"status": "SERVICE_UNKNOWN"}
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
        verdict = MESSAGES["grpc.health.v1.Verdict"](**await self._verdict(context))
        return {"statuses": dict.fromkeys(self._services, verdict)}

    async def _verdict(self, context: Any) -> Fields:
        return {"status": "SERVING"} if await self._front.is_ok(context, "/ping") else _NOT_SERVING
