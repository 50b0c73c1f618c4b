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
DISTILBERT = "distilbert/distilbert-base-uncased"
MODELS = {  # Each one's title, and its variables for handlers/heavy.py.
    "slow": (f"A 4 s model_fn, {WEIGHTS_MB} MB", {}),
    "forward": ("A forward pass in model_fn, 200 MB", {"LOAD": "forward_pass"}),
    "meta": ("Meta's SAM 2", {"LOAD": "metas_sam2"}),
    **{
        name: (title, {"LOAD": load, "CHECKPOINT": checkpoint, "ARCHITECTURE": f"{kind}Model"})
        for name, title, load, checkpoint, kind in (
            ("sam2", "transformers' SAM 2", "from_the_hub", "facebook/sam2.1-hiera-tiny", "Sam2"),
            ("bert", "DistilBERT", "from_the_hub", DISTILBERT, "DistilBert"),
            ("peft", "DistilBERT, PEFT merge", "peft_merge", DISTILBERT, "DistilBert"),
            ("gpt2", "distilgpt2", "from_the_hub", "distilbert/distilgpt2", "GPT2LMHead"),
        )
    },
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


def after_leaving(server):
    """A call that outlasts the grace period comes first, to show that no lazy load is under way."""
    server.post(b"linger")
    call = server.send(b"long")
    time.sleep(0.1)
    left_at = time.monotonic()
    call.leave()
    assert server.post(b"answer").status == 200
    return ms_since(left_at)


def report_leaving(model, name):
    (title, environ), settings, times_ms = MODELS[name], {"standby": "on"}, []
    with Server(model, environ=environ, device="cuda", workers=1, **settings) as server:
        for _ in range(5):
            settle(server, settings)
            times_ms.append(after_leaving(server))
    print(f"\n{title}, from a caller leaving a 30 s call to the next answer: {spread(times_ms)}.")


def measure(model, environ, settings, crashes):
    """The time to the first worker, and from each crash to an answer; the steps; the digest."""
    started_at = time.monotonic()
    with Server(model, environ=environ, device="cuda", workers=1, **settings) as server:
        server.event("worker_ready")
        start_ms, crash_ms = ms_since(started_at), []
        for _ in range(crashes):
            settle(server, settings)
            crash_ms.append(after_crash(server))
        digest = server.post(b"digest")
        assert digest.status == 200, digest
        preloaded = server.events("preloaded")[-1]
        assert (preloaded["stage"] == "model") == ("preload" not in settings), preloaded
        steps_ms = [each["steps_ms"] for each in server.events("worker_ready")[1:]]
        return start_ms, crash_ms, steps_ms, digest.body


def report(title, model, environ, rounds, is_quick):
    ordinary, without_standby, usual = WAYS
    ways = [ordinary, usual] if is_quick else list(WAYS)
    starts_ms, crashes_ms, steps_ms = ({way: [] for way in ways} for _ in range(3))
    digests = set()
    for index in range(rounds):
        for way in reversed(ways) if index % 2 else ways:
            if way == without_standby and index:
                continue  # A standby comes after the first start, and so makes no difference to it.
            crashes = 0 if index or (is_quick and way == ordinary) else 3
            start_ms, crash_ms, steps, digest = measure(model, environ, WAYS[way], crashes)
            starts_ms[way].append(start_ms)
            crashes_ms[way] += crash_ms
            steps_ms[way] += steps
            digests.add(digest)
    assert len(digests) == 1, f"{title} has other tensors when it is deferred"
    for way in ways:
        steps, crashes = steps_ms[way], spread(crashes_ms[way]) if crashes_ms[way] else ""
        parts = [[each[step] for each in steps if step in each] for step in STEPS]
        medians = [f"{median(part):,.0f}" if part else "" for part in parts]
        ratio = median(starts_ms[way]) / median(starts_ms[ordinary])
        row(title, way, spread(starts_ms[way]), f"{ratio:.2f}", crashes, *medians)


def failures_while_recycling(model, calls):
    with Server(model, device="cuda", workers=1, recycle_peak_mb=500).wait_ready() as server:
        statuses = [server.post(b"large").status for _ in range(calls)]
        failures, recycles = calls - statuses.count(200), len(server.events("worker_recycled"))
    print(f"\n{calls} large requests in a row: {recycles} recycles, {failures} failures.")
    return failures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=1, help="Starts of each server.")
    parser.add_argument("--quick", action="store_true", help="Crash only workers with a standby.")
    options = parser.parse_args()
    print(f"{machine()}. Median (least-most). Steps are medians, in ms.")
    print("It stops at a load that is not deferred, or whose tensors then differ.\n")
    heading("Model", "Load", "First start", "Ratio", "Crash to next answer", *STEPS)
    with model_folder("heavy", WEIGHTS_MB) as model:
        for title, environ in map(MODELS.get, options.models):
            report(title, model, environ, options.rounds, options.quick)
        for name in sorted({"meta", "sam2"} & set(options.models)):
            report_leaving(model, name)
        sys.exit(0 if options.quick else failures_while_recycling(model, calls=10))


if __name__ == "__main__":
    main()
