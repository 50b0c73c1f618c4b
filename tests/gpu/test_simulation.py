"""The simulated GPU itself, in the ways that other tests rely on."""

import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.harness import PATIENCE_S, clean_environ

pytestmark = pytest.mark.cuda

EVALUATOR = """
import sys, time, torch
for line in sys.stdin:
    try:
        print(eval(line), flush=True)
    except RuntimeError as error:
        print(str(error).splitlines()[0], flush=True)
"""


class Python:
    def __init__(self, process):
        self.process = process

    def __call__(self, expression):
        print(expression, file=self.process.stdin, flush=True)
        return self.process.stdout.readline().strip()


@pytest.fixture
def python():
    with ExitStack() as stack:

        def start(gpus):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            command, environ = [sys.executable, "-c", EVALUATOR], clean_environ(**gpus.environ)
            return Python(stack.enter_context(subprocess.Popen(command, env=environ, **pipes)))

        yield start


def test_kernels_queue_behind_another_process_until_it_is_killed(python, simulated_gpus):
    gpus = simulated_gpus(count=2, context_ms=300)
    first, second = python(gpus), python(gpus)
    timed = "-time.monotonic() + ({} is None) * 0 + time.monotonic()"
    assert float(first(timed.format("torch.ones(1).cuda()"))) >= 0.3
    first(f"torch.cuda._sleep(int({10 * PATIENCE_S} * 1.5e9)), time.sleep(0.5)")
    assert second(
        "torch.cuda._sleep(1), time.sleep(0.5), torch.cuda.current_stream().query()"
    ).endswith("False)")
    second("torch.cuda.set_device(1), torch.cuda._sleep(1), torch.cuda.synchronize(1)")
    first.process.kill()
    assert second("torch.cuda.synchronize(0)") == "None"
    first.process.wait()
    assert second("torch.cuda.mem_get_info(0)[0] >> 20") == "7700"


def test_operators_that_real_models_use_give_the_cpus_answers(python, simulated_gpus):
    ask = python(simulated_gpus())
    boxes = "torch.tensor([[0, 0, 4, 4], [0, 0, 4, 5], [6, 6, 9, 9.0]]).to(row)"
    for expression in (
        "row % 3",
        "row.long() % 2.5",
        "7 % row.half()",
        "row.int().remainder_(3) & 1",
        "row.fmod(2).copysign(-1).xlogy(2)",
        f"__import__('torchvision').ops.nms({boxes}, row, 0.5)",
    ):
        on_gpu, on_cpu = (
            ask(f"(lambda row: {expression})(torch.tensor([4.0, 5, 6], device='{device}')).cpu()")
            for device in ("cuda", "cpu")
        )
        assert on_gpu == on_cpu
        assert on_gpu.startswith("tensor(")


def test_operators_are_as_strict_as_real_ones(python, simulated_gpus):
    ask = python(simulated_gpus())
    assert "on the same device" in ask("torch.ones(2).cuda() + torch.ones(2)")
    lookup = "torch.nn.Embedding(3, 2).cuda()(torch.tensor([3]).cuda())"
    assert ask(f"{lookup}.shape") == "torch.Size([1, 2])"
    assert "device-side assert" in ask("torch.cuda.synchronize()")
    assert "device-side assert" in ask("torch.ones(1, device='cuda')")
