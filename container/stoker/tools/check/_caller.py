"""Sending the sample to a server, and timing the reply."""

import json
import time
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from typing import Any
from urllib.parse import urlsplit

from stoker._units import MB
from stoker.tools.check._answers import Answer, AnswerReader
from stoker.tools.check._record import Call, Sample

_PATIENCE_S = 30  # On top of the deadline, by which the server always answers.


class Caller:
    def __init__(self, url: str, sample: Sample, deadline_s: float) -> None:
        self.sent = 0
        self._address = urlsplit(url).netloc
        self._sample = sample
        self._timeout_s = deadline_s + _PATIENCE_S

    def status(self) -> Any:
        with closing(HTTPConnection(self._address, timeout=_PATIENCE_S)) as connection:
            connection.request("GET", "/status")
            return json.load(connection.getresponse())

    def call(self) -> tuple[Call, Answer]:
        reader, longest_wait_s = AnswerReader(), 0.0
        started_at = heard_at = time.monotonic()
        try:
            with closing(self._send()) as connection:
                reply = connection.getresponse()
                while True:
                    chunk, now = reply.read1(MB), time.monotonic()
                    longest_wait_s, heard_at = max(longest_wait_s, now - heard_at), now
                    if not chunk:
                        break
                    reader.add(chunk)
        except (OSError, HTTPException):
            took_s = time.monotonic() - started_at
            return Call(took_s, took_s, error="broken_reply", message="The reply broke off."), {}
        duration_s, answer = heard_at - started_at, reader.answer()
        if reply.status >= 400:
            code = str(answer.get("$.error.code", reply.status))
            message = answer.get("$.error.message") or reader.head[:300].decode(errors="replace")
            return Call(duration_s, duration_s, error=code, message=str(message)), {}
        is_stream = bool(reply.chunked)
        wait_s = longest_wait_s if is_stream else duration_s
        return Call(duration_s, wait_s, reader.size_bytes, is_stream), answer

    def call_and_leave(self, after_s: float) -> None:
        """Disconnect in mid-call. Unlike a short deadline, that cancels a stream too."""
        leave_at = time.monotonic() + after_s
        with closing(self._send()) as connection:
            assert connection.sock
            # Read on meanwhile, or a stream would be paused instead of at work.
            while (left_s := leave_at - time.monotonic()) > 0:
                connection.sock.settimeout(left_s)
                try:
                    if not connection.sock.recv(MB):
                        return
                except TimeoutError:
                    return

    def _send(self) -> HTTPConnection:
        self.sent += 1
        connection = HTTPConnection(self._address, timeout=self._timeout_s)
        connection.request("POST", "/invocations", self._sample.body, self._sample.headers)
        return connection
