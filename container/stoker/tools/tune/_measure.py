"""Putting a running server under load, and reading off its speed, memory and answers."""

import http.client
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import chain
from math import ceil
from statistics import fmean
from threading import Event as Flag
from typing import Any

import psutil

from stoker._logs import Event
from stoker.common import MB
from stoker.tools._client import Client, describe_error
from stoker.tools.check import Answer, Caller, Sample, difference, in_common, without_clocks
from stoker.tools.tune._search import Choice, Trial

ANSWER_CHANGED = "The answer changed"
_WARM_UP_SHARE = 0.2
_PATIENCE_S = 30  # On top of the deadline, by which the server always answers.
# A batch, or another count of threads, adds in another order.
_TOLERANCE = 1e-2
_MOST_SAMPLES_COMPARED = 8


@dataclass
class EventTally:
    """What the server's log says of the requests since `clear`."""

    requests: int = 0
    batches: float = 0
    microseconds: Counter[str] = field(default_factory=Counter)
    trouble: str | None = None

    def clear(self) -> None:
        self.requests, self.batches, self.microseconds = 0, 0, Counter()

    def add(self, event: Event) -> None:
        if event["event"] == "request":
            self.requests += 1
            self.batches += 1 / event.get("batch_size", 1)
            for part, time_ms in {"queue": event["queue_ms"], **event["stages_ms"]}.items():
                self.microseconds[part] += round(time_ms * 1000)
        elif event["event"] in ("batch_split", "worker_died"):
            self.trouble = f"{event['event']}: {event.get('message')}"


@dataclass
class Meter:
    samples: list[Sample]
    deadline_s: float
    _usual: list[Answer] = field(default_factory=list)  # Under the defaults, one call at a time.

    def learn_answers(self, url: str) -> str | None:
        """Gives the error, if a sample gets one."""
        caller = Caller(url, self.deadline_s)
        for sample in self.samples[:_MOST_SAMPLES_COMPARED]:
            call, answer = caller.call(sample)
            if call.error:
                return f"{call.error}: {call.message}"
            self._usual.append(without_clocks(in_common(answer, caller.call(sample)[1])))
        return None

    def stop_comparing(self) -> None:
        self._usual.clear()

    def measure(
        self, url: str, pid: int, tally: EventTally, choice: Choice, concurrency: int, time_s: float
    ) -> Trial:
        trial, stop = Trial(choice, concurrency), Flag()
        with ThreadPoolExecutor(concurrency) as pool:
            try:
                callers = [
                    pool.submit(self._keep_calling, url, n, stop) for n in range(concurrency)
                ]
                stop.wait(time_s * _WARM_UP_SHARE)
                tally.clear()
                counts_from = time.monotonic()
                stop.wait(time_s * (1 - _WARM_UP_SHARE))
                counts_to = time.monotonic()
                times_ms = {part: total / 1000 for part, total in tally.microseconds.copy().items()}
                requests, batches = tally.requests, tally.batches
                _read_memory(pid, Client(url).status(), trial)
                # Under load, so that each is in a batch with others.
                trial.problem = None if stop.is_set() else self._changed_answer(url)
            finally:
                stop.set()
        results = [each.result() for each in callers]
        error = next(filter(None, (error for _, error in results)), None)
        trial.problem = error or tally.trouble or trial.problem
        if requests:
            trial.mean_batch_size = round(requests / batches, 1)
            trial.time_ms = {part: round(total / requests, 2) for part, total in times_ms.items()}
        _read_speed(list(chain(*(calls for calls, _ in results))), counts_from, counts_to, trial)
        return trial

    def _keep_calling(
        self, url: str, number: int, stop: Flag
    ) -> tuple[list[tuple[float, float]], str | None]:
        """Each call's start and end. http.client leaves more of the CPU to the server."""
        calls: list[tuple[float, float]] = []
        timeout_s = self.deadline_s + _PATIENCE_S
        connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=timeout_s)
        key = Client(url).headers
        with closing(connection):
            while not stop.is_set():
                sample = self.samples[(number + len(calls)) % len(self.samples)]
                started_at = time.monotonic()
                try:
                    connection.request(
                        "POST", "/invocations", sample.body, {**key, **sample.headers}
                    )
                    body = (reply := connection.getresponse()).read()
                    error = describe_error(reply.status, body) if reply.status >= 400 else None
                except (OSError, http.client.HTTPException) as broken:
                    error = f"A call broke off: {broken!r}"
                if error:
                    stop.set()
                    return calls, error
                calls.append((started_at, time.monotonic()))
        return calls, None

    def _changed_answer(self, url: str) -> str | None:
        def change(sample: Sample, usual: Answer) -> str | None:
            call, answer = Caller(url, self.deadline_s).call(sample)
            found = difference(usual, answer, _TOLERANCE)
            return call.message if call.error else found and f"{ANSWER_CHANGED}: {found}."

        with ThreadPoolExecutor(_MOST_SAMPLES_COMPARED) as pool:
            return next(filter(None, pool.map(change, self.samples, self._usual)), None)


def _read_speed(calls: list[tuple[float, float]], start: float, end: float, trial: Trial) -> None:
    counted = [(sent, answered) for sent, answered in calls if answered > start and sent < end]
    if not counted:
        trial.problem = trial.problem or "No call was answered."
        return
    # A call counts for the part of it that lies within the time, since there may be only a few.
    done = sum((min(b, end) - max(a, start)) / (b - a) for a, b in counted)
    times_ms = sorted((b - a) * 1000 for a, b in counted)
    trial.calls, trial.per_s = len(counted), round(done / (end - start), 2)
    trial.p50_ms, trial.p99_ms = (
        round(times_ms[ceil(len(times_ms) * share) - 1], 2) for share in (0.5, 0.99)
    )
    if trial.time_ms:
        rest_ms = fmean(times_ms) - sum(trial.time_ms.values())
        trial.time_ms["HTTP and the server"] = round(max(0, rest_ms), 2)


def _read_memory(pid: int, status: Any, trial: Trial) -> None:
    workers = {each["pid"]: each["memory"] or {} for each in status["workers"]}
    server = psutil.Process(pid)
    for process in [server, *server.children(recursive=True)]:
        with suppress(psutil.Error):
            memory, report = process.memory_full_info(), workers.get(process.pid)
            # It may be between requests just now.
            peak_mb = report.get("host_peak_mb", 0) - report.get("host_mb", 0) if report else 0
            trial.host_mb += round(memory.pss / MB + peak_mb)
            if report is not None:
                trial.worker_mb = max(trial.worker_mb, round(memory.uss / MB + peak_mb))
    if gpus := [each for each in status["gpus"] if each["total_mb"] and each["used_mb"]]:
        trial.gpu_mb = sum(each["used_mb"] for each in gpus)
        trial.gpu_free_mb = sum(each["total_mb"] for each in gpus) - trial.gpu_mb
