"""`make soak`: mixed traffic and overlapping faults against one server, and then the verdict.

The seed fixes what each caller sends, and which light faults come when. How they interleave is
up to the machine.
"""

import argparse
import pickle
import shutil
import sys
import tempfile
import threading
import time
from itertools import cycle
from pathlib import Path
from random import Random

from tests.soak import checker, report
from tests.soak.client import Caller, plain_order
from tests.soak.faults import Faults
from tests.soak.stage import Stage

CALLERS = 24
_CALL_GAP_S = 0.08
_GRAVE_GAP_S = 3
_PING_GAP_S = 0.1
_SAMPLE_GAP_S = 1


class Soak:
    def __init__(self, folder, options):
        self._stage = Stage(folder, options.simulated_gpu)
        self._options = options
        self._is_over = threading.Event()

    def run(self):
        record = self._stage.record
        threading.excepthook = lambda error: record.bugs.append(f"the soak: {error.exc_value!r}")
        try:
            self._stage.start()
            self._started_at = time.monotonic()
            self._faults = Faults(self._stage, self._started_at + self._options.seconds)
            steady = [self._spawn(self._call, f"caller {index}") for index in range(CALLERS)]
            steady += [self._spawn(self._ping, "pings"), self._spawn(self._sample, "samples")]
            # Traffic outlasts the faults, since it takes a call to find a frozen worker.
            for thread in [self._spawn(self._light, "light"), self._spawn(self._grave, "grave")]:
                thread.join()
            self._faults.await_every_worker()
            self._is_over.set()
            for thread in steady:
                thread.join()
        finally:
            self._is_over.set()
            self._stage.stop()
        return record

    def _spawn(self, work, name):
        random = Random(f"{self._options.seed} {name}")
        thread = threading.Thread(target=work, args=(random,), daemon=True)
        thread.start()
        return thread

    def _is_within(self, share):
        return time.monotonic() - self._started_at < share * self._options.seconds

    def _call(self, random):
        caller = Caller(self._stage)
        while not self._is_over.wait(random.expovariate(1 / _CALL_GAP_S)):
            if caller.call(plain_order(random)).outcome != "ok":
                self._is_over.wait(1)  # Or quick refusals would swell the count of requests.
            if random.random() < 0.05:
                caller.hang_up()
        caller.hang_up()

    def _ping(self, random):
        while not self._is_over.wait(_PING_GAP_S):
            Caller(self._stage).ping()

    def _sample(self, random):
        while not self._is_over.wait(_SAMPLE_GAP_S):
            self._stage.take_samples()

    def _light(self, random):
        weights, faults = zip(*self._faults.light(), strict=True)
        threads = []
        while self._is_within(1):
            time.sleep(random.expovariate(self._options.faults_per_s))
            (fault,) = random.choices(faults, weights)
            if self._stage.is_open.is_set():
                threads.append(self._spawn(fault, f"fault {len(threads)}"))
        for thread in threads:
            thread.join()

    def _grave(self, random):
        for fault in cycle(self._faults.grave()):
            time.sleep(_GRAVE_GAP_S)
            if not self._is_within(self._options.grave_share):
                return
            self._faults.await_recovery()
            fault(random)
            self._faults.await_recovery()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1200)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--faults-per-s", type=float, default=1.5)
    parser.add_argument(
        "--grave-share",
        type=float,
        default=0.4,
        help="the part of the run in which the template, the front and the arbiter are killed; "
        "after it they live long enough to show a leak",
    )
    parser.add_argument("--least-requests", type=int, default=100_000)
    parser.add_argument("--least-faults", type=int, default=500)
    parser.add_argument("--simulated-gpu", action="store_true", help="put the workers on one")
    parser.add_argument("--keep", action="store_true", help="keep the record even if it passes")
    options = parser.parse_args()

    folder = Path(tempfile.mkdtemp(prefix="stoker-soak-"))
    record = Soak(folder, options).run()
    (folder / "record.pickle").write_bytes(pickle.dumps(record))
    violations = checker.violations(record)
    print(report.describe(record, violations))
    problems = [each for found in violations.values() for each in found[:10]]
    if len(record.calls) < options.least_requests:
        problems.append(f"fewer than {options.least_requests:,} requests")
    if report.fault_counts(record).total() < options.least_faults:
        problems.append(f"fewer than {options.least_faults:,} faults")
    if problems or options.keep:
        print(*problems, f"The record and the server's log are in {folder}.", sep="\n")
    else:
        shutil.rmtree(folder)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
