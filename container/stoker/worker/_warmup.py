"""The samples in a model's warmup/ folder, which also show whether a failing worker is broken."""

import time
from collections.abc import Iterator
from pathlib import Path

from stoker.worker._failures import describe
from stoker_handler._for_server import Call, HandlerRequest, LoadError, RequestError, type_of_file
from stoker_handler._for_workers import Batcher, in_one_task


class Warmup:
    def __init__(self, batcher: Batcher, model_dir: str) -> None:
        self._batcher = batcher
        paths = Path(model_dir, "warmup").glob("*")
        self.samples = sorted(path for path in paths if path.is_file() and path.name[0] != ".")
        self._quickest: Path | None = None

    def run(self) -> None:
        self._quickest = min(self.samples, key=self._answer, default=None)

    def replay(self) -> None:
        """Raise if the quickest sample can no longer be answered."""
        if self._quickest:
            self._answer(self._quickest)

    def _answer(self, sample: Path) -> float:
        """Gives the time that it took."""
        started_at, headers = time.monotonic(), {"CONTENT-TYPE": type_of_file(sample.name)}
        try:
            request = HandlerRequest(
                f"warmup-{sample.name}", bytearray(sample.read_bytes()), headers
            )
            whole_answer(self._batcher, request)
            if request.status >= 400:
                raise RuntimeError(f"the handler set status {request.status}")
        except Exception as error:
            message = f"The sample warmup/{sample.name} failed: {describe(error)}"
            if isinstance(error, RequestError) and error.status < 500:
                message += " (Remove any file in warmup/ that is not a request for this handler.)"
            raise LoadError(message) from error
        return time.monotonic() - started_at


def whole_answer(batcher: Batcher, request: HandlerRequest) -> bytes:
    """Answer a request that has no caller, to the end of its stream. Raises if it fails."""

    def answer() -> bytes:
        with Call([request]):
            (result,) = batcher.answer([request])
            if isinstance(result, Exception):
                raise result
            return b"".join(result if isinstance(result, Iterator) else [result])

    try:
        return in_one_task(answer) if batcher.is_async else answer()
    finally:
        request.is_over = True
