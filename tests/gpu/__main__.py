"""The tests and timings that need a real GPU: python -m tests.gpu [REPORT]

It needs neither make, pip nor a network. Each part has its own time limit and writes straight into
the report, so that there is one whatever hangs. This file imports only the standard library.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parents[2]
_STOP_LIMIT_S = 5
_DESCRIBE = """
import platform, pynvml, torch
assert (torch.ones(2, device="cuda") * 3).sum().item() == 6
pynvml.nvmlInit()
card = torch.cuda.get_device_properties(0)
print(
    f"{card.name}, {card.total_memory >> 20} MB, driver {pynvml.nvmlSystemGetDriverVersion()}, "
    f"torch {torch.__version__}, Python {platform.python_version()}"
)
"""


def tests(*names):
    files = [f"tests/gpu/test_{name}.py" for name in names]
    return ["-m", "pytest", "-m", "gpu", "-v", "--no-header", "--tb=short", *files]


CARD = ("The card", 40, ["-W", "ignore", "-c", _DESCRIBE])
PARTS = (  # Each one's title, limit in seconds and arguments. What matters most comes first.
    ("The promises", 110, tests("promises")),
    ("The upload", 40, tests("upload")),
    ("Deferred loads and standbys", 80, tests("replacement")),
    ("Timings", 70, ["-m", "benchmarks.replacement", "--models", "slow"]),
    ("Workers and model files", 90, tests("workers", "model_files")),
    ("The differential test", 110, tests("deferred")),
)


def run_part(report, environ, title, limit_s, arguments):
    """Whether it passed."""
    print(f"\n## {title}\n\n```", file=report, flush=True)
    started_at = time.monotonic()
    options = {"cwd": ROOT, "env": environ, "stdout": report, "stderr": report}
    process = subprocess.Popen([sys.executable, "-u", *arguments], process_group=0, **options)
    try:
        verdict = "FAILED" if process.wait(limit_s) else "passed"
    except subprocess.TimeoutExpired:
        verdict = "RAN OUT OF TIME"
    finally:
        process.send_signal(signal.SIGINT)  # So that it can stop its servers and sum up.
        with suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_LIMIT_S)
        with suppress(ProcessLookupError):  # No wait follows: the driver can hold a process.
            os.killpg(process.pid, signal.SIGKILL)
    outcome = f"{title}: {verdict}, after {time.monotonic() - started_at:.0f} s."
    print(f"\n```\n\n{outcome}", file=report, flush=True)
    print(outcome, flush=True)
    return verdict == "passed"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", nargs="?", type=Path, default=ROOT / "build/gpu-report.md")
    parser.add_argument("--wheels", type=Path, default=ROOT / "build/wheels")
    parser.add_argument("--patience", type=float, default=1, help="Multiplies every time limit.")
    options = parser.parse_args()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Or the parts might ignore it too.
    options.report.parent.mkdir(parents=True, exist_ok=True)
    with options.report.open("w") as report, tempfile.TemporaryDirectory() as packages:
        wheels = list(options.wheels.glob("*.whl"))
        heading = f"# Stoker on a GPU\n\nWith {len(wheels)} wheels from {options.wheels}."
        print(heading, file=report, flush=True)
        for wheel in wheels:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(packages)
        paths = [*(ROOT / each for each in ("container", "handler", "infra")), packages]
        paths += filter(None, [os.environ.get("PYTHONPATH")])
        environ = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}

        def run(title, limit_s, arguments):
            return run_part(report, environ, title, limit_s * options.patience, arguments)

        if not run(*CARD):
            sys.exit(
                f"There is no GPU that torch can use, so nothing was tested. See {report.name}"
            )
        verdicts = [run(*part) for part in PARTS]
    print(f"The report is {options.report}.")
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
