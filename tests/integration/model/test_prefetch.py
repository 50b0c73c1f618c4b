"""Reading weights into the page cache ahead of the load."""

from contextlib import suppress
from pathlib import Path

import psutil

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


def read_bytes(server):
    """By all of its processes. The page cache would not show it, as a host may empty that."""
    counts = [0]
    for pid in (server.process.pid, *server.descendants()):
        with suppress(psutil.NoSuchProcess):  # Its count has gone to whoever reaped it.
            counts.append(psutil.Process(pid).io_counters().read_chars)
    return max(counts)


def test_weights_are_read_though_the_handler_has_not_asked_for_them(serve, tmp_path):
    size_bytes = 300 * MB  # Far more than the imports read.
    with (make_model(tmp_path, "puppet") / "weights.pt").open("wb") as weights:
        weights.truncate(size_bytes)
    (tmp_path / "code" / "puppet.py").unlink()  # A second handler would draw a warning.
    server = serve(tmp_path)
    wait_for(lambda: read_bytes(server) >= size_bytes, "the prefetch")
    assert not server.events(level="warning") + server.events(level="error")
