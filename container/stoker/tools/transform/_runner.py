"""Running a job: batches go out side by side, and their outputs are written in order.

One thread reads and writes, and the others only call the container. A bounded number of batches
lies between reading and writing, whichever files they come from, so memory does not grow with
the input.
"""

import gzip
import re
import zlib
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import IO, NamedTuple, cast

from stoker.tools._client import CallFailed
from stoker.tools.transform._container import Container
from stoker.tools.transform._errors import FileFailed
from stoker.tools.transform._plan import OUTPUT_SUFFIX, Plan, type_of_input
from stoker.tools.transform._processing import Processing
from stoker.tools.transform._records import Batch, batches
from stoker.tools.transform._storage import StoredFile
from stoker_aws import Job

# Statuses that one record can cause, and that come back quickly enough to search for it.
_SEARCHABLE_STATUSES = (400, 422, 500)
_TYPES_WITH_RECORDS = re.compile(r"^text/|jsonl|ndjson|record", re.IGNORECASE)


class Outcome(NamedTuple):
    file: StoredFile
    records: int
    failure: FileFailed | None


@dataclass(eq=False)
class _Task:
    file: StoredFile
    content_type: str | None
    has_failed: bool = False


class _Step(NamedTuple):
    """A batch on its way, a failure to read one, or, as None, the end of a file."""

    task: _Task
    output: "AsyncResult[bytes] | FileFailed | None"
    records: int = 0
    read_bytes: int = 0  # Of the file as it is stored, up to the end of this batch.


class Runner:
    def __init__(self, job: Job, plan: Plan, container: Container) -> None:
        self._job = job
        self._plan = plan
        self._container = container
        self.parameters = container.parameters()
        self._processing = Processing(job, self.parameters.is_single)

    def run(self, on_progress: Callable[[int], None]) -> Generator[Outcome, None, None]:
        """Each file's outcome, in order. `on_progress` gets the input bytes dealt with so far."""
        done_bytes = 0
        # Unlike an executor's threads, these do not hold up Ctrl-C until their calls return.
        with ThreadPool(self.parameters.max_concurrent) as pool, closing(self._read(pool)) as steps:
            ahead = _read_ahead(steps, 2 * self.parameters.max_concurrent)
            for task, own_steps in groupby(ahead, lambda step: step.task):
                records, failure = 0, None
                try:
                    with self._plan.destination.create(task.file.name + OUTPUT_SUFFIX) as output:
                        for step in own_steps:
                            _write(step, output)
                            records += step.records
                            on_progress(done_bytes + step.read_bytes)
                except FileFailed as error:
                    failure = error
                except OSError as error:
                    failure = FileFailed(f"Its output cannot be written: {error}")
                task.has_failed = failure is not None
                done_bytes += task.file.size_bytes
                on_progress(done_bytes)
                yield Outcome(task.file, records, failure)

    def _read(self, pool: ThreadPool) -> Generator[_Step, None, None]:
        for file in self._plan.files:
            task = _Task(file, self._job.content_type or type_of_input(file.name))
            try:
                with self._plan.source.open(task.file) as stored:
                    for batch in self._batches(stored, task):
                        if task.has_failed:
                            break
                        output = pool.apply_async(self._transform, (task, batch))
                        yield _Step(task, output, len(batch.numbers), stored.tell())
                yield _Step(task, None, 0, task.file.size_bytes)
            except FileFailed as failure:
                yield _Step(task, failure)
            except (OSError, EOFError, zlib.error) as error:
                yield _Step(task, FileFailed(f"It cannot be read: {error}"))

    def _batches(self, stored: IO[bytes], task: _Task) -> Iterator[Batch]:
        if self._job.compression_type == "Gzip":
            stored = cast(IO[bytes], gzip.GzipFile(mode="rb", fileobj=stored))
        self._processing.check_opening(stored)
        _, is_single, limit_bytes = self.parameters
        has_records = not task.content_type or bool(_TYPES_WITH_RECORDS.search(task.content_type))
        found = batches(
            stored, self._job.split_type, is_single, limit_bytes, has_records=has_records
        )
        return (batch for batch in found if not self._processing.is_blank(batch))

    # In the calling threads.

    def _transform(self, task: _Task, batch: Batch) -> bytes:
        if task.has_failed:
            return b""
        try:
            return self._processing.output_of(batch, self._call(task, batch, self._job.max_retries))
        except CallFailed as failure:
            raise self._blame(task, batch, failure) from None

    def _call(self, task: _Task, batch: Batch, max_retries: int) -> bytes:
        is_chunked = not self.parameters.max_payload_bytes
        body = self._processing.body_of(batch)
        return self._container.invoke(body, task.content_type, is_chunked, max_retries)

    def _blame(self, task: _Task, batch: Batch, failure: CallFailed) -> FileFailed:
        """Halve a failed batch for as long as one half fails in the same way."""
        while len(batch.numbers) > 1 and failure.status in _SEARCHABLE_STATUSES:
            if not (found := self._failing_half(task, batch, failure.status)):
                break
            batch, failure = found
        hint = " See --content-type." if failure.status == 415 else ""
        is_split = self._job.split_type != "None"
        return FileFailed(f"{failure}{hint}", batch.numbers if is_split else range(0))

    def _failing_half(
        self, task: _Task, batch: Batch, status: int
    ) -> tuple[Batch, CallFailed] | None:
        for half in batch.halves():
            try:
                if not self._processing.is_blank(half):
                    self._call(task, half, max_retries=0)
            except CallFailed as failure:
                if failure.status == status:
                    return half, failure
        return None


def _read_ahead(steps: Iterator[_Step], length: int) -> Iterator[_Step]:
    """The same steps, each once `length` batches have been sent off, counting its own."""
    waiting: deque[_Step] = deque()
    sent = 0
    for step in steps:
        waiting.append(step)
        sent += bool(step.records)
        while sent >= length or (waiting and not waiting[0].records):
            sent -= bool(waiting[0].records)
            yield waiting.popleft()
    while waiting:
        yield waiting.popleft()


def _write(step: _Step, output: IO[bytes]) -> None:
    if isinstance(step.output, FileFailed):
        raise step.output
    if step.output:
        output.write(step.output.get())
