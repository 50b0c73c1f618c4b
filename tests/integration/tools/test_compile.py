"""`stoker compile`, and what a new instance makes of the cache that it stores."""

import os
import shutil
import subprocess
import zipfile

import pytest

from stoker.worker._compile_cache import _machine, load_compile_cache
from tests.harness import STOKER, clean_environ
from tests.local_handler import write_files

COMPILES = """
    import sys, torch
    builds = []
    @sys.addaudithook
    def count(event, args):
        if event == "subprocess.Popen" and "-shared" in args[1]:
            builds.append(args[1])
    def model_fn(model_dir):
        return torch.compile(lambda row: (row * 2 + 1).relu())
    def transform_fn(model, body, content_type, accept):
        return [model(torch.arange(-1.0, 2)).tolist(), len(builds)]
"""


def run_compile(model):
    command = [*STOKER, "compile", model]
    return subprocess.run(command, env=clean_environ(), capture_output=True, text=True)


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_a_new_instance_builds_nothing(serve, tmp_path):
    model = write_files(tmp_path / "model", {"inference.py": COMPILES, "warmup/a.txt": "a"})
    result = run_compile(model)
    (stored,) = (model / "compile-cache").iterdir()
    assert (result.returncode, str(stored) in result.stdout) == (0, True), result.stderr
    (tmp_path / "new").mkdir()
    assert serve(model, environ={"TMPDIR": str(tmp_path / "new")}).post(b"").json == [[0, 1, 3], 0]


def test_a_warm_up_that_compiles_nothing_is_an_error(tmp_path):
    result = run_compile(
        write_files(tmp_path, {"inference.py": COMPILES.replace("torch.compile", "")})
    )
    assert (result.returncode, "must hold a sample" in result.stderr) == (1, True)
    assert not (tmp_path / "compile-cache").exists()


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Stores one archive, loads it, and gives the cache's files."""
    cache = tmp_path / "deep" / "cache"
    monkeypatch.setattr(os, "environ", os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(cache)})

    def load(name, members=("ab/kernel.so",), damage=lambda content: content):
        path = tmp_path / "compile-cache" / name
        path.parent.mkdir()
        with zipfile.ZipFile(path, "w") as archive:
            for member in members:
                archive.writestr(member, "machine code")
        path.write_bytes(damage(path.read_bytes()))
        load_compile_cache(str(tmp_path))
        return sorted(str(each.relative_to(cache)) for each in tmp_path.rglob("*.so"))

    return load


def test_a_cache_for_any_gpu_on_this_processor_is_unpacked_and_only_into_its_folder(load):
    found = load(f"{_machine()}-NVIDIA_A10G.zip", ["ab/", "ab/kernel.so", "../out.so"])
    assert found == ["ab/kernel.so", "out.so"]


def test_a_cache_for_another_processor_is_left_alone(load, caplog):
    assert load(f"{_machine()[:-12]}000000000000.zip") == []
    assert "nothing for this machine" in caplog.text


@pytest.mark.parametrize(
    "damage", [lambda content: content[:-30], lambda content: content.replace(b"code", b"coda")]
)
def test_a_damaged_cache_costs_only_the_compiling(load, caplog, damage):
    assert load(f"{_machine()}.zip", damage=damage) == []
    assert "compiled anew" in caplog.text
