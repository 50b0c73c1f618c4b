"""Reading weight files into the page cache, while torch is imported and pip runs.

A cloud disk is several times faster for a few readers than for one. This runs as a script, with
nothing but the standard library, so that it starts at once and leaves the server with no thread.
"""

import os
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

_SUFFIXES = (".safetensors", ".pt", ".pth", ".pt2", ".bin", ".ckpt", ".onnx")
_NOT_WEIGHTS = ("optimizer", "scheduler")
_PIECE_BYTES = 16 * 2**20
_READERS = 4


def weights_bytes(folder: Path) -> int:
    sizes = _weight_files(folder)
    return sum(sizes[path] for path in choose_files(sizes, sys.maxsize, least_bytes=0))


def _weight_files(folder: Path) -> dict[Path, int]:
    sizes = {}
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        for path in (Path(parent, name) for name in names if name.endswith(_SUFFIXES)):
            with suppress(OSError):
                sizes[path] = path.stat().st_size
    return sizes


def start_prefetch(folder: Path, budget_bytes: int) -> None:
    if paths := list(map(str, choose_files(_weight_files(folder), budget_bytes))):
        with suppress(OSError):  # Whoever reaps our children reaps this one.
            os.posix_spawn(sys.executable, [sys.executable, "-I", "-S", __file__, *paths], {})


def choose_files(
    sizes: dict[Path, int], budget_bytes: int, least_bytes: int = _PIECE_BYTES
) -> list[Path]:
    """Those nearest the top come first. Beside safetensors, other formats are mostly copies."""
    with_safetensors = {path.parent for path in sizes if path.suffix == ".safetensors"}
    chosen = []
    for path in sorted(sizes, key=lambda path: (len(path.parts), path)):
        is_copy = path.parent in with_safetensors and path.suffix != ".safetensors"
        is_weights = not is_copy and not path.name.startswith(_NOT_WEIGHTS)
        if is_weights and least_bytes <= sizes[path] <= budget_bytes:
            chosen.append(path)
            budget_bytes -= sizes[path]
    return chosen


def _read(paths: Iterable[Path]) -> None:
    with ThreadPoolExecutor(_READERS) as pool:
        for path in paths:
            with suppress(OSError):
                for start in range(0, path.stat().st_size, _PIECE_BYTES):
                    pool.submit(_read_piece, path, start)


def _read_piece(path: Path, start: int) -> None:
    with path.open("rb") as file, Path(os.devnull).open("wb") as nowhere:
        os.sendfile(nowhere.fileno(), file.fileno(), start, _PIECE_BYTES)


if __name__ == "__main__":
    _read(map(Path, sys.argv[1:]))
