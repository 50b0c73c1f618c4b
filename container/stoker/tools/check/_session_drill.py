"""Finding out whether a session outlives its worker."""

import time
from collections.abc import Callable
from dataclasses import replace

from stoker.tools.check._answers import Answer, difference, in_common, without_clocks
from stoker.tools.check._caller import Caller
from stoker.tools.check._record import Record, Sample, Survival
from stoker_handler._for_server import SESSION_ID

_POLL_S, _PATIENCE_S = 0.02, 60


class _Failed(Exception):
    pass


def drill_session(
    caller: Caller,
    opening: Sample,
    following: Sample | None,
    replace_worker: Callable[[], object],
    record: Record,
) -> Survival:
    """Two sessions that stay in their worker show which parts of an answer must not change."""

    def open_one() -> str:
        call, _ = caller.call(opening)
        if not call.opened_session:
            raise _Failed(f"{opening.name} did not open a session again. {call.message}")
        return call.opened_session

    def use(session_id: str, when: str) -> Answer:
        sample = following or opening
        call, answer = caller.call(
            replace(sample, headers=sample.headers | {SESSION_ID: session_id})
        )
        if call.error:
            raise _Failed(f"A session's call failed {when}: {call.message}")
        return answer

    try:
        first, second = (use(open_one(), "in the worker that opened it") for _ in range(2))
        session_id = open_one()
        give_up_at = time.monotonic() + _PATIENCE_S
        while (now := caller.client.status()["sessions"])["on_disk"] < now["open"]:
            if unsaved := record.logged("session_not_saved"):
                raise _Failed(f"A session cannot be saved: {unsaved[0]['message']}")
            if time.monotonic() > give_up_at:
                raise _Failed(f"No session was saved in {_PATIENCE_S} s. Does a thread keep it?")
            time.sleep(_POLL_S)
        replace_worker()
        answer = use(session_id, "in a new worker")
    except _Failed as error:
        return Survival(str(error))
    change = difference(without_clocks(in_common(first, second)), answer)
    return Survival(change=change, was_used=following is not None)
