"""The faults of `make bench-faults` on each server in turn. Run it with `make bench-peer-faults`.

Every cell is one trial on a freshly started server with one worker.
"""

import argparse
import http.client
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path

from benchmarks.common import heading, machine, model_folder, ms_since, percentile, row
from benchmarks.peers.servers import HEADERS, Peer, Work
from tests.harness import Call, memory_cgroup

SERVERS = ["Stoker", "TorchServe", "mosec", "LitServe", "Flask sync"]
TIMEOUT_S = 2
WATCH_S = 10
# A request that a server loses is sent again this soon, so that it hides no recovery.
RETRY_S = 0.5
PING_LIMIT_S = 2  # SageMaker's.
LEAKS = 100


def send(peer, body):
    return Call(peer.port, "POST", peer.path, body, HEADERS)


def status_of(make_call, limit_s):
    """None if there is no reply in time."""
    with suppress(OSError, http.client.HTTPException):
        call = make_call()
        call.connection.sock.settimeout(limit_s)
        return call.reply().status
    return None


def post(peer, body, limit_s):
    return status_of(partial(send, peer, body), limit_s)


def ping(peer):
    return status_of(partial(Call, peer.port, "GET", peer.health_path), PING_LIMIT_S)


def next_answer(peer, since):
    while time.monotonic() - since < WATCH_S:
        if post(peer, b"answer", RETRY_S) == 200:
            return f"{ms_since(since):,.0f} ms"
        if peer.has_exited:
            return "the server exits"
        time.sleep(0.002)
    return f"none in {WATCH_S} s; health {ping(peer) or 'silent'}"


def disconnect(peer):
    call = send(peer, b"spin")
    time.sleep(0.2)
    call.leave()
    return next_answer(peer, time.monotonic())


def overrun(body, peer):
    due_at = time.monotonic() + TIMEOUT_S
    with closing(send(peer, body).connection):
        time.sleep(TIMEOUT_S)
        return next_answer(peer, due_at)


def crash(peer):
    sent_at = time.monotonic()
    post(peer, b"crash", RETRY_S)
    return next_answer(peer, sent_at)


def crash_without_weights(peer):
    weights = Path(peer.work.model, "weights.pt")
    away = weights.rename(weights.with_name("away"))
    try:
        return crash(peer)
    finally:
        away.rename(weights)


def ping_when_busy(peer):
    with ExitStack() as stack:
        for _ in range(50):
            stack.enter_context(closing(send(peer, b"spin").connection))
        time.sleep(0.5)
        times_ms = []
        for _ in range(200):
            sent_at = time.monotonic()
            if (status := ping(peer)) != 200:
                return status or "silent"
            times_ms.append(ms_since(sent_at))
    return f"{percentile(times_ms, 0.99):.1f} ms"


def leak(peer):
    with ThreadPoolExecutor(4) as clients:
        statuses = list(clients.map(lambda _: post(peer, b"leak", WATCH_S), range(LEAKS)))
    return sum(status != 200 for status in statuses)


# The title, the trial, and whether it needs a short timeout.
TRIALS = [
    ("caller disconnects, to next answer", disconnect, False),
    ("endless loop, timeout to next answer", partial(overrun, b"spin"), True),
    ("hang (hold the GIL), timeout to next answer", partial(overrun, b"hold the GIL"), True),
    ("hang (swallow), timeout to next answer", partial(overrun, b"swallow"), True),
    ("crash to next answer", crash, False),
    ("crash with the weights gone, to next answer", crash_without_weights, False),
    ("health check p99, worker busy and 49 waiting", ping_when_busy, False),
    (f"failures in {LEAKS} requests that leak 50 MB, 2 GB cgroup", leak, False),
]


def run(trial, name, work, venv):
    with ExitStack() as stack:
        try:
            launcher = stack.enter_context(memory_cgroup(2048)) if trial is leak else ()
        except OSError:
            return "not run: cannot make a cgroup"
        return trial(stack.enter_context(closing(Peer(name, work, venv, "cpu", 1, launcher))))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers-venv", required=True)
    parser.add_argument("--servers", nargs="+", choices=SERVERS, default=SERVERS)
    options = parser.parse_args()
    venv, servers = options.peers_venv, options.servers
    print(f"{machine()}.\n")
    heading("Fault", *servers)
    with model_folder("faulty", weights_mb=200) as model:
        for title, trial, is_timed in TRIALS:
            timeout_s = TIMEOUT_S if is_timed else Work.timeout_s
            work = Work(title, "faulty", b"answer", 1, timeout_s=timeout_s, model=str(model))
            row(title, *(run(trial, name, work, venv) for name in servers))


if __name__ == "__main__":
    main()
