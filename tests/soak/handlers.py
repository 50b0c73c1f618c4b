"""The second half of `make soak`: handlers with helpers or state, under cancellations.

Each kind gets a server with one worker, so that no sibling can hide a useless one.
"""

import argparse
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.client import HTTPException
from itertools import count
from pathlib import Path
from random import Random

from tests.harness import Server, make_model
from tests.helper_service import helper_service
from tests.soak import checker, report
from tests.soak.record import Call, Ping, Record

HELPERS = (
    "thread_pool",
    "queues",
    "child_on_a_pipe",
    "socket_to_a_service",
    "lock_without_finally",
    "progress_bars",
)
STATES = ("cache_in_two_lists", "lazy_load", "transaction", "cache_file", "scratch_folder")
KINDS = HELPERS + STATES
_CALLERS = 2
_PHASE_S = 4
# The work that calls ask for, in seconds, in each phase in turn.
_PHASES = ((0,), (0, 0, 0.002, 0.02), (0,), (0.002, 0.05, 0.3))
_CANCELLED_SHARE = 0.1
_WEDGE_GAP_S = 150
_tags = count(1)


def _deadline_s(kind):
    # A file that is being written is safe only until the server's own deadline.
    return 3 if kind == "cache_file" else 1


class Traffic:
    def __init__(self, server, kind, seed, seconds):
        self._server = server
        self._kind, self._name = kind, f"{seed} {kind}"
        self._started_at = time.monotonic()
        self._ends_at = self._started_at + seconds
        self._is_over = threading.Event()
        self.record = Record(0, deadline_s=_deadline_s(kind))

    def run(self):
        with ThreadPoolExecutor(_CALLERS + 2) as threads:
            pinging = threads.submit(self._keep_pinging)
            try:
                callers = [threads.submit(self._keep_calling, index) for index in range(_CALLERS)]
                for caller in [*callers, threads.submit(self._keep_wedging)]:
                    caller.result()
                # However short the run, a worker that it left useless is seen to stay so.
                give_up_at = time.monotonic() + checker.useless_limit_s(self.record) + 1
                while self._call("plain") != "ok" and time.monotonic() < give_up_at:
                    time.sleep(0.05)
            finally:
                self._is_over.set()
            pinging.result()
        return self.record

    def _keep_calling(self, index):
        random = Random(f"{self._name} {index}")
        while (now := time.monotonic()) < self._ends_at:
            if random.random() >= _CANCELLED_SHARE:
                phase = _PHASES[int((now - self._started_at) / _PHASE_S) % len(_PHASES)]
                if self._call("plain", work_s=random.choice(phase)) != "ok":
                    time.sleep(0.02)  # Or quick failures would swell the count of requests.
                continue
            # Most would end soon by themselves. A few would not, and so may cost the worker.
            work_s, patience_s = random.choices((0.025, 5), (98, 2))[0], random.uniform(0.003, 0.02)
            if random.random() < 0.5:
                self._call("overdue call", work_s=work_s, deadline_ms=patience_s * 1000)
            else:
                self._call("disconnect", work_s=work_s, leave_after_s=patience_s)

    def _keep_wedging(self):
        if self._kind in STATES:
            return
        random = Random(f"{self._name} wedges")
        while (wait_s := random.uniform(0, 2 * _WEDGE_GAP_S)) < self._ends_at - time.monotonic():
            time.sleep(wait_s)
            self._call("wedge", breaks_worker=random.choice(("raise", "hang")))

    def _keep_pinging(self):
        while not self._is_over.wait(0.1):
            sent_at, status = time.monotonic(), self._server.ping()
            self.record.pings.append(Ping(sent_at, time.monotonic(), status))

    def _call(self, kind, leave_after_s=None, **order):
        tag = next(_tags)
        call = Call(tag, kind, self.record.deadline_s, 0, sent_at=time.monotonic())
        try:
            sent = self._server.begin(token=tag, **order)
            if leave_after_s:
                time.sleep(leave_after_s)
                sent.leave()
                call.outcome = "left"
            elif (reply := sent.reply()).status == 200:
                call.outcome, call.reply_tag, call.reply_crc = "ok", int(reply.json["token"]), 0
                call.answered_at = time.monotonic()
            else:
                call.outcome, call.answered_at = reply.error["code"], time.monotonic()
        except (OSError, HTTPException):
            call.outcome = "silent"
        call.ended_at = time.monotonic()
        self.record.calls.append(call)
        return call.outcome


def _cancellations(server):
    """Of requests that were on a worker at the time."""
    ends = server.events("request_cancelled") + server.events(code="deadline_exceeded")
    return sum("worker" in event for event in ends)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--least-requests", type=int, default=200_000)
    parser.add_argument("--least-cancellations", type=int, default=5000)
    parser.add_argument("--on-cancel", default="interrupt", help="`keep` should break the states")
    options = parser.parse_args()

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        service, servers = stack.enter_context(helper_service()), {}
        for kind in KINDS:
            model = make_model(folder / kind, "stateful" if kind in STATES else "helped")
            environ = service | {"HELPER": kind, "STATE": kind, "OUT": str(folder)}
            settings = {"deadline_s": _deadline_s(kind), "on_cancel": options.on_cancel}
            servers[kind] = stack.enter_context(Server(model, environ=environ, **settings))
        for server in servers.values():
            server.wait_ready()

        def soak(kind):
            return Traffic(servers[kind], kind, options.seed, options.seconds).run()

        with ThreadPoolExecutor(len(KINDS)) as threads:
            records = dict(zip(KINDS, threads.map(soak, KINDS), strict=True))

    rows, problems = [], []
    for kind, record in records.items():
        found = checker.violations(record, checker.WITH_HELPERS)
        problems += [f"{kind}: {each}" for broken in found.values() for each in broken[:3]]
        if kind in STATES and (errors := servers[kind].events(code="handler_error")):
            problems.append(f"{kind}: {len(errors)} calls met broken state: {errors[0]['message']}")
        longest_s = max(end - start for start, end in checker.useless_stretches(record))
        counts = len(record.calls), _cancellations(servers[kind])
        workers = len(servers[kind].events("worker_ready"))
        rows.append((kind, *counts, workers, f"{longest_s:.1f}", *map(len, found.values())))
    heads = (
        "Handler",
        "Requests",
        "Cancelled on a worker",
        "Workers",
        "Longest without a success, s",
    )
    print(report.table((*heads, *checker.WITH_HELPERS), rows))
    if sum(row[1] for row in rows) < options.least_requests:
        problems.append(f"fewer than {options.least_requests:,} requests")
    if sum(row[2] for row in rows) < options.least_cancellations:
        problems.append(f"fewer than {options.least_cancellations:,} cancellations")
    print(*problems, sep="\n")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
