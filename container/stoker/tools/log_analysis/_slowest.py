"""Where the slowest 1% of successful requests spent their time. No I/O."""

from array import array
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from heapq import heappush, heappushpop, nlargest
from math import ceil
from statistics import median_high, median_low
from typing import NamedTuple

from stoker.common import FAR_SLOWER
from stoker.tools.log_analysis._lateness import LOAD, Lateness, Wait

_MOST_KEPT = 50_000
_MOST_PLACES = _MOST_IDS = 5
_LEAST_DELAY_MS = 100  # Less is the jitter of a busy machine.
_LEAST_TIMES = 2  # One may be a first call, which loads and compiles.


class Answer(NamedTuple):
    slowness_ms: float  # Of a stream, only the queue and the longest wait for a chunk count.
    queue_ms: float
    start_s: float
    end_s: float
    request_id: str
    where: str
    function: str  # That of the handler's which took longest.
    is_first: bool  # Of its worker's.

    @property
    def wait(self) -> Wait:
        return Wait(self.start_s, self.start_s + self.queue_ms / 1000, None, None)


class Place(NamedTuple):
    words: str
    advice: str = ""
    is_replacement: bool = False
    usual_ms: float = 0.0


_QUEUE = Place(
    "in the queue",
    "More calls came than the workers could take. Add workers or instances, or batch.",
)
_EMPTY_QUEUE = Place(
    "before the handler, with no request ahead",
    "Look for a slow upload, a slow health_fn, or a cleanup after a large request.",
)


class Slowest:
    """One model's, since each has its own workers and its own usual time."""

    def __init__(self) -> None:
        self.lateness = Lateness()
        self._handler_times_ms, self._ends_s = array("d"), array("d")
        self._answers: list[Answer] = []
        self._failures: list[Answer] = []  # Others may have queued behind them.

    def add(self, answer: Answer, *, has_failed: bool = False) -> None:
        self._ends_s.append(answer.end_s)
        if not has_failed:
            self._handler_times_ms.append(answer.slowness_ms - answer.queue_ms)
        kept = self._failures if has_failed else self._answers
        (heappush if len(kept) < _MOST_KEPT else heappushpop)(kept, answer)

    def explain(self) -> "Explanation":
        usual_ms, ends_s = median_low(self._handler_times_ms or [0.0]), sorted(self._ends_s)
        slow_ms = max(usual_ms * FAR_SLOWER, usual_ms + _LEAST_DELAY_MS)
        stalls = [
            a for a in self._answers + self._failures if a.slowness_ms - a.queue_ms >= slow_ms
        ]
        stalls.sort(key=lambda each: each.end_s)
        places: defaultdict[Place, list[Answer]] = defaultdict(list)
        functions = set()
        for answer in nlargest(ceil(len(self._handler_times_ms) / 100), self._answers):
            if answer.queue_ms <= answer.slowness_ms / 2:
                place = _in_the_handler(answer)
                functions.add(answer.function)
            elif (reason := self.lateness.reason_for(answer.wait)) == LOAD:
                place = Place("waiting for the model to load")
            elif reason:
                place = Place(f"waiting for a worker to be replaced ({reason})", "", True)
            elif stall := _stall_during(answer.wait, stalls):
                place = Place(f"in the queue, behind a slow request {_in_the_handler(stall).words}")
                functions.add(stall.function)
            else:
                place = _QUEUE if _has_company(answer, ends_s) else _EMPTY_QUEUE
            places[place].append(answer)
        # Those that waited behind a stall may well outnumber the stalls.
        faults: defaultdict[Place, list[Answer]] = defaultdict(list)
        for stall in sorted(stalls, reverse=True):
            if stall.function in functions:
                faults[_in_the_handler(stall)].append(stall)
        for place in (_QUEUE, _EMPTY_QUEUE):
            faults[place] = [each for each in places.get(place, ()) if each.slowness_ms >= slow_ms]
        return Explanation(places, {p._replace(usual_ms=usual_ms): a for p, a in faults.items()})


class Explanation(NamedTuple):
    places: dict[Place, list[Answer]]  # Of the slowest 1%, each with its slowest first.
    faults: dict[Place, list[Answer]]  # All that were far slower than usual, at those places.

    def lines(self) -> Iterator[str]:
        if self.places:
            yield "Where the slowest 1% of successes spent their time:"
        ranked = _ranked(self.places)
        for place, answers in ranked[:_MOST_PLACES]:
            ids = ", ".join(each.request_id for each in answers[:_MOST_IDS])
            ids += f" and {len(answers) - _MOST_IDS:,} more" * (len(answers) > _MOST_IDS)
            yield f"  {len(answers):,} {place.words}, up to {answers[0].slowness_ms:,.1f} ms: {ids}"
        if others := sum(len(answers) for _, answers in ranked[_MOST_PLACES:]):
            yield f"  {others:,} elsewhere"

    def findings(self) -> Iterator[str]:
        for place, answers in _ranked(self.faults)[:_MOST_PLACES]:
            if len(answers) >= _LEAST_TIMES:
                yield (
                    f"{len(answers):,} requests were slow {place.words}. They took about "
                    f"{median_high(each.slowness_ms for each in answers):,.0f} ms, and the handler "
                    f"usually takes {place.usual_ms:,.0f} ms. {place.advice}  "
                    f"request_id={answers[0].request_id}"
                )


def explain_all(models: Mapping[str, Slowest]) -> Explanation:
    """A server's only model has no name."""
    whole = Explanation({}, {})
    for name, slowest in models.items():
        suffix = f" (model {name})" if name else ""
        for merged, own in zip(whole, slowest.explain(), strict=True):
            merged |= {place._replace(words=place.words + suffix): own[place] for place in own}
    return whole


def _ranked(places: dict[Place, list[Answer]]) -> list[tuple[Place, list[Answer]]]:
    return sorted(places.items(), key=lambda each: -len(each[1]))


def _in_the_handler(answer: Answer) -> Place:
    if answer.is_first:
        advice = "Put a sample in warmup/, so that this work is done before callers come."
        return Place("in a new worker's first call", advice, is_replacement=True)
    if answer.where:
        advice = "Look at that line, and at what runs just before it. --request-id shows the stack."
        return Place(f"at {answer.where}", advice)
    advice = "No line was recorded. Look for large inputs, or a thread that keeps the GIL."
    return Place(f"in {answer.function or 'the handler'}", advice)


def _has_company(answer: Answer, ends_s: list[float]) -> bool:
    """Whether another request ended between this one's arrival and its end."""
    return bisect_right(ends_s, answer.end_s) - bisect_right(ends_s, answer.start_s) > 1


def _stall_during(wait: Wait, stalls: list[Answer]) -> Answer | None:
    """The one that took most of the wait, if stalls took half. They are in order of their ends."""
    overlaps_ms: Counter[Answer] = Counter()
    first = bisect_right(stalls, wait.start_s, key=lambda each: each.end_s)
    for index in range(first, len(stalls)):
        stall = stalls[index]
        if stall.end_s > wait.end_s + _LEAST_DELAY_MS / 1000:  # It did not free the worker.
            break
        overlap_s = min(stall.end_s, wait.end_s) - max(stall.wait.end_s, wait.start_s)
        overlaps_ms[stall] = max(0, round(overlap_s * 1000))
    is_behind = overlaps_ms and overlaps_ms.total() >= (wait.end_s - wait.start_s) * 1000 / 2
    return overlaps_ms.most_common(1)[0][0] if is_behind else None
