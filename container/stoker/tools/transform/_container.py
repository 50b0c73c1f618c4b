"""The host's calls to a container during a job: /ping, /execution-parameters and /invocations."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

import urllib3
from urllib3.exceptions import HTTPError, NewConnectionError, ReadTimeoutError

from stoker._units import MB
from stoker.tools._client import describe_error
from stoker.tools.transform._errors import JobFailed
from stoker.tools.transform._job import Job
from stoker_handler._protocol import DEFAULT_PAYLOAD_MB

_START_LIMIT_S = 900
_PING_INTERVAL_S = 0.1
_CONTROL_TIMEOUT_S = 10
_FIRST_BACK_OFF_S = 0.5
_MOST_CONNECTIONS = 1000
_NO_REPLY = 0  # The status that the host reports for a timeout or a broken connection.
_BUSY_STATUSES = (_NO_REPLY, 429, 502, 503)


class Parameters(NamedTuple):
    max_concurrent: int
    is_single: bool
    max_payload_bytes: int  # 0 means no limit.


class CallFailed(Exception):
    def __init__(self, status: int, reason: str, *, is_unreachable: bool = False) -> None:
        super().__init__(reason)
        self.status = status
        self.is_unreachable = is_unreachable


class Container:
    """Safe to call from several threads."""

    def __init__(self, url: str, job: Job) -> None:
        self._url = url.rstrip("/").removesuffix("/invocations")
        if "://" not in url:
            self._url = f"http://{self._url}"
        self._job = job
        self._http = urllib3.PoolManager(maxsize=_MOST_CONNECTIONS, retries=False)
        headers = {"Content-Type": job.content_type, "Accept": job.accept}
        self._headers = {name: value for name, value in headers.items() if value}

    def await_ping(self, say: Callable[[str], None]) -> None:
        give_up_at, has_said_so = time.monotonic() + _START_LIMIT_S, False
        while (reply := self._get("/ping")).status != 200:
            answer = f"{self._url}/ping answers {describe_error(reply.status, reply.data[:2048])}"
            if reply.status < 500 or time.monotonic() > give_up_at:
                raise JobFailed(answer)
            if not has_said_so:
                say(f"Waiting up to {_START_LIMIT_S} s, since {answer}")
                has_said_so = True
            time.sleep(_PING_INTERVAL_S)

    def parameters(self) -> Parameters:
        """The job's own options, then the container's, then the host's defaults."""
        job, reply = self._job, self._get("/execution-parameters")
        with suppress(ValueError, TypeError, AttributeError):
            offered = json.loads(reply.data) if reply.status == 200 else {}
            concurrent = job.max_concurrent or int(offered.get("MaxConcurrentTransforms", 1))
            strategy = job.batch_strategy or offered.get("BatchStrategy", "MULTI_RECORD")
            payload_mb = job.max_payload_mb
            if payload_mb is None:
                payload_mb = int(offered.get("MaxPayloadInMB", DEFAULT_PAYLOAD_MB))
            if 0 <= concurrent <= _MOST_CONNECTIONS and payload_mb >= 0:
                is_single = strategy.upper().startswith("SINGLE")
                return Parameters(concurrent or 1, is_single, payload_mb * MB)
        raise JobFailed(f"/execution-parameters cannot be read: {reply.data[:200]!r}")

    def invoke(self, body: bytes, is_chunked: bool, max_retries: int) -> bytes:
        """The reply's body. A 4xx is not retried, since the same input would get it again."""
        retries = 0
        while True:
            try:
                return self._invoke_once(body, is_chunked)
            except CallFailed as failure:
                is_final = 400 <= failure.status < 500 and failure.status not in (408, 429)
                if retries == max_retries and failure.is_unreachable:
                    raise JobFailed(str(failure)) from None
                if retries == max_retries or is_final:
                    raise
                if failure.status in _BUSY_STATUSES:
                    time.sleep(_FIRST_BACK_OFF_S * 3**retries)
            retries += 1

    def _invoke_once(self, body: bytes, is_chunked: bool) -> bytes:
        reply = self._request(
            "POST", "/invocations", _chunks(body) if is_chunked else body, self._job.timeout_s
        )
        if not 200 <= reply.status < 300:
            raise CallFailed(reply.status, describe_error(reply.status, reply.data[:4096]))
        return reply.data

    def _get(self, path: str) -> urllib3.BaseHTTPResponse:
        try:
            return self._request("GET", path, None, _CONTROL_TIMEOUT_S)
        except CallFailed as failure:
            raise JobFailed(str(failure)) from None

    def _request(
        self, method: str, path: str, body: bytes | Iterator[bytes] | None, timeout_s: int
    ) -> urllib3.BaseHTTPResponse:
        headers = {} if body is None else self._headers
        try:
            return self._http.request(
                method, self._url + path, body=body, headers=headers, timeout=timeout_s
            )
        except NewConnectionError:
            reason = f"No server is listening at {self._url}."
            raise CallFailed(_NO_REPLY, reason, is_unreachable=True) from None
        except ReadTimeoutError:
            raise CallFailed(_NO_REPLY, f"No reply came in {timeout_s} s.") from None
        except HTTPError as error:
            raise CallFailed(_NO_REPLY, f"The call to {self._url} failed: {error}") from None


def _chunks(body: bytes) -> Iterator[bytes]:
    return (body[start : start + MB] for start in range(0, len(body), MB))
