"""Starts that cannot have the GPU that they expect."""

import subprocess
import sys

import pytest
import torch

from tests.gpu.__main__ import run_part
from tests.gpu.simulated import SimulatedGpus, build_driver
from tests.harness import PATIENCE_S, ROOT, clean_environ


@pytest.mark.skipif(torch.version.cuda is not None, reason="needs a CPU build of torch")
def test_a_cpu_build_of_torch_beside_a_gpu_takes_device_cpu(serve, tmp_path):
    environ = SimulatedGpus(build_driver(tmp_path), tmp_path / "gpus").environ
    server = serve(environ=environ, wait=False)
    assert server.wait_exit() == 1
    assert "is a CPU build" in server.event("start_failed")["message"]
    assert serve(environ=environ, device="cpu").workers()[0]["device"] == "cpu"


def test_device_cuda_without_a_gpu_stops_the_start(serve):
    server = serve(environ={"CUDA_VISIBLE_DEVICES": ""}, device="cuda", wait=False)
    assert server.wait_exit() == 1
    assert "no usable GPU" in server.event("start_failed")["message"]


def test_the_tests_for_a_real_gpu_fail_without_one(tmp_path):
    command = [sys.executable, "-m", "tests.gpu", tmp_path / "report.md"]
    options = {"cwd": ROOT, "env": clean_environ(CUDA_VISIBLE_DEVICES=""), "timeout": PATIENCE_S}
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert (result.returncode, "no GPU that torch can use" in result.stderr) == (1, True)
    assert "The card: FAILED" in (tmp_path / "report.md").read_text()


def test_a_part_of_them_that_hangs_leaves_what_it_had_said_in_the_report(tmp_path, monkeypatch):
    monkeypatch.setattr("tests.gpu.__main__._STOP_LIMIT_S", 0.1)
    hangs = "import signal, time; signal.signal(2, signal.SIG_IGN); print('so far'); time.sleep(99)"
    with (tmp_path / "report.md").open("w") as report:
        assert not run_part(report, clean_environ(), "Stuck", 5, ["-c", hangs])
    assert "so far\n\n```\n\nStuck: RAN OUT OF TIME" in (tmp_path / "report.md").read_text()
