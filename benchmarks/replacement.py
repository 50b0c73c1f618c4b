"""Crash to next answer on a GPU, with and without preload_fn and a spare."""

import argparse
import subprocess
import sys

from benchmarks.common import heading, model_folder, row, spread
from benchmarks.faults import after_crash
from tests.harness import Server


def gpu_name():
    """Asked in another process, so that this one holds none of the GPU's memory."""
    probe = "import torch; print(torch.cuda.get_device_name())"
    return subprocess.run(
        [sys.executable, "-c", probe], capture_output=True, text=True
    ).stdout.strip()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    device = parser.parse_args().device
    name = gpu_name() if device == "cuda" else "CPU"
    if not name:
        sys.exit("There is no GPU that torch can use.")
    print(f"{name}, 500 MB of weights. Median (least-most) of 3.\n")
    heading("preload_fn", "spare_workers", "Crash to next answer")
    with model_folder("heavy", weights_mb=500) as model:
        for has_preload_fn, spares in ((False, 0), (True, 0), (True, 1)):
            if has_preload_fn:
                (model / "preload").touch()
            with Server(model, device=device, workers=1, spare_workers=spares) as server:
                times_ms = [after_crash(server.wait_ready()) for _ in range(3)]
            row("yes" if has_preload_fn else "no", spares, spread(times_ms))


if __name__ == "__main__":
    main()
