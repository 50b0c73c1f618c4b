"""Putting off what the template's exit hooks remove, until no worker can need it.

Every worker runs those hooks, since they may hold its unsaved data. But one that removes a file
made at load would take it from the other workers. So the worker lists the file instead, and the
template removes it when the last of them has gone.
"""

import errno
import json
import os
import stat
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from stoker.ipc import create_unnamed_file

_REMOVERS = {name: getattr(os, name) for name in ("remove", "unlink", "rmdir")}
# Audit events that make a file or folder, and which of their arguments names it.
_CREATIONS = {
    "open": 0,
    "os.mkdir": 0,
    "sqlite3.connect": 0,
    "os.link": 1,
    "os.symlink": 1,
    "os.rename": 1,
}


class DeferredRemovals:
    """Made in the template, whose list its workers inherit."""

    def __init__(self) -> None:
        self._list = os.fdopen(create_unnamed_file("stoker-removals"), "r+b", buffering=0)
        self._is_deferring = self._is_watching = False
        self._deferred: list[Path] = []

    # In a worker.

    def start_deferring(self) -> None:
        self._is_deferring = True
        # Replacing the functions lets a hook carry on. The audit hook is for any that it kept a
        # reference to, and can only raise.
        vars(os).update(dict.fromkeys(_REMOVERS, self._defer))
        if not self._is_watching:
            self._is_watching = True
            self._list.write(b"\n")  # Shows that the hooks have been run.
            sys.addaudithook(self._on_audit_event)

    def stop_deferring(self) -> None:
        self._is_deferring = False
        vars(os).update(_REMOVERS)

    def _defer(self, path: Any, *, dir_fd: int | None = None) -> None:
        folder = Path.cwd() if dir_fd in (None, -1) else Path(f"/proc/self/fd/{dir_fd}").readlink()
        whole = folder / os.fsdecode(path)
        self._list.write(json.dumps([str(whole), _identity(whole)]).encode() + b"\n")
        self._deferred.append(whole)

    def _on_audit_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if self._is_deferring and event in ("os.remove", "os.rmdir"):
            self._defer(arguments[0], dir_fd=arguments[1])
            raise FileNotFoundError(errno.ENOENT, "Kept until the last worker ends", arguments[0])
        is_reading = event == "open" and not arguments[2] & os.O_CREAT
        if self._is_deferring and event in _CREATIONS and not is_reading:
            with suppress(TypeError):  # It is a descriptor.
                self._make_way(Path(os.fsdecode(arguments[_CREATIONS[event]])).absolute())

    def _make_way(self, path: Path) -> None:
        """A hook that makes again what it has removed is saving, not tidying up."""
        if path not in self._deferred:
            return
        doomed = [each for each in self._deferred if each.is_relative_to(path)]
        self._deferred = [each for each in self._deferred if each not in doomed]
        self.stop_deferring()
        for each in doomed:
            with suppress(OSError):
                _remove(each)
        self.start_deferring()

    # In the template.

    def carry_out(self) -> bool:
        """Remove what is listed and has not been rewritten. False if no worker ran the hooks."""
        self._list.seek(0)
        lines = self._list.readall().splitlines()
        for line in filter(None, lines):
            with suppress(OSError, ValueError):
                name, identity = json.loads(line)
                if _identity(path := Path(name)) == identity:
                    _remove(path)
        return bool(lines)


def _remove(path: Path) -> None:
    _REMOVERS["rmdir" if stat.S_ISDIR(path.lstat().st_mode) else "unlink"](path)


def _identity(path: Path) -> list[int]:
    status = path.lstat()
    return [status.st_ino, 0 if stat.S_ISDIR(status.st_mode) else status.st_mtime_ns]
