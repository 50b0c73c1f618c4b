"""The third part of `make soak`: loads and unloads under a memory cap, among other faults.

Two bystanders are called throughout. They must answer every call, each from its first worker.
"""

import argparse
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path
from random import Random

import psutil

from tests.harness import STOKER, Server, make_model, memory_cgroup, wait_for
from tests.local_handler import write_files

_CAP_MB = 1400
_LOADERS = 3
_BYSTANDERS = ("small", "large")
_UNFIT = {
    "raises": ("raise ValueError('no')", 500),
    "crashes": ("import os; os.abort()", 500),
    "huge": (f"weights = b'1' * ({2 * _CAP_MB} << 20)", 507),
}
# What a loaded model is asked to do, and the statuses that may come of it.
_FAULTS = {
    "nothing": ({}, {200}),
    "crash": ({"do": "segfault"}, {500}),
    "hang": ({"do": "hold_gil", "deadline_ms": 200}, {504}),
    "leak": ({"do": "leak", "size_mb": 150}, {200}),
    "leak past the cap": ({"do": "leak", "size_mb": 2 * _CAP_MB}, {500, 507}),
    "children": ({"do": "evaluate", "expression": "subprocess.Popen(['sleep', '999']).pid"}, {200}),
}
_WEIGHTS = (70, 8, 5, 8, 1, 8)
_MOST_GROWTH_MB, _MOST_DESCRIPTORS = 15, 2


class Soak:
    def __init__(self, server, seed):
        self.server, self._seed = server, seed
        self.counts, self.problems = Counter(), []
        self._is_over = threading.Event()

    def run(self, cycles):
        with ThreadPoolExecutor(_LOADERS + len(_BYSTANDERS)) as threads:
            self._is_over.clear()
            calling = [threads.submit(self._keep_calling, name) for name in _BYSTANDERS]
            try:
                goal = self.counts["unloads"] + cycles
                list(threads.map(self._keep_loading, range(_LOADERS), [goal] * _LOADERS))
            finally:
                self._is_over.set()
            for each in calling:
                each.result()

    def levels(self):
        """The memory, descriptors and processes of all that should be there for good."""
        wait_for(lambda: len(self.server.status()["models"]) == len(_BYSTANDERS))
        processes = list(map(psutil.Process, self.server.descendants()))
        memory_mb = sum(each.memory_full_info().pss for each in processes) / 2**20
        return round(memory_mb), sum(each.num_fds() for each in processes), len(processes)

    def _expect(self, what, reply, statuses):
        # When a neighbour fills the memory, a load may be refused, or another leak be taken too.
        is_short = reply.status == 507 or b"out of memory" in reply.body
        was_crowded_out = is_short and (what.startswith("loads") or "leak" in what)
        self.counts[
            "crowded out" if was_crowded_out and reply.status not in statuses else what
        ] += 1
        if reply.status not in statuses and not was_crowded_out:
            self.problems.append(f"{what}: {reply.status} {reply.body[:300]}")
        return reply.status == 200

    def _keep_loading(self, index, goal):
        server, random = self.server, Random(f"{self._seed} {index} {goal}")
        for number in range(10 * goal):
            if self.counts["unloads"] >= goal:
                return
            name = f"{index}-{number % 7}"
            if random.random() < 0.03:
                url, (_, status) = random.choice(list(_UNFIT.items()))
                self._expect(f"loads of `{url}`", server.load(name, url), {status})
            elif self._expect("loads", server.load(name, "small"), {200}):
                (fault,) = random.choices(list(_FAULTS), _WEIGHTS)
                order, statuses = _FAULTS[fault]
                self._expect(f"calls with {fault}", server.invoke(model=name, **order), statuses)
                last = server.begin("sleep", model=name, seconds=0.02)
                self._expect("unloads", server.unload(name), {200})
                self._expect("calls beside an unload", last.reply(), {200, 404})

    def _keep_calling(self, name):
        for tag in count():
            if self._is_over.wait(0.02):
                return
            reply = self.server.invoke("say", model=name, text=f"{name} {tag}")
            self.counts["bystanders' calls"] += 1
            if reply.json != {"text": f"{name} {tag}"} or self.server.ping() != 200:
                self.problems.append(f"{name}: {reply.status} {reply.body[:300]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cycles", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder, memory_cgroup(_CAP_MB) as capped:
        store = write_files(Path(folder), {f"{n}/inference.py": s for n, (s, _) in _UNFIT.items()})
        for name in _BYSTANDERS:
            make_model(store / name, "puppet")
        with (store / "large" / "code" / "inference.py").open("a") as script:
            script.write("WEIGHTS = filled(500)\n")
        with Server(store, multi_model=True, command=(*capped, *STOKER)) as server:
            server.wait_ready()
            assert [server.load(name).status for name in _BYSTANDERS] == [200, 200]
            soak, started_at = Soak(server, options.seed), time.monotonic()
            soak.run(cycles=50)
            before = soak.levels()
            soak.run(options.cycles)
            after = soak.levels()
            took_s, problems = time.monotonic() - started_at, soak.problems
            for name in _BYSTANDERS:
                if len(server.events("worker_ready", model=name)) > 1:
                    problems.append(f"{name} lost a worker")
                problems += [f"{name} lost its template"] * len(
                    server.events("template_died", model=name)
                )
            kills = len(server.events(oom_killed=True, event="worker_died"))
            kills += len(server.events(oom_killed=True, event="start_failed"))

    print(*(f"{number:,} {what}" for what, number in sorted(soak.counts.items())), sep="\n")
    print(f"{kills} processes were killed for memory, in {took_s:.0f} s")
    print(f"MB, descriptors and processes: {before} before, {after} after")
    growths = [late - early for early, late in zip(before, after, strict=True)]
    if growths[0] > _MOST_GROWTH_MB or growths[1] > _MOST_DESCRIPTORS or growths[2]:
        problems.append("the server did not stay level")
    print(*problems[:20], sep="\n")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
