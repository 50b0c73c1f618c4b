"""Where the slowest 1% of successful requests spent their time. No I/O."""

from array import array
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from heapq import heappush, heappushpop, nlargest
from math import ceil
from statistics import median_high, median_low
from typing import NamedTuple

from stoker.common import FAR_SLOWER
from stoker.tools.log_analysis._lateness import Wait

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

    @property
    def wait(self) -> Wait:
        return Wait(self.start_s, self.start_s + self.queue_ms / 1000, None, None)


class Place(NamedTuple):
    words: str
    advice: str = ""
    is_replacement: bool = False


_QUEUE = Place(
    "in the queue",
    "More calls came than the workers could take, or uploads were slow. Add workers or "
    "instances, or batch.",
)


class Slowest:
    def __init__(self) -> None:
        self._times_ms = array("d")
        self._kept: list[Answer] = []

    def add(self, answer: Answer) -> None:
        self._times_ms.append(answer.slowness_ms)
        (heappush if len(self._kept) < _MOST_KEPT else heappushpop)(self._kept, answer)

    def explain(self, reason_for: Callable[[Wait], str | None]) -> "Explanation":
        """`reason_for` gives that of the replacement which a wait was for, if it was."""
        usual_ms = median_low(self._times_ms or [0.0])
        slow_ms = max(usual_ms * FAR_SLOWER, usual_ms + _LEAST_DELAY_MS)
        stalls = [each for each in self._kept if each.slowness_ms - each.queue_ms >= slow_ms]
        stalls.sort(key=lambda each: each.end_s)
        places: defaultdict[Place, list[Answer]] = defaultdict(list)
        causes = set()
        for answer in nlargest(ceil(len(self._times_ms) / 100), self._kept):
            if answer.queue_ms <= answer.slowness_ms / 2:
                causes.add(place := _in_the_handler(answer))
            elif reason := reason_for(answer.wait):
                place = Place(f"waiting for a worker to be replaced ({reason})", "", True)
            elif stall := _stall_during(answer.wait, stalls):
                causes.add(cause := _in_the_handler(stall))
                place = Place(f"in the queue, behind a slow request {cause.words}")
            else:
                place = _QUEUE
            places[place].append(answer)
        # Those that waited behind a stall may well outnumber the stalls.
        faults: defaultdict[Place, list[Answer]] = defaultdict(list)
        for stall in sorted(stalls, reverse=True):
            if (cause := _in_the_handler(stall)) in causes:
                faults[cause].append(stall)
        faults[_QUEUE] = [each for each in places.get(_QUEUE, ()) if each.slowness_ms >= slow_ms]
        return Explanation(usual_ms, places, faults)


class Explanation(NamedTuple):
    usual_ms: float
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
                    f"{median_high(each.slowness_ms for each in answers):,.0f} ms, and the usual "
                    f"is {self.usual_ms:,.0f} ms. {place.advice}  "
                    f"request_id={answers[0].request_id}"
                )


def _ranked(places: dict[Place, list[Answer]]) -> list[tuple[Place, list[Answer]]]:
    return sorted(places.items(), key=lambda each: -len(each[1]))


def _in_the_handler(answer: Answer) -> Place:
    if answer.where:
        advice = "See what that line waits for or works on. --request-id shows the whole stack."
        return Place(f"at {answer.where}", advice)
    advice = "No line was recorded. See whether their inputs are larger than the others."
    return Place(f"in {answer.function or 'the handler'}", advice)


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
