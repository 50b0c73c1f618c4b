"""The measuring: putting a running server through its paces. It judges nothing.

The server must have one worker, so that every call meets what the last one left, and must clean
up after every job, so that its memory figures hold no garbage.
"""

import os
import signal
import time
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

from stoker._logs import Event
from stoker.common import Settings
from stoker.tools._client import CallFailed
from stoker.tools.check._answers import Answer, difference, has_values, in_common
from stoker.tools.check._caller import Caller
from stoker.tools.check._growth import LEAST_READINGS
from stoker.tools.check._record import Cancellation, Kill, Reading, Record, Sample
from stoker_handler._layout import MANIFEST, find_script, read_manifest

_MOST_CALLS = 200
_ENOUGH_GROWTH_MB = 128  # By then a leak is plain, and more would only crowd the machine.
_MOST_FALSE_STARTS = 6  # The server drops a pre-fork stage after every two.
# How far into a call to cancel it. A slow model gets only the first few.
_CANCEL_FRACTIONS = (0.1, 0.5, 0.8, 0.3, 0.65, 0.2, 0.9, 0.4, 0.03)
_LEAST_CANCELLATIONS = 3
_ENDS = ("request", "request_failed", "request_cancelled")
_POLL_S = 0.003
_LOG_WAIT_S = 10


class _Breakdown(Exception):
    """The server can no longer serve."""


def is_evidence(event: Event) -> bool:
    """False for what a chatty handler or pip could fill memory with."""
    return event["event"] not in ("handler_output", "pip_output") or event.get("logger") == "stoker"


class Drill:
    """Fills in a record, whose `events` something else must keep up with the server's log."""

    def __init__(
        self, url: str, sample: Sample, settings: Settings, budget_s: float, record: Record
    ) -> None:
        self._caller = Caller(url, sample, settings.deadline_s)
        # The server gives up on a job, a check and a start by itself, each in its own time.
        self._patience_s = settings.deadline_s + 2 * settings.load_timeout_s + 60
        self._budget_s = budget_s
        self._record = record
        self._usual: Answer = {}  # What every undisturbed call has agreed on.

    def run(self, announce: Callable[[str], None]) -> None:
        record = self._record
        try:
            self._look_around()
            announce("Calling the model")
            self._call_repeatedly()
            if record.calls[-1].error:
                return
            # First, since two workers show which parts of an answer belong to the process.
            announce("Killing its worker")
            record.kill = self._kill()
            if not record.kill.failure:
                announce("Cancelling calls")
                self._cancel_repeatedly()
        except (_Breakdown, OSError, CallFailed) as error:
            record.breakdown = str(error)

    def _look_around(self) -> None:
        record, status = self._record, self._caller.client.status()
        record.layout = _describe_layout(
            Path(status["model"]["folder"]), status["model"]["dialect"]
        )
        record.gpus = self._idle_worker()["gpus"]
        own = [gpu for gpu in status["gpus"] if gpu["uuid"] in record.gpus]
        record.gpu_total_mb = sum(gpu["total_mb"] or 0 for gpu in own)

    def _call_repeatedly(self) -> None:
        record = self._record
        call, self._usual = self._caller.call()
        while call.error == "worker_died" and len(record.false_starts) < _MOST_FALSE_STARTS:
            record.false_starts.append(call)
            self._idle_worker()
            call, self._usual = self._caller.call()
        started_at = time.monotonic()
        while True:
            record.calls.append(call)
            if call.error:
                return
            worker = self._idle_worker()
            if worker["requests"]:  # Or it is the replacement of the one that answered.
                names = {field.name for field in fields(Reading)} & worker["memory"].keys()
                record.readings.append(
                    Reading(worker["id"], **{name: worker["memory"][name] for name in names})
                )
            if self._has_called_enough(time.monotonic() - started_at):
                return
            call, answer = self._caller.call()
            self._usual = in_common(self._usual, answer)

    def _has_called_enough(self, spent_s: float) -> bool:
        count, readings = len(self._record.calls), self._record.readings
        if count < LEAST_READINGS:
            return count > 1 and spent_s > 3 * self._budget_s
        grown_mb = max((max(r.host_growth_mb, r.gpu_growth_mb) for r in readings), default=0)
        return count >= _MOST_CALLS or spent_s > self._budget_s / 2 or grown_mb > _ENOUGH_GROWTH_MB

    def _kill(self) -> Kill:
        victim = self._idle_worker()
        killed_at = time.monotonic()
        os.kill(victim["pid"], signal.SIGKILL)
        try:
            self._idle_worker(other_than=victim["id"])
        except _Breakdown as error:
            return Kill(None, str(error))
        recovery_s = time.monotonic() - killed_at
        call, answer = self._caller.call()
        if call.error:
            return Kill(recovery_s, call.message)
        change = difference(self._usual, answer)
        self._usual = in_common(self._usual, answer)
        self._record.can_compare = has_values(self._usual)
        return Kill(recovery_s, change=change)

    def _cancel_repeatedly(self) -> None:
        record, started_at = self._record, time.monotonic()
        record.cancellations = []
        # With a max_batch_delay_ms, a call spends its first part in the queue.
        queue_s = min((each["queue_ms"] for each in record.logged("request")), default=0) / 1000
        work_s = max(0.0, record.usual_call_s - queue_s)
        for tried, fraction in enumerate(_CANCEL_FRACTIONS):
            if tried >= _LEAST_CANCELLATIONS and time.monotonic() - started_at > self._budget_s / 2:
                return
            if cancellation := self._cancel(queue_s + fraction * work_s):
                record.cancellations.append(cancellation)
                if cancellation.change or record.logged("worker_killed"):
                    return

    def _cancel(self, after_s: float) -> Cancellation | None:
        """None if the call was not with a worker when its caller left."""
        self._idle_worker()
        self._caller.call_and_leave(after_s)
        left_at = time.monotonic()
        end = self._end_of_last_call()
        self._idle_worker()
        freed_s = time.monotonic() - left_at
        if end["event"] != "request_cancelled" or "worker" not in end:
            return None
        call, answer = self._caller.call()
        change = f"it fails: {call.message}" if call.error else difference(self._usual, answer)
        return Cancellation(end["worker"], after_s, freed_s, end.get("where"), change)

    def _end_of_last_call(self) -> Event:
        give_up_at = time.monotonic() + _LOG_WAIT_S
        while len(ends := self._record.logged(*_ENDS)) < self._caller.sent:
            if time.monotonic() > give_up_at:
                raise _Breakdown(
                    "The log does not say how a call ended. Does the handler flood it?"
                )
            time.sleep(_POLL_S)
        return ends[-1]

    def _idle_worker(self, other_than: int | None = None) -> Any:
        started_at = time.monotonic()
        while (waited_s := time.monotonic() - started_at) < self._patience_s:
            status = self._caller.client.status()
            if status["state"] not in ("serving", "recovering"):
                raise _Breakdown(status["reason"])
            for worker in status["workers"]:
                if worker["state"] == "idle" and worker["id"] != other_than:
                    return worker
            time.sleep(max(_POLL_S, waited_s / 50))
        raise _Breakdown(f"No worker was free for {self._patience_s:g} s.")


def _describe_layout(folder: Path, dialect: str | None) -> str:
    manifest, script = read_manifest(folder), find_script(folder)
    if manifest and dialect in ("torchserve", None) and manifest["model"].get("handler"):
        return f"{MANIFEST} names the handler {manifest['model']['handler']}"
    if script:
        return f"The handler is {str(script).removeprefix(f'{folder}/')}"
    return "There is no script, so the default handler serves the model's files"
