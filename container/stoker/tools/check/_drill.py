"""The measuring: putting a running server through its paces. It judges nothing.

The server must have one worker, so that every call meets what the last one left, and must clean
up after every batch, so that its memory figures hold no garbage.
"""

import os
import signal
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import fields
from itertools import takewhile
from pathlib import Path
from typing import Any

from stoker._logs import Event
from stoker.common import Settings
from stoker.tools._client import CallFailed
from stoker.tools.check._answers import (
    Answer,
    beyond_chance,
    difference,
    has_values,
    in_common,
    without_clocks,
)
from stoker.tools.check._budget import Budget
from stoker.tools.check._caller import Caller
from stoker.tools.check._contrast import OtherServer
from stoker.tools.check._growth import LEAST_READINGS
from stoker.tools.check._order import Sequence, find_dependence
from stoker.tools.check._record import Call, Cancellation, Dependence, Kill, Reading, Record, Sample
from stoker.tools.check._session_drill import drill_session
from stoker.tools.check._stray_files import StrayFiles
from stoker_handler._for_server import MANIFEST, find_endpoint_handler, find_script, read_manifest

_MOST_CALLS = 200
_ENOUGH_GROWTH_MB = 128  # By then a leak is plain, and more would only crowd the machine.
_MOST_FALSE_STARTS = 6  # The server drops a pre-fork stage after every two.
# How far into a call to cancel it. A slow model gets only the first few.
_CANCEL_FRACTIONS = (0.1, 0.5, 0.8, 0.3, 0.65, 0.2, 0.9, 0.4, 0.03)
_LEAST_CANCELLATIONS = 3
_CONVINCING_CALLS = 8
_MOST_REPLAYS = 6  # A random part is unlikely to come out the same way so often.
# How much of the budget may be gone when each phase ends.
_SHARE_FOR_CALLS, _SHARE_FOR_ORDER = 0.45, 0.85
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
        self, url: str, samples: list[Sample], settings: Settings, budget: Budget, record: Record
    ) -> None:
        self._caller = Caller(url, settings.deadline_s)
        # The server gives up on a request, a check and a start by itself, each in its own time.
        self._patience_s = settings.deadline_s + 2 * settings.load_timeout_s + 60
        self._samples = samples
        self._budget = budget
        self._record = record
        self._usual: dict[int, Answer] = {}  # What each sample's undisturbed calls have agreed on.
        self._counts: Counter[int] = Counter()  # Of those calls.
        self._firsts: list[Answer] = []
        self._opening = Sequence()  # The first worker's first two rounds.
        record.samples = len(samples)

    def run(
        self, announce: Callable[[str], None], other: OtherServer | None, in_session: Sample | None
    ) -> None:
        record = self._record
        try:
            self._look_around()
            announce("Calling the model")
            self._call_repeatedly()
            if record.calls[-1].error:
                return
            if other:
                announce(f"Comparing its answers with those of {other.url}")
                self._contrast(other)
            start_s = record.logged("worker_ready")[-1]["start_ms"] / 1000
            has_repeated = len(record.calls) >= 2 * len(self._samples)
            if not (has_repeated and self._budget.allows(start_s + self._cost_s([0]))):
                record.unfinished += ["sessions"] * record.opens_sessions
                record.unfinished += ["recovery", "order", "cancellation"]
                return
            # First, since two workers show which parts of an answer belong to the process.
            announce("Killing its worker")
            record.kill = self._kill()
            if not record.kill.failure:
                if opening := self._sample_that_opens_a_session():
                    announce("Moving a session to a new worker")
                    record.survival = drill_session(
                        self._caller, opening, in_session, self._replace_worker, record
                    )
                announce("Changing the order of calls")
                self._reorder(record.kill.recovery_s or 0.0)
                announce("Cancelling calls")
                self._cancel_repeatedly()
        except (_Breakdown, OSError, CallFailed) as error:
            record.breakdown = str(error)

    def _sample_that_opens_a_session(self) -> Sample | None:
        names = {call.sample for call in self._record.calls if call.opened_session}
        return next((each for each in self._samples if each.name in names), None)

    def _look_around(self) -> None:
        record, status = self._record, self._caller.client.status()
        record.layout = _describe_layout(
            Path(status["model"]["folder"]), status["model"]["dialect"]
        )
        self._stray_files = StrayFiles(status["model"]["folder"])
        record.gpus = self._idle_worker()["gpus"]
        own = [gpu for gpu in status["gpus"] if gpu["uuid"] in record.gpus]
        record.gpu_total_mb = sum(gpu["total_mb"] or 0 for gpu in own)

    def _call(self, index: int) -> tuple[Call, Answer]:
        """An undisturbed call."""
        call, answer = self._caller.call(self._samples[index])
        if not call.error:
            self._usual[index] = in_common(self._usual.get(index, answer), answer)
            self._counts[index] += 1
        return call, answer

    def _reliable(self, index: int) -> Answer:
        """The parts of a sample's answer that must never change."""
        usual = without_clocks(self._usual[index])
        return usual if self._counts[index] >= _CONVINCING_CALLS else beyond_chance(usual)

    def _cost_s(self, indexes: Iterable[int]) -> float:
        return sum(self._record.usual_s(self._samples[index].name) for index in indexes)

    def _call_repeatedly(self) -> None:
        record = self._record
        while True:
            index = len(record.calls) % len(self._samples)
            call, answer = self._call(index)
            has_died = call.error == "worker_died" and not record.calls
            if has_died and len(record.false_starts) < _MOST_FALSE_STARTS:
                record.false_starts.append(call)
                self._idle_worker()
                continue
            record.calls.append(call)
            if call.error:
                return
            if len(record.calls) <= 2 * len(self._samples):
                self._opening.samples.append(index)
                self._opening.answers.append(without_clocks(answer))
                self._firsts.append(answer)
            self._take_reading()
            if not self._should_call_again():
                return

    def _take_reading(self) -> None:
        worker = self._idle_worker()
        if worker["requests"]:  # Or it is the replacement of the one that answered.
            names = {field.name for field in fields(Reading)} & worker["memory"].keys()
            memory = {name: worker["memory"][name] for name in names}
            strays = self._stray_files.find()
            self._record.stray_examples = {k: max(paths) for k, paths in strays.items() if paths}
            resources = worker["resources"] | {k: len(paths) for k, paths in strays.items()}
            self._record.readings.append(Reading(worker["id"], **memory, resources=resources))

    def _should_call_again(self) -> bool:
        record, budget = self._record, self._budget
        count, next_s = len(record.calls), record.usual_call_s
        if count < len(self._samples):
            if budget.allows(next_s, _SHARE_FOR_CALLS / 2):
                return True
            record.unfinished.append(f"{len(self._samples) - count} of the samples")
            self._samples = self._samples[:count]
        if count < 2 * len(self._samples):
            return budget.allows(next_s)
        if record.opens_sessions:  # Which would look like a leak, and fill the disk.
            return False
        if count < LEAST_READINGS:
            if not (is_allowed := budget.allows(next_s, _SHARE_FOR_CALLS)):
                record.unfinished.append("growth")
            return is_allowed
        grown_mb = max((max(r.host_growth_mb, r.gpu_growth_mb) for r in record.readings), default=0)
        is_wanted = count < _MOST_CALLS and grown_mb <= _ENOUGH_GROWTH_MB
        return is_wanted and budget.allows(next_s, _SHARE_FOR_CALLS, is_needed=False)

    def _contrast(self, other: OtherServer) -> None:
        record = self._record
        record.against = other.url
        for index, sample in enumerate(self._samples):
            if not self._budget.allows(self._cost_s([index])):
                record.unfinished.append("--against")
                return
            record.contrasts.append(other.contrast(sample, self._firsts[index], self._usual[index]))

    def _replace_worker(self) -> float:
        """The time that it takes."""
        victim = self._idle_worker()
        killed_at = time.monotonic()
        self._record.killed_workers.add(victim["id"])
        os.kill(victim["pid"], signal.SIGKILL)
        self._idle_worker(other_than=victim["id"])
        return time.monotonic() - killed_at

    def _kill(self) -> Kill:
        try:
            recovery_s = self._replace_worker()
        except _Breakdown as error:
            return Kill(None, str(error))
        usual = self._reliable(0)
        call, answer = self._call(0)
        if call.error:
            return Kill(recovery_s, call.message)
        self._record.can_compare = any(map(has_values, self._usual.values()))
        return Kill(recovery_s, change=difference(usual, answer))

    def _reorder(self, recovery_s: float) -> None:
        """Give new workers the samples in two orders, for as long as that seems to matter."""
        record, count, sequences = self._record, len(self._samples), [self._opening]

        def replay(wanted: list[Sequence]) -> bool:
            cost_s = sum(recovery_s + self._cost_s(each.samples) for each in wanted)
            if not self._budget.allows(cost_s, _SHARE_FOR_ORDER):
                return False
            for sequence in wanted:
                self._replace_worker()
                sequence.add_replay([self._answer_to(index) for index in sequence.samples])
            return True

        if count > 1:
            sequences.append(Sequence(list(reversed(range(count)))))
        found, replays, has_time = None, 0, count == 1 or replay(sequences[1:])
        while has_time and (found := find_dependence(sequences)) and replays < _MOST_REPLAYS:
            has_time = replay(sequences)
            replays += has_time
        if not has_time and not replays:
            record.unfinished.append("order")
        elif found:
            record.order = Dependence(count, replays, self._samples[found[0]].name, found[1])
        else:
            record.order = Dependence(count)

    def _answer_to(self, index: int) -> Answer:
        call, answer = self._call(index)
        if call.error:
            raise _Breakdown(f"{call.sample} failed after other calls than before: {call.message}")
        return without_clocks(answer)

    def _cancel_repeatedly(self) -> None:
        record, count = self._record, len(self._samples)
        # With a max_batch_delay_ms, a call spends its first part in the queue.
        queue_s = min((each["queue_ms"] for each in record.logged("request")), default=0) / 1000
        for tried, fraction in enumerate(_CANCEL_FRACTIONS):
            # The next call is of another sample, so that it shows if it gets this one's answer.
            index, following = tried % count, (tried + 1) % count
            is_needed = tried < _LEAST_CANCELLATIONS
            if not self._budget.allows(self._cost_s([index, following]), is_needed=is_needed):
                record.unfinished += [] if tried else ["cancellation"]
                return
            record.cancellations = record.cancellations or []
            after_s = queue_s + fraction * max(0.0, self._cost_s([index]) - queue_s)
            if cancellation := self._cancel(index, after_s, following):
                record.cancellations.append(cancellation)
                if cancellation.change or record.logged("worker_killed"):
                    return

    def _cancel(self, index: int, after_s: float, following: int) -> Cancellation | None:
        """None if the call was not with a worker when its caller left."""
        self._idle_worker()
        self._caller.call_and_leave(self._samples[index], after_s)
        left_at = time.monotonic()
        end = self._end_of_last_call()
        self._idle_worker()
        freed_s = time.monotonic() - left_at
        if end["event"] != "request_cancelled" or "worker" not in end:
            return None
        call, answer = self._caller.call(self._samples[following])
        change = f"it fails: {call.message}" if call.error else self._harm(following, answer)
        return Cancellation(end["worker"], after_s, freed_s, end.get("where"), change)

    def _harm(self, index: int, answer: Answer) -> str | None:
        """How an answer has changed, unless a new worker shows that part to be random."""
        if not difference(without_clocks(self._usual[index]), answer):
            return None
        if not difference(beyond_chance(self._usual[index]), answer):
            wanted = range(2 * _CONVINCING_CALLS - self._counts[index])
            if wanted:
                self._replace_worker()
            for _ in takewhile(lambda _: self._budget.allows(self._cost_s([index])), wanted):
                self._answer_to(index)
        return difference(self._reliable(index), answer)

    def _end_of_last_call(self) -> Event:
        give_up_at = time.monotonic() + _LOG_WAIT_S
        while len(ends := self._record.logged(*_ENDS)) < self._caller.sent:
            if time.monotonic() > give_up_at:
                raise _Breakdown(
                    "The server's log has no event for one of the calls. If the handler prints a "
                    "great deal, have it print less."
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
    manifest, script = read_manifest(folder), find_endpoint_handler(folder, dialect or "auto")
    script = script or find_script(folder)
    if manifest and dialect in ("torchserve", None) and manifest["model"].get("handler"):
        return f"{MANIFEST} names the handler {manifest['model']['handler']}"
    if script:
        return f"The handler is {str(script).removeprefix(f'{folder}/')}"
    return "There is no script, so the default handler serves the model's files"
