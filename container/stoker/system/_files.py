"""The temporary files that a process has made, and the files that it is writing."""

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

_DISPOSABLE, _KEPT = b"-", b"+"


class Journal:
    """A file that lists a process's uniquely named files, so that they can go when it does."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)

    def add(self, name: str, *, is_disposable: bool) -> None:
        with suppress(OSError):
            self.path.parent.mkdir(parents=True, exist_ok=True)  # A cleaner may have been at it.
            with self.path.open("ab") as file:
                file.write((_DISPOSABLE if is_disposable else _KEPT) + os.fsencode(name) + b"\0")

    def names(self, *, only_disposable: bool = False) -> list[str]:
        entries = self._entries()
        return [os.fsdecode(e[1:]) for e in entries if e[:1] == _DISPOSABLE or not only_disposable]

    def findable(self, paths: Iterable[str]) -> frozenset[str]:
        """Those that others might look for by name."""
        unique = {os.path.realpath(name) for name in (*self.names(), str(self.path))}
        return frozenset(
            path
            for path in map(os.path.realpath, paths)
            if unique.isdisjoint(map(str, [path, *Path(path).parents]))
            and not (path.startswith("/proc/") or "/__pycache__" in path)
        )

    def forget_removed(self) -> None:
        entries = self._entries()
        left = [entry + b"\0" for entry in entries if os.path.lexists(entry[1:])]
        if len(left) < len(entries):
            with suppress(OSError):
                self.path.write_bytes(b"".join(left))

    def dispose(self) -> None:
        """Call once the process has gone."""
        for path in (*map(Path, self.names(only_disposable=True)), self.path):
            shutil.rmtree(path, ignore_errors=True)
            with suppress(OSError):
                path.unlink()

    def _entries(self) -> list[bytes]:
        try:
            return self.path.read_bytes().split(b"\0")[:-1]
        except OSError:
            return []


def written_files(pids: Iterable[int], journal: Journal) -> frozenset[str]:
    """Those that the processes have open for writing, and that others could find by name."""
    paths: set[str] = set()
    for pid in pids:
        with suppress(psutil.Error, OSError):
            files = psutil.Process(pid).open_files()
            paths.update(each.path for each in files if each.mode != "r")
    return journal.findable(paths)
