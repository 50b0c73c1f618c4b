"""Sending the sample to a server, and timing the reply."""

import time
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from itertools import chain
from typing import Any

from stoker.common import MB
from stoker.tools._client import CallFailed, Client
from stoker.tools.check._answers import Answer, AnswerReader
from stoker.tools.check._record import Call, Sample
from stoker_handler._for_server import NEW_SESSION_ID, shortened

_PATIENCE_S = 30  # On top of the deadline, by which the server always answers.


class Caller:
    def __init__(self, url: str, deadline_s: float) -> None:
        """A `url` with a path is where the calls go. Otherwise they go to /invocations."""
        self.sent = 0
        self.client = Client(url)
        self._path = "" if self.client.url.count("/") > 2 else "/invocations"
        self._timeout_s = deadline_s + _PATIENCE_S

    def call(self, sample: Sample) -> tuple[Call, Answer]:
        call, answer = self._call(sample)
        return replace(call, sample=sample.name), answer

    def _call(self, sample: Sample) -> tuple[Call, Answer]:
        reader, longest_wait_s = AnswerReader(), 0.0
        started_at = heard_at = time.monotonic()
        try:
            with self._send(sample, self._timeout_s) as reply:
                for chunk in chain(reply.stream(MB, decode_content=False), [b""]):
                    now = time.monotonic()
                    longest_wait_s, heard_at = max(longest_wait_s, now - heard_at), now
                    reader.add(chunk)
        except CallFailed as failure:
            took_s = time.monotonic() - started_at
            return Call(took_s, took_s, error="broken_reply", message=failure.message), {}
        duration_s, answer = heard_at - started_at, reader.answer()
        if reply.status >= 400:
            code = str(answer.get("$.error.code", reply.status))
            text = shortened(reader.head.decode(errors="replace"), 300)
            message = answer.get("$.error.message") or text
            return Call(duration_s, duration_s, error=code, message=str(message)), {}
        is_stream = bool(reply.chunked)
        wait_s = longest_wait_s if is_stream else duration_s
        session_id = reply.headers.get(NEW_SESSION_ID, "").partition(";")[0] or None
        call = Call(duration_s, wait_s, reader.size_bytes, is_stream, opened_session=session_id)
        return call, answer

    def call_and_leave(self, sample: Sample, after_s: float) -> None:
        """Disconnect in mid-call. Unlike a short deadline, that cancels a stream too."""
        leave_at = time.monotonic() + after_s
        with suppress(CallFailed), self._send(sample, max(after_s, 1e-6)) as reply:
            # Read on meanwhile, or a stream would be paused instead of at work.
            chunks = reply.stream(MB, decode_content=False)
            while reply.connection and (left_s := leave_at - time.monotonic()) > 0:
                reply.connection.sock.settimeout(left_s)
                next(chunks, None)

    def _send(self, sample: Sample, timeout_s: float) -> AbstractContextManager[Any]:
        self.sent += 1
        return self.client.call(self._path, sample.body, sample.headers, timeout_s)
