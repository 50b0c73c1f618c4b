"""Stoker alone, on the CPU: memory shared between workers, and what large bodies cost."""

import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import psutil

from benchmarks.common import heading, model_folder, ms_since, row, spread
from tests.harness import Call, Server, make_model

MB = 2**20


def pss_mb(model, workers):
    with Server(model, workers=workers).wait_ready() as server:
        for _ in range(20):
            for call in [server.send(b"answer") for _ in range(2 * workers)]:
                assert call.reply().status == 200
        assert all(worker["requests"] for worker in server.workers())
        pids = [server.process.pid, *server.descendants()]
        return sum(psutil.Process(pid).memory_full_info().pss for pid in pids) / MB


def echo_ms_per_mb(port, size_mb):
    body, times = bytes(size_mb * MB), []
    for _ in range(7):
        sent_at = time.monotonic()
        reply = Call(port, "POST", "/invocations", body).reply()
        times.append(ms_since(sent_at) / size_mb)
        assert reply.body == body
    return times


def report():
    with model_folder("shared_weights", weights_mb=200) as model:
        one, four = pss_mb(model, 1), pss_mb(model, 4)
        print("\n### Memory (PSS) of all processes, with a 200 MB model\n")
        heading("1 worker", "4 workers", "Ratio")
        row(f"{one:.0f} MB", f"{four:.0f} MB", f"{four / one:.2f}x")

        print("\n### Large bodies, echoed\n")
        heading("Body", "Latency per MB", "/ping meanwhile: median, most")
        server = Server(make_model(model, "puppet"), max_payload_mb=0)
        with ProcessPoolExecutor(1) as sender, server.wait_ready():
            for size_mb in (10, 30, 100):
                echoes, pings_ms = sender.submit(echo_ms_per_mb, server.port, size_mb), []
                while not echoes.done():
                    sent_at = time.monotonic()
                    assert server.ping() == 200
                    pings_ms.append(ms_since(sent_at))
                    time.sleep(0.01)
                pings = f"{statistics.median(pings_ms):.1f} ms, {max(pings_ms):.1f} ms"
                row(f"{size_mb} MB", spread(echoes.result()), pings)
