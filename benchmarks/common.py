"""What the benchmarks share: model folders, clocks and tables."""

import math
import os
import platform
import random
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from tests.harness import make_model

HANDLERS = Path(__file__).parent / "handlers"
_SPIN = "import time\nend = time.time() + 1800\nwhile time.time() < end: pass"


@contextmanager
def model_folder(handler, weights_mb):
    with tempfile.TemporaryDirectory() as folder:
        torch.save(torch.ones(weights_mb * 2**18), Path(folder, "weights.pt"))
        yield make_model(Path(folder), HANDLERS / f"{handler}.py")


def ms_since(started_at):
    return (time.monotonic() - started_at) * 1000


def spread(values, unit="ms"):
    def number(value):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

    return (
        f"{number(statistics.median(values))} {unit} ({number(min(values))}-{number(max(values))})"
    )


def percentile(values, share):
    return sorted(values)[min(len(values) - 1, int(len(values) * share))]


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def heading(*cells):
    row(*cells)
    print("|" + "---|" * len(cells))


def machine():
    models = [
        line for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line
    ]
    cpu = models[0].partition(": ")[2] if models else platform.machine()
    cores = len(os.sched_getaffinity(0))
    return f"{cores} cores ({cpu}), Python {platform.python_version()}, torch {torch.__version__}"


def paired_ratio(ours, theirs):
    """The geometric mean of each round's ratio, and its 95% interval by the bootstrap."""
    logs = [math.log(one / other) for one, other in zip(ours, theirs, strict=True)]
    draws = random.Random(0)
    means = [statistics.fmean(draws.choices(logs, k=len(logs))) for _ in range(2000)]
    middle, low, high = statistics.fmean(logs), percentile(means, 0.025), percentile(means, 0.975)
    return math.exp(middle), math.exp(low), math.exp(high)


@contextmanager
def busy_cores(count):
    with ExitStack() as stack:
        for _ in range(count):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", _SPIN]))
            stack.callback(process.kill)
        yield
