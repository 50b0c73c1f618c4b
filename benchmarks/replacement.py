"""What it costs to replace a worker on a GPU, with and without deferred uploads and a standby.

`make test-gpu` runs it on a real card, and `make bench-replacement` on the simulated one.
"""

import argparse
import sys
import time
from statistics import median

from benchmarks.common import heading, machine, model_folder, ms_since, row, spread
from benchmarks.faults import after_crash
from tests.harness import Server, wait_for

WEIGHTS_MB = 200
SYNTHETIC = {f"A 4 s model_fn, {WEIGHTS_MB} MB": {}}
FROM_THE_HUB = {
    title: {"CHECKPOINT": checkpoint, "ARCHITECTURE": architecture}
    for title, checkpoint, architecture in (
        ("SAM 2", "facebook/sam2.1-hiera-tiny", "Sam2Model"),
        ("DistilBERT", "distilbert/distilbert-base-uncased", "DistilBertModel"),
        ("distilgpt2", "distilbert/distilgpt2", "GPT2LMHeadModel"),
    )
}
WAYS = {
    "in each worker": {"preload": "weights", "standby": "off"},
    "deferred": {"standby": "off"},
    "deferred, standby": {"standby": "on"},
}
STEPS = ("fork", "device", "load", "upload", "warmup")


def settle(server, settings):
    server.wait_ready()
    if settings["standby"] == "on":
        wait_for(lambda: [each["state"] for each in server.status()["standbys"]] == ["ready"])


def measure(model, environ, settings, crashes):
    """The time to the first worker, the time from each crash to an answer, and the steps."""
    started_at = time.monotonic()
    with Server(model, environ=environ, device="cuda", workers=1, **settings) as server:
        server.event("worker_ready")
        start_ms, crash_ms = ms_since(started_at), []
        preloaded = server.event("preloaded")
        assert (preloaded["stage"] == "model") == ("preload" not in settings), preloaded
        for _ in range(crashes):
            settle(server, settings)
            crash_ms.append(after_crash(server))
        return start_ms, crash_ms, [each["steps_ms"] for each in server.events("worker_ready")[1:]]


def report(title, model, environ, rounds):
    starts_ms, crashes_ms, steps_ms = ({way: [] for way in WAYS} for _ in range(3))
    for is_first in (index == 0 for index in range(rounds)):
        for way, settings in WAYS.items():
            if way == "deferred" and not is_first:
                continue  # A standby comes after the first start, and so makes no difference to it.
            start_ms, crash_ms, steps = measure(model, environ, settings, crashes=3 * is_first)
            starts_ms[way].append(start_ms)
            crashes_ms[way] += crash_ms
            steps_ms[way] += steps
    for way in WAYS:
        steps = steps_ms[way]
        parts = [f"{median(e[s] for e in steps):,.0f}" if s in steps[0] else "" for s in STEPS]
        row(title, way, spread(starts_ms[way]), spread(crashes_ms[way]), *parts)


def failures_while_recycling(model, calls):
    with Server(model, device="cuda", workers=1, recycle_peak_mb=500).wait_ready() as server:
        statuses = [server.post(b"large").status for _ in range(calls)]
        failures, recycles = calls - statuses.count(200), len(server.events("worker_recycled"))
    print(f"\n{calls} large requests in a row: {recycles} recycles, {failures} failures.")
    return failures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hub", action="store_true", help="Add three models from the hub.")
    parser.add_argument("--rounds", type=int, default=1, help="Starts of each server.")
    options = parser.parse_args()
    print(f"{machine()}. Median (least-most). Steps are medians, in ms.\n")
    heading("Model", "Load", "First start", "Crash to next answer", *STEPS)
    with model_folder("heavy", WEIGHTS_MB) as model:
        for title, environ in (SYNTHETIC | (FROM_THE_HUB if options.hub else {})).items():
            report(title, model, environ, options.rounds)
        sys.exit(failures_while_recycling(model, calls=10))


if __name__ == "__main__":
    main()
