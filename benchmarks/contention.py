"""Stoker alone, on the CPU, when the machine or the front has too much to do."""

import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

from benchmarks.common import busy_cores, heading, ms_since, paired_ratio, row, spread
from tests.harness import PHOTO, Call, Server, make_model

UPLOADS, UPLOAD_BYTES = 100, 30 * 2**20
ROUNDS = 20


def segment_ms(server):
    times_ms = []
    for _ in range(3):
        sent_at = time.monotonic()
        assert server.post(PHOTO.read_bytes(), "image/jpeg").status == 200
        times_ms.append(ms_since(sent_at))
    return statistics.median(times_ms)


def report_busy_cores(**environ):
    quiet_ms, busy_ms = [], []
    with Server("--example=segment", environ=environ).wait_ready() as server:
        for _ in range(ROUNDS):
            quiet_ms.append(segment_ms(server))
            with busy_cores(len(os.sched_getaffinity(0))):
                busy_ms.append(segment_ms(server))
    ratio = "{:.2f} ({:.2f}-{:.2f})".format(*paired_ratio(busy_ms, quiet_ms))
    row(spread(quiet_ms), spread(busy_ms), ratio)


def upload_at_once(port):
    body = bytes(UPLOAD_BYTES)
    with ThreadPoolExecutor(UPLOADS) as pool:
        calls = pool.map(lambda _: Call(port, "POST", "/invocations", body).reply(), range(UPLOADS))
        return sum(reply.status == 200 for reply in calls)


def report_uploads():
    longest_ms, answered = [], []
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1) as sender:
        model = make_model(Path(folder), "puppet")
        (model / "code" / "inference.py").write_text(
            "def model_fn(folder): pass\ndef transform_fn(model, body, kind, accept): return '1'"
        )
        with Server(model).wait_ready() as server:
            for _ in range(5):
                uploads, pings_ms = sender.submit(upload_at_once, server.port), []
                while not uploads.done():
                    sent_at = time.monotonic()
                    assert server.ping() == 200
                    pings_ms.append(ms_since(sent_at))
                    time.sleep(0.01)
                longest_ms.append(max(pings_ms))
                answered.append(uploads.result())
    row(spread(longest_ms), spread(answered, "of 100"))


def report():
    print("\n### The `segment` example, with every core kept busy\n")
    heading("Quiet", "Contended", "Ratio")
    report_busy_cores()
    print("\n### 100 uploads of 30 MB at once\n")
    heading("The slowest /ping", "Answered; the rest are over `max_queue_mb`")
    report_uploads()
