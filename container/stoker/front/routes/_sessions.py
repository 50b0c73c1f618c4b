"""How SageMaker's, TorchServe's and Triton's callers name a session."""

import os
import secrets
from collections import ChainMap

from stoker.common import Failure
from stoker.pool import Invocation, Pool, SessionCall
from stoker_handler._for_server import NEW_SESSION, SESSION_ID, sequence_header

SESSION_HEADER = SESSION_ID.upper()
_LONGEST_ID_CHARS = 256


def read_session(invocation: Invocation, pool: Pool) -> SessionCall | None:
    headers = invocation.headers
    if not pool.model.has_sequences or invocation.operation == "describe":
        session_id = _id_in(headers.get(SESSION_HEADER, ""))
        return SessionCall(session_id) if session_id else None
    id_header, start_header = (_header(part, pool) for part in ("id", "start"))
    if not (session_id := _id_in(headers.get(id_header, ""))):
        session_id = headers[id_header] = f"ts-seq-{pool.session_prefix}{secrets.token_hex(16)}"
        headers[start_header] = "true"
    opens = headers.get(start_header, "").lower() == "true"
    return SessionCall(session_id, is_sequence=True, opens=opens, opens_if_unknown=True)


def close_ended_sequences(invocation: Invocation, pool: Pool) -> None:
    """A TorchServe handler names them in a header of its reply."""
    end_header = _header("end", pool)
    for name, value in (invocation.reply_headers or {}).items():
        if name.upper() == end_header:
            for session_id in value.split(";"):
                pool.close_session(session_id.strip())


def triton_sequence(sequence_id: int | str, *, starts: bool, ends: bool) -> SessionCall | None:
    if sequence_id:
        return SessionCall(_checked(str(sequence_id)), is_sequence=True, opens=starts, closes=ends)
    if starts or ends:
        raise Failure("bad_input", "sequence_start and sequence_end need a sequence_id.")
    return None


def _id_in(value: str) -> str:
    """Callers are given an id with its expiry, and may send both back."""
    session_id = _checked(value.partition(";")[0].strip())
    return "" if session_id == NEW_SESSION else session_id


def _checked(session_id: str) -> str:
    if len(session_id) > _LONGEST_ID_CHARS:
        raise Failure("bad_input", f"A session's id has at most {_LONGEST_ID_CHARS} characters.")
    return session_id


def _header(part: str, pool: Pool) -> str:
    return sequence_header(part, ChainMap(dict(pool.model.environ), os.environ)).upper()
