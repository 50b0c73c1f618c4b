"""Which settings to try next, and which were best. No I/O."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from stoker.common import MAX_BATCH_SIZE

# A smaller gain may be noise, and is not worth the memory or the latency.
_LEAST_GAIN = 1.07
_MOST_SHARE_OF_FREE = 0.8
_MOST_CALLERS = 256
_FULL = 0.75  # Of a batch.


class Choice(NamedTuple):
    """Its fields are settings' names."""

    workers: int
    max_batch_size: int
    threads: int
    max_concurrency: int = 1

    @property
    def places(self) -> int:
        return self.workers * self.max_batch_size * self.max_concurrency

    @property
    def callers(self) -> tuple[int, int]:
        """One that always has the next batch waiting, and one under which nothing waits."""
        return min(2 * self.places, _MOST_CALLERS), min(self.places, _MOST_CALLERS)


@dataclass
class Trial:
    choice: Choice
    concurrency: int = 0
    calls: int = 0
    per_s: float = 0
    p50_ms: float = 0
    p99_ms: float = 0
    mean_batch_size: float = 1
    host_mb: float = 0  # Of the whole server.
    worker_mb: float = 0  # What one more worker would add.
    gpu_mb: float = 0
    gpu_free_mb: float | None = None
    time_ms: dict[str, float] = field(default_factory=dict)  # A request's, part by part.
    problem: str | None = None  # Why it cannot be recommended.


class Machine(NamedTuple):
    cores: int
    free_mb: float  # With no server running.
    gpus: int


@dataclass
class Search:
    """It changes one setting at a time, and goes on in that direction while that pays."""

    machine: Machine
    most_p99_ms: float | None
    trials: list[Trial]  # The first is of the defaults. The caller adds to it.
    may_change_concurrency: bool = True
    skipped: list[tuple[Choice, str]] = field(default_factory=list)

    def fits(self, trial: Trial) -> bool:
        return not trial.problem and trial.p99_ms <= (self.most_p99_ms or trial.p99_ms)

    @property
    def best(self) -> Trial | None:
        """Of those that are about as fast as the fastest, the first with the fewest workers."""
        fit = list(filter(self.fits, self.trials))
        fastest_per_s = max((each.per_s for each in fit), default=0)
        level = (each for each in fit if each.per_s * _LEAST_GAIN >= fastest_per_s)
        return min(level, key=lambda each: each.choice.workers, default=None)

    @property
    def needs_thread_safety(self) -> bool:
        """Whether the best choice puts on threads a handler that ran one request at a time."""
        best, first = self.best, self.trials[0].choice
        return bool(best and best.choice.max_concurrency > 1 and first.max_concurrency == 1)

    def choices(self) -> Iterator[Choice]:
        steps = self._other_concurrencies, self._more_workers, self._other_batches
        for step in (*steps, self._other_threads):
            yield from step()
        yield from self._more_workers()  # What limits it may have changed.

    def _leader(self) -> Trial:
        sound = [each for each in self.trials if not each.problem]
        return self.best or min(sound, key=lambda each: each.p99_ms)

    def _more_workers(self) -> Iterator[Choice]:
        cores, step = self.machine.cores, max(1, self.machine.gpus)
        while True:
            before = self._leader().choice
            workers = before.workers + max(step, before.workers // 2 // step * step)
            if before.places >= _MOST_CALLERS:  # More would have nothing to do.
                return
            choice = before._replace(workers=workers, threads=max(1, cores // workers))
            yield from self._if_new_and_affordable(choice)
            if self._leader().choice != choice:
                return

    def _other_concurrencies(self) -> Iterator[Choice]:
        """First, since for a handler that waits it gains the most, at the least cost in memory."""
        for factor in (4, 1 / 4) if self.may_change_concurrency else ():
            while (before := self._leader().choice).max_batch_size == 1:
                most = min(int(before.max_concurrency * factor), _MOST_CALLERS // before.workers)
                choice = before._replace(max_concurrency=max(1, most))
                yield from self._if_new_and_affordable(choice)
                if choice == before or self._leader().choice != choice:
                    break

    def _other_batches(self) -> Iterator[Choice]:
        for factor in (4, 1 / 4):
            while True:
                leader = self._leader()
                size = min(max(1, int(leader.choice.max_batch_size * factor)), MAX_BATCH_SIZE)
                choice = leader.choice._replace(max_batch_size=size)
                is_full = leader.mean_batch_size >= leader.choice.max_batch_size * _FULL
                is_moot = (
                    choice == leader.choice or choice.max_concurrency > 1
                )  # Batches never overlap.
                if is_moot or (factor > 1 and not is_full):
                    break
                yield from self._if_new_and_affordable(choice)
                if self._leader().choice != choice:
                    break

    def _other_threads(self) -> Iterator[Choice]:
        before = self._leader().choice
        for threads in (1, before.threads // 2, before.threads * 2):
            if 1 <= threads <= self.machine.cores:
                yield from self._if_new_and_affordable(before._replace(threads=threads))

    def _if_new_and_affordable(self, choice: Choice) -> Iterator[Choice]:
        if choice in {*(each.choice for each in self.trials), *dict(self.skipped)}:
            return
        if shortage := self._shortage(choice):
            self.skipped.append((choice, shortage))
        else:
            yield choice

    def _shortage(self, choice: Choice) -> str | None:
        """A larger batch that does not fit shows itself, by failing or being split."""
        known = self._leader()
        more = choice.workers - known.choice.workers
        if more <= 0:
            return None
        host_mb = known.host_mb + more * known.worker_mb
        if host_mb > self.machine.free_mb * _MOST_SHARE_OF_FREE:
            return f"it would take about {host_mb:,.0f} of the {self.machine.free_mb:,.0f} MB free"
        gpu_mb = more * known.gpu_mb / known.choice.workers
        if known.gpu_free_mb is not None and gpu_mb > known.gpu_free_mb * _MOST_SHARE_OF_FREE:
            return f"it would take about {gpu_mb:,.0f} MB more on the GPU"
        return None
