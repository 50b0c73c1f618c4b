"""Stoker beside its peers, interleaved, on loopback. Run it with `make bench`."""

import argparse
import http.client
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from benchmarks import chart, contention, footprint
from benchmarks.common import busy_cores, heading, machine, ms_since, paired_ratio, row, spread
from benchmarks.peers.servers import (
    COMMANDS,
    HEADERS,
    HERE,
    ROUTES,
    Peer,
    Work,
    checkout,
    environ_for,
)
from tests.harness import PHOTO

BARE_LOOP = "bare loop"
JVM_WARM_UP_S = 16
COSTS = "{p99_ms:,.1f} ms|{front_us:,.0f}, {worker_us:,.0f}|{busy:.0%}|{batch_size:.1f}"

ROW = json.dumps([round(random.Random(index).random(), 2) for index in range(1024)]).encode()
SENTENCE = b'"A stoker tends the fire that keeps the engine of a ship running through the night."'
WORKS = {
    "noop": Work("Small JSON no-op, 16 connections", "noop", b'{"value": 1}', 16),
    "latency": Work("Small JSON no-op, 1 connection", "noop", b'{"value": 1}', 1),
    "echo": Work("5 MB echo, 1 connection", "echo", random.Random(0).randbytes(5 * 2**20), 1),
    "mlp": Work("4x1024 MLP, 32 connections", "mlp", ROW, 32, batch_size=32),
    "minilm": Work("MiniLM embeddings, 32 connections", "minilm", SENTENCE, 32, 32, seconds=3),
    "resnet": Work(
        "ResNet-50 on JPEGs, 8 connections", "resnet", PHOTO.read_bytes(), 8, 4, seconds=5
    ),
    "overlap": Work("10 ms of decoding, 10 ms on a device", "twosteps", b"1", 8, workers=3),
    "noop-busy": Work("No-op, with one core busy", "noop", b'{"value": 1}', 16, busy_cores=1),
}
# The peers that these are compared with. Only mosec has stages.
ONLY = {"overlap": ["mosec"]}


def load(peer, body_file, seconds):
    url = f"http://127.0.0.1:{peer.port}{peer.path}"
    options = f"-t1 -c{peer.work.connections} -d{seconds}s --timeout 60s".split()
    command = ["wrk", *options, "-s", Path(__file__).with_name("wrk.lua"), url]
    (before, _), started_at = peer.totals(), time.monotonic()
    with busy_cores(peer.work.busy_cores):
        output = subprocess.check_output(command, env=os.environ | {"BODY": body_file}, text=True)
    took_s, (totals, workers) = time.monotonic() - started_at, peer.totals()
    totals.subtract(before)
    result = json.loads(output.splitlines()[-1])
    assert not result["errors"], f"{peer.name} failed requests:\n{output}"
    items = max(1, totals["items"])
    return result | {
        "front_us": totals["front_cpu_s"] / items * 1e6,
        "worker_us": totals["worker_cpu_s"] / items * 1e6,
        "busy": totals["device_s"] / took_s or totals["handler_s"] / took_s / workers,
        "batch_size": items / max(1, totals["batches"]),
    }


def echo(peer, body_file, seconds):
    times_ms = []
    with closing(http.client.HTTPConnection("127.0.0.1", peer.port)) as connection:
        for _ in range(10 * seconds):
            sent_at = time.monotonic()
            connection.request("POST", peer.path, peer.work.body, HEADERS)
            reply = connection.getresponse().read()
            times_ms.append(ms_since(sent_at))
            assert reply == peer.work.body
    return {"latency_ms": statistics.median(times_ms)}


def start_bare_loop(stack, work, body_file, options):
    command = [Path(options.peers_venv, "bin", "python"), HERE / "bare_loop.py", body_file]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    environ = environ_for(work, options.device)
    process = stack.enter_context(subprocess.Popen(command, env=environ, text=True, **pipes))

    def run(seconds):
        print(seconds, file=process.stdin, flush=True)
        return {"rate": float(process.stdout.readline())}

    run(1)
    return run


def agree(one, other):
    return one == other or json.loads(one) == pytest.approx(json.loads(other), abs=1e-4)


def in_turn(items, round_number):
    """Each round starts with the next server, so that none is always first."""
    first = round_number % len(items)
    return items[first:] + items[:first]


def compare(work, servers, options):
    """For each server, a list of results: one for each round."""
    measure, results = echo if work.workload == "echo" else load, defaultdict(list)
    with ExitStack() as stack:
        body_file = stack.enter_context(tempfile.NamedTemporaryFile()).name
        Path(body_file).write_bytes(work.body)
        bare_loop = work.batch_size > 1 and start_bare_loop(stack, work, body_file, options)
        peers = []
        for name in servers:
            peer = Peer(name, work, options.peers_venv, options.device, options.batch_delay_ms)
            peers.append(stack.enter_context(closing(peer)))
            assert agree(peer.first_answer, peers[0].first_answer), f"{name} answers differently"
            is_cold = name == "TorchServe" and work.workload in ("noop", "mlp")
            with peer.running():
                measure(peer, body_file, JVM_WARM_UP_S if is_cold else 1)
        for round_number in range(max(3, options.rounds // work.seconds)):
            for peer in in_turn(peers, round_number):
                with peer.running():
                    results[peer.name].append(measure(peer, body_file, work.seconds))
            if bare_loop:
                results[BARE_LOOP].append(bare_loop(work.seconds))
    return results


def compare_starts(options):
    results = defaultdict(list)
    for round_number in range(max(3, options.rounds // 4)):
        for name in in_turn(options.servers, round_number):
            with closing(Peer(name, WORKS["mlp"], options.peers_venv, options.device, 1)) as peer:
                results[name].append({"start_s": peer.start_s})
    return results


def show(title, results):
    """Print one table, and return how many times faster than each other server Stoker is."""
    key, unit = next(
        pair
        for pair in (("rate", "/s"), ("latency_ms", "ms"), ("start_s", "s"))
        if pair[0] in results["Stoker"][0]
    )
    print(f"\n### {title}\n")
    is_load = key == "rate"
    more = ("p99", "CPU µs a request: front, worker", "Busy", "Batch") if is_load else ()
    heading("Server", "Measured", "Stoker's speed over it", *more)
    speedups = {}
    for name, runs in results.items():
        ours, theirs = ([run[key] for run in each] for each in (results["Stoker"], runs))
        speedups[name], low, high = paired_ratio(*((ours, theirs) if is_load else (theirs, ours)))
        ratio = "" if name == "Stoker" else f"{speedups[name]:.2f} ({low:.2f}-{high:.2f})"
        medians = {field: statistics.median(run[field] for run in runs) for field in runs[0]}
        costs = COSTS.format(**medians).split("|") if "busy" in medians else [""] * len(more)
        row(name, spread(theirs, unit), ratio, *costs)
    return speedups


def main():
    parts = [*WORKS, "start", "footprint", "contention"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers-venv", required=True)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument(
        "--peers", nargs="*", choices=list(COMMANDS)[1:], default=list(COMMANDS)[1:]
    )
    parser.add_argument("--checkouts", nargs="*", default=[], help="Other trees of Stoker.")
    parser.add_argument("--rounds", type=int, default=20, help="Fewer, where a round is longer.")
    parser.add_argument("--batch-delay-ms", type=int, default=10, help="For the peers that wait.")
    parser.add_argument("--chart", type=Path, help="Draw the ratios to this SVG file.")
    options = parser.parse_args()
    COMMANDS.update({folder: checkout(folder) for folder in options.checkouts})
    options.servers = ["Stoker", *options.checkouts, *options.peers]
    if not shutil.which("wrk") or ("TorchServe" in options.peers and not shutil.which("java")):
        sys.exit("This needs wrk and Java 17. On Debian: apt-get install wrk default-jre-headless")

    print(f"{machine()}, on the {options.device}. Medians (least-most), ratios (95% interval).")
    speedups = {}
    for name, work in (each for each in WORKS.items() if each[0] in options.only):
        left_out = [peer for peer in options.peers if peer not in ONLY.get(name, [peer])]
        servers = [server for server in options.servers if server not in left_out]
        servers[1:1] = ROUTES if name == "noop" else ()
        speedups[work.title] = show(work.title, compare(work, servers, options))
    if "start" in options.only:
        title = "Process start to first answer"
        speedups[title] = show(title, compare_starts(options))
    if "footprint" in options.only:
        footprint.report()
    if "contention" in options.only:
        contention.report()
    if options.chart:
        chart.draw(speedups, options.chart)


if __name__ == "__main__":
    main()
