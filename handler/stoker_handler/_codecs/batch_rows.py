"""A batch transform pairs output with input by position, so a reply has a row for each row."""

import os
from dataclasses import dataclass, field

from stoker_handler._errors import BadInput, RequestError
from stoker_handler._media_types import bare_type, parameter_of
from stoker_handler._protocol import HandlerRequest
from stoker_handler._tables import LAYOUT_HEADER, SPLIT_TYPE_VARIABLE


@dataclass
class BatchRows:
    """What a reader notes of a request's rows, for the writer of its reply."""

    layout: str = ""
    header: int | None = None  # The header's row. Rows are counted from 1.
    gaps: list[int] = field(default_factory=list)  # The other rows that hold no record.

    def told(self, name: str) -> str | None:
        return parameter_of(self.layout, name)

    def splits_by_line(self, text: str) -> bool:
        """Whether each line of plain text is a record, and not the whole of it."""
        if split_type := bare_type(self.layout):
            return split_type == "line"
        is_single = os.environ.get("SAGEMAKER_BATCH_STRATEGY") == "SINGLE_RECORD"
        if is_single or not {"\n", "\r"} & set(text.strip()):
            return False
        raise BadInput(
            "The text has several lines, which may be one record or several. Set the variable "
            f"{SPLIT_TYPE_VARIABLE} to the job's SplitType, Line or None."
        )

    def align(self, reply: bytes, record_count: int, *, is_headed: bool) -> bytes:
        """The reply, with a blank line for each row that it does not answer."""
        lines, gaps = reply.splitlines(keepends=True), set(self.gaps)
        if len(lines) != record_count + is_headed:
            raise RequestError(
                f"The model's result makes {len(lines)} lines, but {record_count + is_headed} "
                "came in. A batch transform needs one output line for each input line."
            )
        if self.header and not is_headed:
            gaps.add(self.header)
        if not gaps:
            return reply
        rows, answers = range(1, len(lines) + len(gaps) + 1), iter(lines)
        return b"".join(b"\n" if row in gaps else next(answers) for row in rows)


def start_batch_rows(request: HandlerRequest) -> BatchRows | None:
    """None outside a batch transform."""
    layout = request.header(LAYOUT_HEADER)
    if not layout and os.environ.get("SAGEMAKER_BATCH", "").lower() != "true":
        return None
    request.reply_plan = rows = BatchRows(layout or os.environ.get(SPLIT_TYPE_VARIABLE, ""))
    return rows
