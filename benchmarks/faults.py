"""How fast the server gets over each fault, on the CPU. Run it with `make bench-faults`.

Times are a client's, over loopback. Exits with 1 if a target is missed by the worst of its runs.
"""

import os
import random
import signal
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean

from benchmarks.common import heading, machine, model_folder, ms_since, percentile, row, spread
from tests.harness import STOKER, Server, make_model, memory_cgroup, wait_for

DEADLINE_MS = 300
WITH_DEADLINE = {"X-Amzn-SageMaker-Custom-Attributes": f"deadline_ms={DEADLINE_MS}"}
missed = []


def report(what, target, measured, is_met):
    row(what, target, measured, {True: "met", False: "MISSED", None: ""}[is_met])
    if is_met is False:
        missed.append(what)


def timed(what, target_ms, trial, server, runs):
    times_ms = [trial(server) for _ in range(runs)]
    is_met = target_ms and max(times_ms) <= target_ms
    report(what, f"{target_ms:,} ms" if target_ms else "", spread(times_ms), is_met)


def answer(server):
    reply = server.post(b"answer")
    assert reply.status == 200, reply.body
    return int(reply.body)


def after_disconnect(body, *, keeps_worker):
    def trial(server):
        # A call that outlasts the grace period shows that no lazy load is under way.
        pid = int(server.post(b"answer" if keeps_worker else b"linger").body)
        call = server.send(body)
        time.sleep(0.1)
        left_at = time.monotonic()
        call.leave()
        assert (answer(server) == pid) == keeps_worker
        return ms_since(left_at)

    return trial


def lateness_of_504(server):
    server.post(b"linger")
    sent_at = time.monotonic()
    assert server.post(b"spin", headers=WITH_DEADLINE).status == 504
    return ms_since(sent_at) - DEADLINE_MS


def after_hang(body):
    def trial(server):
        server.post(b"linger")
        sent_at = time.monotonic()
        assert server.post(body, headers=WITH_DEADLINE).status == 504
        answer(server)
        return ms_since(sent_at) - DEADLINE_MS

    return trial


def after_crash(server):
    answer(server)
    sent_at = time.monotonic()
    assert server.post(b"crash").status == 500
    answer(server)
    return ms_since(sent_at)


def ping_when_full(model):
    with Server(model, workers=2).wait_ready() as server:
        calls = [server.send(b"spin") for _ in range(2 + 256)]
        server.wait_queue(256)
        assert server.post(b"answer").status == 503
        times_ms = []
        for _ in range(1000):
            sent_at = time.monotonic()
            assert server.ping() == 200
            times_ms.append(ms_since(sent_at))
            time.sleep(0.002)
        for call in calls:
            call.leave()
    p99_ms = percentile(times_ms, 0.99)
    measured = f"p99 {p99_ms:.1f} ms, median {percentile(times_ms, 0.5):.1f} ms"
    report(
        "/ping, with both cores' workers busy and the queue full",
        "p99 20 ms",
        measured,
        p99_ms <= 20,
    )


def until_ping_fails(*, with_template):
    def trial(server):
        answer(server)
        status, weights = server.status(), server.model / "weights.pt"
        away = weights.rename(server.model / "away")
        killed_at = time.monotonic()
        for process in [status["template"]] * with_template + status["workers"]:
            os.kill(process["pid"], signal.SIGKILL)
        wait_for(lambda: server.ping() == 503)
        taken_ms = ms_since(killed_at)
        away.rename(weights)
        server.wait_state("serving")
        return taken_ms

    return trial


def leak(model):
    what = "leaking 50 MB a request, 4 clients, 1,000 requests, 2 GB cgroup"
    with ExitStack() as stack:
        try:
            command = (*stack.enter_context(memory_cgroup(2048)), *STOKER)
        except OSError as error:
            return report(what, "no failure", f"not run: cannot make a cgroup ({error})", None)
        server = stack.enter_context(Server(model, command=command)).wait_ready()
        pings, is_over = [], threading.Event()

        def keep_pinging():
            while not is_over.wait(0.02):
                pings.append(server.ping())

        with ThreadPoolExecutor(1) as pinger, ThreadPoolExecutor(4) as clients:
            pinging = pinger.submit(keep_pinging)
            try:
                statuses = list(clients.map(lambda _: server.post(b"leak").status, range(1000)))
            finally:
                is_over.set()
            pinging.result()
    failures = [sum(status != 200 for status in each) for each in (statuses, pings)]
    kills, recycles = len(server.events(oom_killed=True)), len(server.events("worker_recycled"))
    measured = (
        f"{failures[0]} failed requests, {failures[1]} of {len(pings)} pings failed, "
        f"{kills} OOM kills, {recycles} recycles"
    )
    return report(what, "no failure", measured, not any([*failures, kills]))


def goodput_at_overload():
    """Four times as much work arrives as one worker can do, and its mix changes twice."""
    draw, calls = random.Random(1), []
    with (
        tempfile.TemporaryDirectory() as folder,
        ThreadPoolExecutor(400) as callers,
        Server(make_model(Path(folder), "puppet"), deadline_s=3).wait_ready() as server,
    ):
        started_at = due_at = time.monotonic()
        for ends_s, mix_s in ((10, [0.05]), (40, [1.0]), (70, [0.1] * 4 + [1.0])):
            while (due_at := due_at + draw.expovariate(4 / fmean(mix_s))) < started_at + ends_s:
                time.sleep(max(0, due_at - time.monotonic()))
                work_s = draw.choice(mix_s)
                calls.append((work_s, callers.submit(server.invoke, "sleep", seconds=work_s)))
        useful_s = sum(work_s for work_s, call in calls if call.result().status == 200)
        share = useful_s / (time.monotonic() - started_at)
    report("goodput at 4x overload", "90%", f"{share:.0%} of capacity", share >= 0.9)


def main():
    print(f"{machine()}. Median (least-most).\n")
    heading("Fault", "Target", "Measured", "")
    with model_folder("faulty", weights_mb=200) as model:
        with Server(model).wait_ready() as server:
            what = "caller leaves a long call, to next answer"
            timed(
                f"{what}, new worker",
                700,
                after_disconnect(b"spin", keeps_worker=False),
                server,
                10,
            )
            for body in ("stream", "poll"):
                trial = after_disconnect(body.encode(), keeps_worker=True)
                timed(f"{what}, same worker ({body})", 20, trial, server, 20)
            timed("504 after the deadline", 50, lateness_of_504, server, 10)
            for hang in ("hold the GIL", "swallow"):
                what = f"hang ({hang}), deadline to next answer"
                timed(what, 1200, after_hang(hang.encode()), server, 5)
            timed("crash to next answer, pre-forked", 150, after_crash, server, 20)
            what = "template and workers dead and unloadable, to /ping 503"
            timed(what, 5000, until_ping_fails(with_template=True), server, 3)
        with Server(model, on_cancel="keep").wait_ready() as server:
            what = "caller leaves a long call, to next answer, same worker (`keep`)"
            timed(what, 20, after_disconnect(b"spin", keeps_worker=True), server, 20)
        with Server(model, preload="off").wait_ready() as server:
            timed("crash to next answer, `preload=off`", None, after_crash, server, 3)
            what = "workers dead and unloadable, to /ping 503, `preload=off`"
            timed(what, 5000, until_ping_fails(with_template=False), server, 3)
        ping_when_full(model)
        leak(model)
    goodput_at_overload()
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
