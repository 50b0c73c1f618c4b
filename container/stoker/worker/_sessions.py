"""The sessions that a worker has in memory. The front decides when each is saved or dropped."""

import asyncio
import errno
import secrets
import sys
import threading
from datetime import UTC, datetime, timedelta
from pathlib import Path
from time import monotonic
from typing import Any

from stoker.ipc import wire
from stoker.worker._failures import causes_of, describe
from stoker.worker._memory import keep_freed_memory
from stoker.worker._out_of_memory import find_out_of_memory
from stoker.worker._session_files import SessionFiles
from stoker_handler._for_server import (
    CLOSED_SESSION_ID,
    NEW_SESSION_ID,
    HandlerRequest,
    Session,
    SessionLost,
    call_that_started,
)

_OUR_REFERENCES = 2  # The table's, and that of the call which counts them.
_STILL_CHANGING = "A thread or task of the handler's still had it, and might have changed it."
_LONGEST_LIFE_S = 365 * 86400


class Sessions:
    def __init__(self, start: wire.Start) -> None:
        self._folder = Path(start.sessions_folder)
        self._prefix, self._idle_s = start.session_prefix, start.session_idle_s
        self.files = SessionFiles()
        self.loop: asyncio.AbstractEventLoop | None = None
        self._in_memory: dict[str, dict[Any, Any]] = {}

    def __len__(self) -> int:
        return len(self._in_memory)

    # For a request.

    def open(self) -> Session:
        session_id, key = self._prefix + secrets.token_hex(16), secrets.token_hex(16)
        return Session(session_id, key, is_new=True, data={})

    def read(self, session: Session) -> dict[Any, Any]:
        keep_freed_memory()  # With sessions in memory, growth is not reported anyway.
        path = self._folder / session.key
        if session.is_new:
            self._in_memory[session.key] = {}
        elif session.key not in self._in_memory:
            try:
                self._in_memory[session.key] = self.files.read(path)
            except Exception as error:
                if find_out_of_memory(error):
                    raise  # The file is still good.
                raise SessionLost(
                    f"The session's file cannot be read: {describe(error)}"
                ) from error
        path.unlink(missing_ok=True)  # The handler may now change the dict.
        return self._in_memory[session.key]

    def note_use(self, request: HandlerRequest) -> wire.SessionsUsed:
        named, new, opened = request.session, request.opened_session, None
        if new and new.data is not None and not new.is_closed:
            self._in_memory[new.key], opened = new.data, wire.NamedSession(new.id, new.key)
        closed_keys = [each.key for each in (named, new) if each and each.is_closed]
        has_read = bool(named and named.data is not None)
        return wire.SessionsUsed(request.slot, has_read, closed_keys, opened)

    def reply_headers(self, request: HandlerRequest) -> dict[str, str]:
        named, new, headers = request.session, request.opened_session, {}
        if named and named.is_closed and named.id.isascii() and named.id.isprintable():
            headers[CLOSED_SESSION_ID] = named.id
        if new and not new.is_closed and request.status < 400:
            expiry = datetime.now(UTC) + timedelta(seconds=min(self._idle_s, _LONGEST_LIFE_S))
            headers[NEW_SESSION_ID] = f"{new.id}; Expires={expiry:%Y-%m-%dT%H:%M:%SZ}"
        return headers

    # For the front.

    def drop(self, key: str) -> None:
        self._in_memory.pop(key, None)

    def save(self, order: wire.SaveSession) -> wire.SessionSaved:
        started_at, path = monotonic(), self._folder / order.key
        if self._may_be_changing(order.key):
            return wire.SessionSaved(order.key, 0, 0.0, _STILL_CHANGING, is_too_soon=True)
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            size_bytes = self.files.write(self._in_memory[order.key], path, order.room_bytes)
        except Exception as error:
            path.unlink(missing_ok=True)
            numbers = {getattr(each, "errno", None) for each in causes_of(error)}
            is_disk_full = bool(numbers & {errno.ENOSPC, errno.EDQUOT})
            message = (
                "There is no room to save the session. Raise max_sessions_mb or, if the disk is "
                "full, set TMPDIR to a larger one."
                if is_disk_full
                else describe(error, named=False)
            )
            return wire.SessionSaved(order.key, 0, monotonic() - started_at, message, is_disk_full)
        if order.drops:
            self.drop(order.key)
        return wire.SessionSaved(order.key, size_bytes, monotonic() - started_at)

    def _may_be_changing(self, key: str) -> bool:
        """Whether the handler has kept the dict, and has work under way that no request awaits."""
        if sys.getrefcount(self._in_memory.get(key)) <= _OUR_REFERENCES:
            return False
        calls = map(call_that_started, threading.enumerate())
        return any(calls) or bool(self.loop and asyncio.all_tasks(self.loop))
