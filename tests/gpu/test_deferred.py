"""The differential test: a deferred load gives what an ordinary one does, or else falls back."""

import importlib.util
import json
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import msgspec
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from stoker.pool.io._root_template import template_environ
from stoker.tools.check._record import Snapshot
from tests.gpu.loads.ways import WAYS
from tests.harness import ROOT


@pytest.fixture(scope="module")
def folder(one_gpu, tmp_path_factory):
    return tmp_path_factory.mktemp("model")


@pytest.fixture(scope="module")
def extension(folder):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    root, target = Path(torch.__file__).parent, folder / "code" / "extension.so"
    command = ["g++", "-shared", "-fPIC", "-std=c++20", "-w", "-o", target]
    command += [ROOT / "tests/gpu/loads/extension.cpp", f"-I{root}/include"]
    command += [f"-I{sysconfig.get_path('include')}", f"-L{root}/lib", "-ltorch_python"]
    target.parent.mkdir(exist_ok=True)
    subprocess.run(command, check=True)


@pytest.fixture(scope="module")
def load(one_gpu, folder):
    command = [sys.executable, "-m", "tests.gpu.loads", folder]
    environ = template_environ(one_gpu)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, env=environ, **pipes) as process:

        def load(**variables):
            print(json.dumps(variables), file=process.stdin, flush=True)
            return msgspec.json.decode(process.stdout.readline(), type=Snapshot)

        yield load


@pytest.mark.parametrize("name", [name for name in WAYS if name != "program"])
def test_a_way_of_loading(load, name, request):
    way = WAYS[name]
    if way.needs == "extension":
        request.getfixturevalue("extension")
    elif way.needs and not importlib.util.find_spec(way.needs):
        pytest.skip(f"needs {way.needs}")
    deferred = load(WAY=name, STAGE="MODEL")
    if way.falls_back:
        assert re.search(
            rf"(inference.py:\d+|the handler) .*{way.falls_back}", deferred.fallback or ""
        )
        return
    assert deferred.fallback is None
    plain = load(WAY=name, STAGE="TORCH")
    assert deferred.tensors == plain.tensors
    assert json.loads(deferred.answer) == json.loads(plain.answer)
    devices = {facts["device"] for facts in plain.tensors.values()}
    assert ("cuda:0" in devices) == (name != "there_and_back")


# Each makes a tensor, or changes one, from two earlier ones.
EXPRESSIONS = """
    a.cuda()
    a.cpu()
    a.to(b)
    a.to(b.device)
    a.to("cuda", torch.half)
    a.to("cuda", copy=True)
    a.to(memory_format=torch.contiguous_format)
    a[None].to("cuda", memory_format=torch.channels_last)
    a.type_as(b)
    a.bfloat16()
    a.double()
    a.clone()
    a.contiguous()
    a.detach()
    torch.nn.Parameter(a, requires_grad=False)
    torch.as_tensor(a, device="cuda")
    torch.zeros_like(a)
    torch.ones_like(a, device="cuda")
    a.new_full((2, 2), 3)
    a.transpose(0, -1)
    a.reshape(-1)
    a[1:]
    a[..., ::2]
    a[-1]
    a[None].expand(2, *a.shape)
    torch.cat([a, a])
    torch.stack([a, b])
    a.fill_(5)
    a[0].zero_()
    a.copy_(b)
    a.float().sin()
    a * 3 + 1
    a / 7
    a % 3
    a.to(b.device) - b.sum()
    a.mul_(2)
    a[0].add_(b.to(a).max())
    a.float() @ a.float().transpose(0, -1)
    a.cumsum(0)
    a.sort().values
    torch.where(a > 1, a, 0)
    torch.rand_like(a.cuda().float())
    a.__setitem__(0, b[0]) or a
    setattr(a, "data", a.data.to(b.device)) or a
""".strip().splitlines()
STEPS = st.tuples(st.sampled_from(EXPRESSIONS).map(str.strip), st.integers(0, 5), st.integers(0, 5))


def test_random_programs(load, one_gpu):
    fallbacks = []
    count = 60 if "SIMULATED_GPUS" in one_gpu else 10  # Real contexts are slow to make.

    @settings(max_examples=count, phases=[Phase.generate])  # Shrinking would take many minutes.
    @given(st.lists(STEPS, min_size=8, max_size=16))
    def compare(program):
        variables = {"WAY": "program", "PROGRAM": json.dumps(program)}
        deferred = load(**variables, STAGE="MODEL")
        fallbacks.append(deferred.fallback)
        assert deferred.fallback or deferred == load(**variables, STAGE="TORCH")

    compare()
    assert fallbacks.count(None) >= len(fallbacks) / 3, fallbacks
