"""Handlers that wait, and clicks on an image that SAM 2 keeps in a session.

Run it with `make bench-sessions`. It fails if a call does, or if an answer is wrong.
"""

import argparse
import json
import random
import runpy
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import psutil
import torch

from benchmarks.common import heading, machine, model_folder, ms_since, percentile, row, spread
from stoker.cli._options import EXAMPLES
from tests.harness import PHOTO, Server, wait_for

CALLERS, WAIT_S = 32, 0.2


def keep_calling(server, until):
    calls = 0
    with closing(HTTPConnection("127.0.0.1", server.port)) as connection:
        while time.monotonic() < until:
            connection.request("POST", "/invocations", str(WAIT_S))
            assert connection.getresponse().read() == b"done"
            calls += 1
    return calls


def rate(server, seconds, callers=CALLERS):
    started_at = time.monotonic()
    with ThreadPoolExecutor(callers) as threads:
        calls = sum(threads.map(keep_calling, [server] * callers, [started_at + seconds] * callers))
    return calls / (time.monotonic() - started_at)


def memory_mb(server):
    processes = map(psutil.Process, (server.process.pid, *server.descendants()))
    return sum(each.memory_full_info().pss for each in processes) / 2**20


def time_to_cancel_ms(server):
    """Among 31 other callers."""
    times_ms = []
    with ThreadPoolExecutor(1) as threads:
        others = threads.submit(rate, server, 6, CALLERS - 1)
        for count in range(1, 21):
            call = server.send("60")
            time.sleep(0.25)
            left_at = time.monotonic()
            call.leave()
            lines = wait_for(
                lambda n=count: (
                    (e := server.events("handler_output", stream="stdout"))[n - 1 :] and e
                )
            )
            times_ms.append((float(lines[-1]["message"].split()[-1]) - left_at) * 1000)
        others.result()
    assert len(server.events("worker_ready")) == 1
    return times_ms


def report_waiting():
    heading("Handler", "Requests a second", "Of the possible", "Server's memory, MB")
    ways = {
        "Plain": {"environ": {"PLAIN": "1"}},
        "Plain, on 32 threads": {"environ": {"PLAIN": "1"}, "max_concurrency": CALLERS},
        "async": {},
    }
    with model_folder("waiting", 0) as model:
        for name, options in ways.items():
            with Server(model, **options) as server:
                per_s = rate(server.wait_ready(), 6)
                row(
                    name,
                    f"{per_s:.1f}",
                    f"{per_s * WAIT_S / CALLERS:.0%}",
                    round(memory_mb(server)),
                )
                if name == "async":
                    print(
                        f"\nA leaver's task is cancelled in {spread(time_to_cancel_ms(server))}.\n"
                    )


def decoder_alone():
    """Gives a function that times one point, with as many threads as each of two workers has."""
    torch.set_num_threads(max(1, psutil.cpu_count() // 2))
    script = runpy.run_path(str(EXAMPLES / "sam2" / "code" / "inference.py"))
    model = script["preload_fn"](".").eval()
    with torch.inference_mode():
        embeddings = script["embed"](script["read_image"](PHOTO.read_bytes()), model)

    @torch.inference_mode()
    def click():
        started_at, labels = time.monotonic(), torch.ones(1, 1, 1, dtype=torch.long)
        model(image_embeddings=embeddings, input_points=torch.rand(1, 1, 1, 2), input_labels=labels)
        return ms_since(started_at)

    return click


def report_clicks(clicks):
    direct_click, choose = decoder_alone(), random.Random(1).choice
    points = [[x, y] for x in range(50, 600, 125) for y in range(50, 400, 100)]
    calls, direct_ms, answers = [], [], {}
    with Server(EXAMPLES / "sam2", workers=2, max_requests=20, deadline_s=120) as server:
        opening = {"X-Amzn-SageMaker-Custom-Attributes": "session=open"}
        server.wait_ready()
        started_at = time.monotonic()
        opened = server.post(PHOTO.read_bytes(), "image/jpeg", headers=opening)
        print(f"Opening a session takes {ms_since(started_at):,.0f} ms.\n")
        session = {"X-Amzn-SageMaker-Session-Id": opened.headers["X-Amzn-SageMaker-New-Session-Id"]}
        for number in range(clicks):
            body, started_at = json.dumps({"points": [choose(points)]}), time.monotonic()
            reply = server.post(body, "application/json", headers=session)
            calls.append((ms_since(started_at), reply.request_id))
            assert reply.status == 200 and answers.setdefault(body, reply.json) == reply.json, reply
            if number % 20 in (8, 9, 10):  # Well away from a recycle, which must get no head start.
                direct_ms.append(direct_click())
        workers = [server.event("request", request_id=each)["worker"] for _, each in calls]
    times_ms = [time_ms for time_ms, _ in calls]
    after_ms = [
        ms for ms, old, new in zip(times_ms[1:], workers, workers[1:], strict=False) if old != new
    ]
    heading("Click", "Count", "Median (least-most)", "p99, ms", "Mean, against the decoder alone")
    for name, some in (
        ("Decoder alone", direct_ms),
        ("Any", times_ms),
        ("After a recycle", after_ms),
    ):
        ratio = statistics.fmean(some) / statistics.fmean(direct_ms)
        row(name, len(some), spread(some), round(percentile(some, 0.99)), f"{ratio:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clicks", type=int, default=500)
    options = parser.parse_args()
    print(f"{machine()}.\n")
    report_waiting()
    report_clicks(options.clicks)


if __name__ == "__main__":
    main()
