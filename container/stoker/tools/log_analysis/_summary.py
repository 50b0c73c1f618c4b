"""What a log adds up to: the figures, and what is wrong. No I/O."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from datetime import datetime
from math import ceil
from statistics import median_high

from stoker._logs import Event
from stoker.common import MB
from stoker.metrics import GROWTH, error_code, recycle_reason
from stoker.tools.log_analysis._events import CONTINUATION, EPOCH
from stoker.tools.log_analysis._leaks import GrowthTrail
from stoker.tools.log_analysis._slowest import Answer, Explanation, Slowest, explain_all
from stoker_handler._for_server import shortened

_PERCENTILES = (50, 90, 99, 100)
_LEAKS = {"host_growth": "host ", "gpu_growth": "GPU "}
_LEAK_ADVICE = (
    "Look for a list or cache that keeps request data. `stoker check MODEL --sample FILE` finds it."
)
_SUSPECT_GROWTH_MB = 32
_TROUBLES = {
    "start_failed": "Starts failed",
    "worker_died": "Workers died",
    "worker_killed": "Workers were killed",
    "template_died": "The template died",
    "gpu_lost": "A GPU was lost",
    "front_crashed": "Stoker itself crashed",
    "logs_dropped": "Events were dropped, so these figures are too low",
}
# Their workers' own events tell of these.
_TOLD_ELSEWHERE = ("worker_died",)
_MESSAGE_LIMIT_CHARS = 300


class Summary:
    def __init__(self, events: Iterable[Event]) -> None:
        self.event_count = self._other_lines = 0
        self._first = self._last = ""
        self._requests = self._cancellations = 0
        self._errors: Counter[str] = Counter()
        self._recycles: Counter[str] = Counter()
        self._times_ms = {"total": array("d"), "queue": array("d")}
        self._timed_out_at: Counter[str] = Counter()
        self._growths_mb: defaultdict[str, list[float]] = defaultdict(list)
        self._latest_growth_mb: float | None = None
        # For each other kind of trouble, how often it came and its latest event.
        self._troubles: dict[str, tuple[int, Event]] = {}
        self._trails: defaultdict[str, GrowthTrail] = defaultdict(GrowthTrail)
        self._models: defaultdict[str, Slowest] = defaultdict(Slowest)
        self._new_pids: set[str] = set()  # Of workers that have yet to end a request.
        self._leak_failures = 0
        self._costliest: tuple[float, Event] | None = None
        latest: Event = {}
        for event in events:
            if event["event"] == CONTINUATION:
                latest.setdefault("message", event.get("message"))
                continue
            if (latest := event)["event"] != "text":
                self._add(event)
                continue
            self._other_lines += 1
            if event["level"] != "info":
                self._note("Lines that are not Stoker's looked like trouble", event)

    def lines(self) -> Iterator[str]:
        yield f"From {self._first} to {self._last}".replace(EPOCH[:11], "")
        if self._other_lines:
            yield f"Not counted: {_times(self._other_lines, 'line')} not in Stoker's format"
        failed = self._errors.total()
        yield (
            f"Requests: {self._requests:,} ({self._requests - failed - self._cancellations:,} "
            f"succeeded, {failed:,} failed, {self._cancellations:,} cancelled)"
        )
        yield f"Errors by code: {_ranking(self._errors)}"
        yield f"Latency of successes: {_percentiles(self._times_ms['total'])}"
        yield f"Of that, in the queue: {_percentiles(self._times_ms['queue'])}"
        yield f"Recycles by reason: {_ranking(self._recycles)}"
        growths_mb = [each for kind in self._growths_mb.values() for each in kind]
        growths_mb = growths_mb or [rate_mb for rate_mb, _ in self._growing()]
        growth_mb = median_high(growths_mb) if growths_mb else self._rough_growth_mb()
        growth = "not reported" if growth_mb is None else f"{growth_mb:.3g} MB"
        yield f"Memory growth per request: {growth}"
        if self._costliest:
            peak_mb, event = self._costliest
            size = f"request_bytes={event.get('request_bytes')}"
            yield f"Highest peak: {peak_mb:,.0f} MB  request_id={event.get('request_id')}  {size}"
        slowest = explain_all(self._models)
        yield from slowest.lines()
        yield ""
        findings = list(self._findings(slowest))
        yield "What is wrong:" if findings else "Nothing is wrong in these events."
        yield from (f"- {finding}" for finding in findings)

    def _add(self, event: Event) -> None:
        name, time = event["event"], event["time"]
        self.event_count += 1
        self._first, self._last = min(self._first or time, time), max(self._last, time)
        if name in ("request", "request_failed", "request_cancelled"):
            self._add_request(event)
        elif name == "metrics" and (growth_bytes := _number(event, GROWTH.name)) is not None:
            self._latest_growth_mb = growth_bytes / MB or self._latest_growth_mb or 0
        elif name in _TROUBLES:
            self._note(_TROUBLES[name], event)
        elif event["level"] == "error":
            self._note(f"{name} was logged as an error", event)
        lateness = self._model_of(event).lateness
        if name == "worker_ready":
            self._new_pids.add(str(event.get("pid", "")))
            lateness.note_ready(_seconds(event), (_number(event, "start_ms") or 0) / 1000)
        elif name == "model_loaded":
            lateness.note_load(_seconds(event), (_number(event, "load_ms") or 0) / 1000)
        elif name == "reloaded":  # The edit may have mended a leak.
            self._growths_mb.clear()
            self._trails.clear()
            self._latest_growth_mb, self._leak_failures = None, 0
        if reason := recycle_reason(event):
            self._recycles[reason] += 1
            lateness.note_loss(_seconds(event), reason)
            growth_mb = _number(event, "growth_per_request_mb")
            self._latest_growth_mb = growth_mb or self._latest_growth_mb
            is_leak = reason in _LEAKS or (reason == "out_of_memory" and self._leak_failures)
            if is_leak and growth_mb:
                self._growths_mb[reason].append(growth_mb)
            elif name == "worker_recycled" and event["level"] != "info":
                self._note(f"Workers were recycled for {reason}", event)

    def _model_of(self, event: Event) -> Slowest:
        return self._models[str(event.get("model", ""))]

    def _add_request(self, event: Event) -> None:
        self._requests += 1
        self._add_costs(event)
        has_succeeded = event["event"] == "request" and (_number(event, "status") or 0) < 400
        if has_succeeded or "pid" in event:
            answer = _answer(event, is_first=(pid := str(event.get("pid"))) in self._new_pids)
            self._new_pids.discard(pid)
            self._model_of(event).add(answer, has_failed=not has_succeeded)
        if event["event"] == "request_cancelled":
            self._cancellations += 1
            # This is all that a hang leaves in the log if callers give up before the deadline.
            self._note("Callers left before their answer", event)
        elif has_succeeded:
            for kind, times_ms in self._times_ms.items():
                if (time_ms := _number(event, f"{kind}_ms")) is not None:
                    times_ms.append(time_ms)
        else:
            code = error_code(event)
            self._errors[code] += 1
            if code == "deadline_exceeded" and "where" in event:
                self._timed_out_at[str(event["where"])] += 1
            elif code not in _TOLD_ELSEWHERE:
                self._note(f"Requests failed with {code}", event)

    def _add_costs(self, event: Event) -> None:
        is_answer = event["event"] == "request"
        if queue_ms := _number(event, "queue_ms"):
            code, where = (
                (None, None) if is_answer else (str(event.get("code")), event.get("where"))
            )
            times_s = (_number(event, "total_ms") or 0) / 1000, queue_ms / 1000
            lateness = self._model_of(event).lateness
            lateness.note_call(_seconds(event), *times_s, code, where and str(where))
        self._leak_failures += event.get("diagnosis") == "leak"
        if is_answer:
            server = str(event.get("request_id")).partition("-")[0]
            trail = self._trails[f"{server} {event.get('pid')}"]
            trail.add(_number(event, "growth_mb") or 0)
            peak_mb = max(_number(event, name) or 0 for name in ("peak_mb", "gpu_peak_mb"))
            if peak_mb > (self._costliest[0] if self._costliest else 1):
                self._costliest = peak_mb, event

    def _growing(self) -> list[tuple[float, float]]:
        """For each worker that leaked: how fast, and how much in all."""
        trails = self._trails.values()
        return [(rate, each.growth_mb) for each in trails if (rate := each.leak_per_request_mb())]

    def _note(self, trouble: str, event: Event) -> None:
        count, _ = self._troubles.get(trouble, (0, None))
        self._troubles[trouble] = count + 1, event

    def _findings(self, slowest: Explanation) -> Iterator[str]:
        late = [each for model in self._models.values() for each in model.lateness.blamed()]
        timed_out_at = self._timed_out_at - Counter(wait.where for wait, _ in late if wait.where)
        for where, count in timed_out_at.most_common(1):
            yield (
                f"The handler hangs or is too slow at {where}: {count:,} of "
                f"{_times(timed_out_at.total(), 'timeout')} in the handler happened on that line."
            )
        yield from (stalls := list(slowest.findings()))
        if late:
            reason = Counter(reason for _, reason in late).most_common(1)[0][0]
            wait_ms = median_high(wait.end_s - wait.start_s for wait, _ in late) * 1000
            yield (
                f"Recycling made {_times(len(late), 'call')} late, of which "
                f"{sum(bool(wait.code) for wait, _ in late):,} failed. They waited about "
                f"{wait_ms:,.0f} ms for a worker to be replaced, mostly for the reason {reason}. "
                "Mend that, or set spare_workers so that a replacement is always ready."
            )
        is_innocent = stalls and not any(place.is_replacement for place in slowest.places)
        aside = " That is not what made the slowest requests slow." * bool(is_innocent)
        yield from (f"{leak}{aside} {_LEAK_ADVICE}" for leak in self._leaks())
        yield from self._other_findings()

    def _leaks(self) -> Iterator[str]:
        for reason, growths_mb in self._growths_mb.items():
            yield (
                f"The handler leaks {_LEAKS.get(reason, '')}memory, about "
                f"{median_high(growths_mb):.3g} MB a request, which caused "
                f"{_times(len(growths_mb), 'recycle')}."
            )
        if self._growths_mb:
            return
        if growing := self._growing():
            rate_mb, total_mb = max(growing)
            yield (
                f"The handler leaks memory, about {rate_mb:.3g} MB a request. One worker has grown "
                f"by {total_mb:,.0f} MB."
            )
        elif self._leak_failures:
            yield f"The handler leaks memory: {_times(self._leak_failures, 'call')} ran out."
        elif (growth_mb := self._rough_growth_mb() or 0) >= _SUSPECT_GROWTH_MB:
            yield f"The handler may leak: it kept {growth_mb:.3g} MB a request."

    def _rough_growth_mb(self) -> float | None:
        """From too few requests to tell a leak from one large step."""
        steps_mb = (trail.last_step_mb for trail in self._trails.values() if trail.requests < 5)
        return self._latest_growth_mb or max(steps_mb, default=0) or self._latest_growth_mb

    def _other_findings(self) -> Iterator[str]:
        for trouble, (count, event) in sorted(self._troubles.items(), key=lambda t: -t[1][0]):
            yield f"{trouble} ({_times(count, 'time')}). The latest: {_example(event)}"


def _answer(event: Event, *, is_first: bool) -> Answer:
    total_ms, queue_ms = (_number(event, name) or 0 for name in ("total_ms", "queue_ms"))
    wait_ms, end_s, stages = (
        _number(event, "longest_wait_ms"),
        _seconds(event),
        event.get("stages_ms"),
    )
    stages = stages if isinstance(stages, dict) else {}
    return Answer(
        total_ms if wait_ms is None else queue_ms + wait_ms,
        queue_ms,
        end_s - total_ms / 1000,
        end_s,
        str(event.get("request_id")),
        str(event.get("where", "")),
        max(stages, key=lambda name: _number(stages, name) or 0, default=""),
        is_first,
    )


def _example(event: Event) -> str:
    parts = [shortened(" ".join(str(event.get("message", "")).split()), _MESSAGE_LIMIT_CHARS)]
    parts += [str(event["hint"])] if "hint" in event else []
    parts += [f"{name}={event[name]}" for name in ("where", "request_id", "time") if name in event]
    return "  ".join(parts).strip()


def _number(event: Event, name: str) -> float | None:
    """A log may have been written by anything, so no field's type is taken on trust."""
    value = event.get(name)
    return float(value) if isinstance(value, int | float) and abs(value) < 1e300 else None


def _seconds(event: Event) -> float:
    try:
        return datetime.fromisoformat(event["time"]).timestamp()
    except ValueError:
        return 0.0


def _times(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _ranking(counts: Counter[str]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in counts.most_common()) or "none"


def _percentiles(times_ms: Iterable[float]) -> str:
    if not (ordered := sorted(times_ms)):
        return "none"
    return ", ".join(
        f"{'max' if p == 100 else f'p{p}'} {ordered[ceil(len(ordered) * p / 100) - 1]:,.1f} ms"
        for p in _PERCENTILES
    )
