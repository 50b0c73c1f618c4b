"""`make test-gpu`: the tests and timings that need a real GPU, and one report of both."""

import subprocess
import sys
import time
from pathlib import Path

from tests.harness import ROOT

LIMIT_S = 460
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


def run(arguments, limit_s):
    """Whether it passed, and what it printed. An interrupt lets it stop its servers."""
    command = ["timeout", "--signal=INT", "--kill-after=10", str(max(1, limit_s)), sys.executable]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    result = subprocess.run([*command, *arguments], cwd=ROOT, text=True, check=False, **pipes)
    return result.returncode == 0, result.stdout.strip()


def main():
    report_path, *pytest_options = sys.argv[1:]
    started_at = time.monotonic()
    has_gpu, card = run(["-W", "ignore", "-c", _DESCRIBE], 60)
    if not has_gpu:
        sys.exit(f"There is no GPU that torch can use, so nothing was tested:\n{card}")
    parts = {
        "Replacing a worker": ["-m", "benchmarks.replacement"],
        "Tests": ["-m", "pytest", "-m", "gpu", "-q", "--tb=short", "tests/gpu", *pytest_options],
    }
    report, have_all_passed = f"# {card}\n", True
    for title, arguments in parts.items():
        has_passed, output = run(arguments, LIMIT_S - (time.monotonic() - started_at))
        report += f"\n## {title}: {'passed' if has_passed else 'FAILED'}\n\n```\n{output}\n```\n"
        have_all_passed &= has_passed
    report += f"\nIt all took {time.monotonic() - started_at:.0f} s.\n"
    Path(report_path).write_text(report)
    print(report)
    sys.exit(not have_all_passed)


if __name__ == "__main__":
    main()
