"""The samples in a model's warmup/ folder, which also show whether an interruption did harm."""

import time
from collections.abc import Iterator
from pathlib import Path

from stoker.worker._failures import describe
from stoker.worker._rounding import differ_only_by_rounding
from stoker_handler._batching import Batcher
from stoker_handler._context import Context
from stoker_handler._errors import LoadError
from stoker_handler._media_types import type_of_file
from stoker_handler._protocol import HandlerRequest


class Warmup:
    def __init__(self, batcher: Batcher, context: Context, *, may_round: bool) -> None:
        self._may_round = may_round
        self._batcher = batcher
        self._context = context
        folder = Path(context.system_properties["model_dir"], "warmup")
        self.samples = sorted(
            path for path in folder.glob("*") if path.is_file() and not path.name.startswith(".")
        )
        self._reference: tuple[Path, bytes] | None = None
        self._quickest: Path | None = None

    def run(self) -> None:
        """Answer every sample, and keep the quickest one whose answer repeats."""
        answers = []
        for sample in self.samples:
            started_at = time.monotonic()
            body = self._answer(sample)
            answers.append((time.monotonic() - started_at, sample, body))
        self._quickest = min(answers)[1] if answers else None
        # A handler with a counter or a random answer has nothing that could be compared.
        for _, sample, body in sorted(answers):
            if self._answer(sample) == body:
                self._reference = sample, body
                return

    def replay(self) -> None:
        """Raise if the quickest sample can no longer be answered."""
        if self._quickest:
            self._answer(self._quickest)

    def changed_sample(self) -> str | None:
        """The name of the reference sample, if it is no longer answered as it was."""
        if self._reference is None:
            return None
        sample, body = self._reference
        try:
            answer = self._answer(sample)
        except LoadError:
            return sample.name
        if answer == body or (self._may_round and differ_only_by_rounding(answer, body)):
            return None
        return sample.name

    def _answer(self, sample: Path) -> bytes:
        headers = {"CONTENT-TYPE": type_of_file(sample.name)}
        try:
            request = HandlerRequest(
                f"warmup-{sample.name}", bytearray(sample.read_bytes()), headers
            )
            body = whole_answer(self._batcher, self._context, request)
            if request.status >= 400:
                raise RuntimeError(f"the handler set status {request.status}")
        except Exception as error:
            raise LoadError(f"The sample warmup/{sample.name} failed: {describe(error)}") from error
        return body


def whole_answer(batcher: Batcher, context: Context, request: HandlerRequest) -> bytes:
    """Answer a request that has no caller, to the end of its stream. Raises if it fails."""
    with context._viewing([request]):
        (result,) = batcher.answer([request])
        if isinstance(result, Exception):
            raise result
        return b"".join(result if isinstance(result, Iterator) else [result])
