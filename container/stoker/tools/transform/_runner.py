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
from stoker.tools.transform._errors import FileFailed, record_failed
from stoker.tools.transform._plan import OUTPUT_SUFFIX, Plan, type_of_input
from stoker.tools.transform._processing import Output, Processing
from stoker.tools.transform._records import Batch
from stoker.tools.transform._source import Source
from stoker.tools.transform._storage import StoredFile
from stoker_aws import Job

# Statuses that one record can cause, and that come back quickly enough to search for it.
_SEARCHABLE_STATUSES = (400, 422, 500)
# How Stoker's readers name the lines of a request.
_LINE_NUMBER = re.compile(r"(?:(?<=bad_input: Line )|(?<=but line )|(?<=and line ))\d{1,9}\b")


class Outcome(NamedTuple):
    file: StoredFile
    records: int
    failure: FileFailed | None


@dataclass(eq=False)
class _Task:
    file: StoredFile
    has_failed: bool = False


class _Step(NamedTuple):
    """A batch on its way, a failure to read one, or, as None, the end of a file."""

    task: _Task
    output: "AsyncResult[Output] | FileFailed | None"
    records: int = 0
    read_bytes: int = 0  # Of the file as it is stored, up to the end of this batch.


class Runner:
    def __init__(self, job: Job, plan: Plan, container: Container) -> None:
        self._job = job
        self._plan = plan
        self._container = container
        self.parameters = container.parameters()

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
                        header = None
                        for step in own_steps:
                            header = _write(step, output, header)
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
        job, (_, is_single, limit_bytes) = self._job, self.parameters
        for file in self._plan.files:
            task = _Task(file)
            try:
                with self._plan.source.open(file) as stored:
                    source = Source(self._unpacked(stored), job, self._type_of(file), limit_bytes)
                    processing = Processing(job, source.layout, is_single)
                    for batch in source.batches(is_single):
                        if task.has_failed:
                            break
                        output = pool.apply_async(self._transform, (task, processing, batch))
                        yield _Step(task, output, len(batch.filled), stored.tell())
                yield _Step(task, None, 0, task.file.size_bytes)
            except FileFailed as failure:
                yield _Step(task, failure)
            except (OSError, EOFError, zlib.error, UnicodeError) as error:
                yield _Step(task, FileFailed(f"It cannot be read: {error}"))

    def _unpacked(self, stored: IO[bytes]) -> IO[bytes]:
        if self._job.compression_type == "Gzip":
            return cast(IO[bytes], gzip.GzipFile(mode="rb", fileobj=stored))
        return stored

    def _type_of(self, file: StoredFile) -> str | None:
        return self._job.content_type or type_of_input(file.name)

    # In the calling threads.

    def _transform(self, task: _Task, processing: Processing, batch: Batch) -> Output:
        if task.has_failed or not batch.filled:
            return processing.output_of_blanks(batch)
        try:
            reply = self._call(processing, batch, self._job.max_retries)
        except CallFailed as failure:
            raise processing.explained(self._blame(processing, batch, failure)) from None
        except FileFailed as failure:
            raise processing.explained(failure) from None
        return processing.output_of(batch, *reply)

    def _call(
        self, processing: Processing, batch: Batch, max_retries: int
    ) -> tuple[bytes, str | None]:
        is_chunked = not self.parameters.max_payload_bytes
        body, headers = processing.body_of(batch), processing.headers_of(batch)
        return self._container.invoke(body, headers, is_chunked, max_retries)

    def _blame(self, processing: Processing, batch: Batch, failure: CallFailed) -> FileFailed:
        """Halve a failed batch for as long as one half fails in the same way."""
        while len(batch.numbers) > 1 and failure.status in _SEARCHABLE_STATUSES:
            if not (found := self._failing_half(processing, batch, failure.status)):
                break
            batch, failure = found
        reason = str(failure) + " See --content-type." * (failure.status == 415)
        if self._job.split_type == "None":
            return FileFailed(reason)
        numbers = dict(enumerate(processing.numbers_by_line(batch), 1))
        reason = _LINE_NUMBER.sub(lambda line: str(numbers.get(int(line[0]), line[0])), reason)
        named = re.match(r"400 bad_input: Line (\d{1,18})\b", reason)
        if named and int(named[1]) in numbers.values():  # It may be the header.
            return record_failed(int(named[1]), reason)
        return FileFailed(reason, batch.numbers)

    def _failing_half(
        self, processing: Processing, batch: Batch, status: int
    ) -> tuple[Batch, CallFailed] | None:
        for half in batch.halves():
            try:
                if half.filled:
                    self._call(processing, half, max_retries=0)
            except CallFailed as failure:
                # A header that went unrecognised fails when alone, which is no fault of its own.
                if failure.status == status and "no row follows it" not in str(failure):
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


def _write(step: _Step, file: IO[bytes], header: bytes | None) -> bytes | None:
    """`header` is how the file's first reply answered its header, which this returns."""
    if isinstance(step.output, FileFailed):
        raise step.output
    if not step.output:
        return header
    output = step.output.get()
    if header and output.header not in (header, b""):
        raise FileFailed(
            f"One request's results are headed {header[:200]!r}, and another's "
            f"{output.header[:200]!r}. If the file has no header, add `; header=absent` to "
            "--content-type."
        )
    file.write(output.rows if header else output.header + output.rows)
    return output.header if header is None and step.records else header
