"""Reading weights into the page cache ahead of the load."""

import os
import subprocess
from pathlib import Path

import pytest

from stoker.model._prefetch import choose_files
from tests.harness import make_model, wait_for

MB = 2**20


def test_copies_training_state_and_what_would_not_fit_are_left():
    sizes_mb = {
        "model.safetensors": 100,
        "pytorch_model.bin": 100,
        "a/optimizer.pt": 100,
        "a/huge.pt": 950,
        "a/tiny.pt": 1,
        "a/weights.pt": 100,
    }
    chosen = choose_files({Path(name): size * MB for name, size in sizes_mb.items()}, 1000 * MB)
    assert chosen == [Path("model.safetensors"), Path("a/weights.pt")]


def cached_bytes(path):
    return int(subprocess.check_output(["fincore", "-bnoRES", path]))


def test_weights_are_read_though_the_handler_has_not_asked_for_them(serve, tmp_path):
    weights = make_model(tmp_path, "puppet") / "weights.pt"
    (tmp_path / "code" / "puppet.py").unlink()  # A second handler would draw a warning.
    with weights.open("wb") as file:
        file.write(bytes(100 * MB))
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if cached_bytes(weights) > MB:
        pytest.skip("this file system keeps its files in memory")
    server = serve(tmp_path)
    wait_for(lambda: cached_bytes(weights) == 100 * MB, "the prefetch")
    assert not server.events(level="warning") + server.events(level="error")
