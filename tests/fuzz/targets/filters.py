"""Filters and joins give a result for each record, or refuse the job or the file with a reason."""

import json
from contextlib import suppress
from io import BytesIO

from stoker.tools.transform._errors import FileFailed
from stoker.tools.transform._processing import Processing
from stoker.tools.transform._source import Source
from stoker_aws._job import CSV, JSON_LINES, InvalidJob, Job

# A byte of options, and then the two filters, the file and the reply, with NULs between them.
SEEDS = [
    b'\x02$[1:]\0$[0,-1]\0id,"a,""b",2\r\n\n,2,3\n\x000.5\n0.7\n',
    b"\x00$[*]\0$[0]\0\xef\xbb\xbf1,2\n\x003,4\n",
    b"""\x03$.a\0$['a','SageMakerOutput']\0{"a":[1,2]}\n{"a":"\\ud800"}\n\x001\n{"b":2}\n""",
    b'\x01$.*[0:2].x\0$[-1]\0{"k":[{"x":1e999}]}\n\0[1,[2]]\n',
    b"\x03$[0]\0$\0" + b"[" * 990 + b"]" * 990 + b"\n\0" + b"[" * 990 + b"]" * 990,
]


def check(data):
    if len(parts := data[1:].split(b"\0", 3)) < 4:
        return
    media_type, is_join = JSON_LINES if data[0] & 1 else CSV, data[0] & 2
    with suppress(InvalidJob, FileFailed, UnicodeDecodeError):
        job = Job(
            "in",
            "out",
            content_type=media_type,
            accept=media_type,
            split_type="Line",
            assemble_with="Line",
            input_filter=parts[0].decode(errors="replace"),
            output_filter=parts[1].decode(errors="replace"),
            join_source="Input" if is_join else "None",
        )
        source = Source(BytesIO(parts[2]), job, media_type, 0)
        processing = Processing(job, source.layout, is_single=False)
        for batch in source.batches(is_single=False):
            if not (count := len(batch.filled)):
                continue
            assert processing.body_of(batch).count(b"\n") >= count - (not job.reads_input)
            output = processing.output_of(batch, parts[3], media_type).rows
            if job.processes_output and media_type == JSON_LINES:
                lines = [line for line in output.split(b"\n") if line]
                assert len(lines) == count
                for line in lines:
                    with suppress(RecursionError):
                        json.loads(line.decode(errors="replace"), parse_int=str)
