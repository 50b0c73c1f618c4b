"""The host's calls to a container during a job: /ping, /execution-parameters and /invocations."""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from stoker.common import MB
from stoker.tools._client import (
    MOST_CONNECTIONS,
    NO_REPLY,
    CallFailed,
    Client,
    describe_error,
    raise_for_status,
)
from stoker.tools.transform._errors import JobFailed
from stoker_aws import Job
from stoker_handler._for_server import DEFAULT_PAYLOAD_MB

_START_LIMIT_S = 900
_PING_INTERVAL_S = 0.1
_FIRST_BACK_OFF_S = 0.5
_BUSY_STATUSES = (NO_REPLY, 429, 502, 503)


class Parameters(NamedTuple):
    max_concurrent: int
    is_single: bool
    max_payload_bytes: int  # 0 means no limit.


class Container:
    """Safe to call from several threads."""

    def __init__(self, url: str, job: Job) -> None:
        self._client = Client(url)
        self._job = job

    def await_ping(self, say: Callable[[str], None]) -> None:
        give_up_at, has_said_so = time.monotonic() + _START_LIMIT_S, False
        while (reply := self._client.get("/ping"))[0] != 200:
            answer = f"{self._client.url}/ping answers {describe_error(*reply)}"
            if reply[0] < 500 or time.monotonic() > give_up_at:
                raise JobFailed(answer)
            if not has_said_so:
                say(f"Waiting up to {_START_LIMIT_S} s, since {answer}")
                has_said_so = True
            time.sleep(_PING_INTERVAL_S)

    def parameters(self) -> Parameters:
        """The job's own options, then the container's, then the host's defaults."""
        job, (status, body) = self._job, self._client.get("/execution-parameters")
        with suppress(ValueError, TypeError, AttributeError):
            offered = json.loads(body) if status == 200 else {}
            concurrent = job.max_concurrent or int(offered.get("MaxConcurrentTransforms", 1))
            strategy = job.batch_strategy or offered.get("BatchStrategy", "MULTI_RECORD")
            payload_mb = job.max_payload_mb
            if payload_mb is None:
                payload_mb = int(offered.get("MaxPayloadInMB", DEFAULT_PAYLOAD_MB))
            if 0 <= concurrent <= MOST_CONNECTIONS and payload_mb >= 0:
                is_single = strategy.upper().startswith("SINGLE")
                return Parameters(concurrent or 1, is_single, payload_mb * MB)
        raise JobFailed(f"/execution-parameters cannot be read: {body[:200]!r}")

    def invoke(
        self, body: bytes, headers: dict[str, str], is_chunked: bool, max_retries: int
    ) -> tuple[bytes, str | None]:
        """The reply's body and type. A 4xx is not retried, since it would only come again."""
        headers, retries = headers | ({"Accept": self._job.accept} if self._job.accept else {}), 0
        while True:
            try:
                return self._invoke_once(body, headers, is_chunked)
            except CallFailed as failure:
                is_final = 400 <= failure.status < 500 and failure.status not in (408, 429)
                if retries == max_retries and failure.is_unreachable:
                    raise JobFailed(str(failure)) from None
                if retries == max_retries or is_final:
                    raise
                if failure.status in _BUSY_STATUSES:
                    time.sleep(_FIRST_BACK_OFF_S * 3**retries)
            retries += 1

    def _invoke_once(
        self, body: bytes, headers: dict[str, str], is_chunked: bool
    ) -> tuple[bytes, str | None]:
        chunks = (body[start : start + MB] for start in range(0, len(body), MB))
        sent = chunks if is_chunked else body
        with self._client.call("/invocations", sent, headers, self._job.timeout_s) as reply:
            raise_for_status(reply, least_bad_status=300)
            return bytes(reply.data), reply.headers.get("Content-Type")
