"""The third part of `make soak`: sessions and concurrent handlers, with crashes, hangs and leavers.

Each caller knows what its session's total must be. A session may be lost, but only openly.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from random import Random

from tests.harness import Server, make_model, wait_for
from tests.soak import report

KINDS = {"one_at_a_time": {}, "tasks": {}, "threads": {"max_concurrency": 8}}
_CALLERS, _DEADLINE_S = 6, 3
_FAULTS = ("crash", "hang", "blocking hang", "leave", "leave a long call", "kill")
_FAULT_GAP_S = 6  # For each caller, on average.
# After these the caller cannot know whether its call began, unless the session says so.
_UNANSWERED = ("deadline_exceeded", "worker_died", "left")
_tokens = count(1)


class Caller:
    def __init__(self, server, name, seconds):
        self._server, self._random = server, Random(name)
        self._ends_at = time.monotonic() + seconds
        self._session_id, self._totals = None, {0}
        self.counts, self.problems = Counter(), []

    def run(self):
        random, fault_at = self._random, 0
        while (now := time.monotonic()) < self._ends_at:
            if now >= fault_at:
                if fault_at:
                    self._cause(random.choice(_FAULTS))
                fault_at = time.monotonic() + random.expovariate(1 / _FAULT_GAP_S)
            elif not self._session_id:
                self._call("open")
            else:
                do = random.choices(("add", "stateless", "close", "rest"), (700, 290, 5, 5))[0]
                time.sleep(0.4) if do == "rest" else self._call(do)
        if self._session_id:
            self._call("close")
        return self

    def _cause(self, fault):
        self.counts["faults"] += 1
        match fault:
            case "crash":
                self._call("add", crash=True)
            case "hang" | "blocking hang":
                self._call("add", work_s=3600, blocks=fault != "hang", deadline_ms=300)
            case "leave" | "leave a long call":
                work_s = 0.03 if fault == "leave" else 5
                self._call("add", work_s=work_s, leave_after_s=self._random.uniform(0, 0.04))
            case "kill":
                pids = [each["pid"] for each in self._server.workers() if each["requests"]]
                with suppress(ProcessLookupError, IndexError):
                    os.kill(self._random.choice(pids), 9)

    def _call(self, do, leave_after_s=None, deadline_ms=None, **order):
        add, token = self._random.randint(1, 1000), next(_tokens)
        order = {
            "do": do,
            "add": add,
            "token": token,
            "work_s": self._random.choice((0, 0, 0.005)),
        } | order
        session_id = self._session_id if do in ("add", "close") else None
        headers = {"X-Amzn-SageMaker-Session-Id": session_id or "NEW_SESSION"}
        if deadline_ms:
            headers["X-Amzn-SageMaker-Custom-Attributes"] = f"deadline_ms={deadline_ms}"
        started_at, reply = time.monotonic(), None
        call = self._server.send(json.dumps(order), "application/json", headers=headers)
        if leave_after_s is None:
            reply = call.reply()
            outcome = "ok" if reply.status == 200 else reply.error["code"]
        else:
            time.sleep(leave_after_s)
            call.leave()
            outcome = "left"
        self.counts.update(["requests", outcome])
        if time.monotonic() - started_at > _DEADLINE_S + 5:  # The machine is overloaded on purpose.
            self.problems.append(f"a late answer to {order}")
        if outcome == "ok" and reply.json["token"] != token:
            self.problems.append(f"another caller's answer to {order}")
        elif outcome == "ok" and do == "open":
            self._session_id = reply.headers["X-Amzn-SageMaker-New-Session-Id"]
            self._totals = {add}
        elif session_id:
            self._judge(order, outcome, reply)
        elif outcome not in ("ok", "overloaded", "unavailable", *_UNANSWERED):
            self.problems.append(f"{outcome} for {order}: {reply.body}")

    def _judge(self, order, outcome, reply):
        after = {total + order["add"] for total in self._totals}
        if outcome == "ok":
            plus, minus = reply.json.get("totals", (None, None))
            if plus != minus or plus not in after:
                self.problems.append(f"a wrong total: {plus} and {minus}, not {after}")
            self._totals = {plus or 0}
            self._session_id = None if order["do"] == "close" else self._session_id
        elif outcome == "session_lost":
            self._session_id = None
        elif outcome == "left":  # Its answer may have been on its way. An error means it was not.
            self._totals |= after
        elif outcome not in ("overloaded", "unavailable", *_UNANSWERED):
            self.problems.append(f"{outcome} in place of session_lost: {reply.body}")
            self._session_id = None


def soak(server, kind, options):
    callers = [
        Caller(server, f"{options.seed} {kind} {n}", options.seconds) for n in range(_CALLERS)
    ]
    with ThreadPoolExecutor(_CALLERS) as threads:
        list(threads.map(Caller.run, callers))
    counts = sum((each.counts for each in callers), Counter())
    problems = [f"{kind}: {problem}" for each in callers for problem in each.problems[:3]]
    wait_for(lambda: server.ping() == 200)
    sessions, workers = server.status()["sessions"], len(server.events("worker_ready"))
    if counts["session_lost"] > sessions["lost"]:
        problems.append(f"{kind}: more losses were reported to callers than were counted")
    wrong = sum(len(each.problems) for each in callers)
    figures = [counts[name] for name in ("requests", "ok", "faults", "session_lost")]
    return (kind, *figures, workers, wrong), problems


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--least-requests", type=int, default=30_000)
    options = parser.parse_args()

    with ExitStack() as stack:
        folder, servers = Path(stack.enter_context(tempfile.TemporaryDirectory())), {}
        for kind, own in KINDS.items():
            settings = {"workers": 2, "deadline_s": _DEADLINE_S, "max_requests": 100, **own}
            server = Server(make_model(folder / kind, "tally"), environ={"TALLY": kind}, **settings)
            servers[kind] = stack.enter_context(server)
        for server in servers.values():
            server.wait_ready()
        with ThreadPoolExecutor(len(KINDS)) as threads:
            results = list(threads.map(lambda kind: soak(servers[kind], kind, options), KINDS))

    rows = [row for row, _ in results]
    problems = [problem for _, found in results for problem in found]
    heads = (
        "Handler",
        "Requests",
        "Answered",
        "Faults",
        "Sessions lost",
        "Workers",
        "Broken promises",
    )
    print(report.table(heads, rows))
    if sum(row[2] for row in rows) < options.least_requests:
        problems.append(f"fewer than {options.least_requests:,} requests were answered")
    print(*problems, sep="\n")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
