"""Run a command on simulated GPUs: python -m tests.gpu.simulated -- stoker serve --example sam2"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.gpu.simulated import SimulatedGpus, build_runtime

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--count", type=int, default=1)
parser.add_argument("--total-mb", type=int, default=16_000)
parser.add_argument("--context-ms", type=int, default=0)
parser.add_argument("command", nargs="+")
state = vars(parser.parse_args())
command = state.pop("command")
signal.signal(signal.SIGINT, lambda signum, frame: None)  # The command gets it too, and decides.
with tempfile.TemporaryDirectory() as scratch:
    gpus = SimulatedGpus(build_runtime(Path(scratch)), Path(scratch, "gpus"), **state)
    sys.exit(subprocess.call(command, env=os.environ | gpus.environ))
