"""Any file can be summarised as a log, whatever wrote it."""

from contextlib import suppress
from io import BytesIO

from stoker.tools.log_analysis import Compressed, Summary, parse_lines, read_lines

_HEAD = b'{"time":"2026-01-01T00:00:01.000Z","level":"info","event":'
_REQUEST = (
    b'%s"request","request_id":"a-1","status":200,"total_ms":%d,"queue_ms":%d,"pid":1,'
    b'"growth_mb":20,"peak_mb":3,"where":"a.py:1","stages_ms":{"predict_fn":1}}\n'
)
SEEDS = [
    b"".join(_REQUEST % (_HEAD, *times_ms) for times_ms in ((2, 1), (2, 1), (900, 1), (950, 800))),
    _HEAD + b'"request_failed","code":"deadline_exceeded","where":"a.py:1","queue_ms":5}',
    _HEAD + b'"worker_recycled","reason":"host_growth","growth_per_request_mb":9}\n',
    _HEAD + b'"worker_ready","start_ms":5}\n' + _HEAD + b'"reloaded"}',
    _HEAD + b'"metrics","growth_per_request":50000000}',
    b"web-1  | 00:00:01.000  error    start_failed  It broke  pid=1\r\n    Traceback\r\nError",
    "00:00:01.000  info     request  status=200  total_ms=1".encode("utf-16"),
]


def check(data):
    with suppress(Compressed):
        summary = Summary(parse_lines(read_lines(BytesIO(data), follow=False)))
        assert any(line.startswith("Requests: ") for line in summary.lines())
