"""The files of a load: which were meant for one process alone, and which have changed since."""

import fcntl
import gc
import logging.handlers
import os
import random
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from stoker.ipc import PreforkStage, wire
from stoker.worker import FileWatch, find_unfrozen, open_descriptors

_MOST_WATCHED = 1000  # Every new worker looks at each.
_CHANGES_HARMLESSLY = re.compile(r"^/(proc|dev|sys)/|/__pycache__|\.lock$")
_MISSING, _ANY = None, -1


class LoadFiles:
    def __init__(self, watch: FileWatch) -> None:
        self._watch = watch
        self._ours = set(open_descriptors())
        # What a name may be built from so that no other process has it.
        self._tokens = {rf"(?<![0-9a-f]){os.getpid()}(?![0-9a-f])"}
        # The inode that each path must still have, and the last stage that does not depend on it.
        self._watched: dict[str, tuple[int | None, PreforkStage]] = {}

    @contextmanager
    def noting_tokens(self) -> Iterator[None]:
        """uuid4 and secrets draw theirs through urandom."""
        urandom, mktemp, tokens = os.urandom, tempfile.mktemp, self._tokens

        def noting_urandom(size: int, /) -> bytes:
            if len(drawn := urandom(size)) >= 4 and os.urandom is noting_urandom:
                tokens.add(drawn[:4].hex())
            return drawn

        def noting_mktemp(*args: Any, **kwargs: Any) -> Any:
            path = mktemp(*args, **kwargs)
            if os.urandom is noting_urandom:  # A module may keep either of these after the load.
                tokens.add(re.escape(Path(os.fsdecode(path)).name))
            return path

        os.urandom = vars(random)["_urandom"] = noting_urandom
        tempfile.mktemp = noting_mktemp
        try:
            yield
        finally:
            os.urandom = vars(random)["_urandom"] = urandom
            tempfile.mktemp = mktemp

    def inspect(self, safe_stage: PreforkStage, kept_paths: Iterable[str]) -> str | None:
        """Call after each stage. Says what it made that each worker must make for itself."""
        made, self._watch.made = self._watch.made, set()
        made = {path for path in made if not _CHANGES_HARMLESSLY.search(path)}
        token = re.compile("|".join(self._tokens))
        own = self._watch.unique.keys() | {path for path in made if token.search(Path(path).name)}
        if any(map(os.path.lexists, own)):
            gc.collect()  # A TemporaryDirectory may be only garbage.
        for path in filter(os.path.lexists, sorted(own)):
            return f"made {path}, which each worker would expect to have to itself"
        for path in kept_paths:
            is_unique = self._watch.unique.get(path) == "file" or token.search(Path(path).name)
            if is_unique and Path(path).parent.is_dir() and not os.path.lexists(path):
                return f"chose the name {path}, which each worker would expect to have to itself"
        inodes: dict[str, int | None] = dict.fromkeys(
            sorted(filter(os.path.lexists, made), key=len)[:_MOST_WATCHED], _ANY
        )
        # A log that has been rotated is another file, and its handler would rotate it again.
        logs = (each.baseFilename for each in find_unfrozen(logging.handlers.BaseRotatingHandler))
        inodes |= {path: _inode(path) for path in (*logs, *self._files_being_written())}
        self._watched = {
            path: (inode, safe_stage) for path, inode in inodes.items()
        } | self._watched
        return None

    def find_stale(self) -> wire.Tainted | None:
        """Call in a new worker. A fresh process would have made or opened the file anew."""
        for path, (inode, stage) in sorted(self._watched.items(), key=lambda item: item[1][1]):
            if (now := _inode(path)) != inode and (inode != _ANY or now is _MISSING):
                reason = f"the load made or opened {path}, which has been removed or replaced since"
                return wire.Tainted(stage, reason, "unsafe_to_fork", is_exclusive=False)
        return None

    def _files_being_written(self) -> Iterator[str]:
        for fd in open_descriptors().keys() - self._ours:
            with suppress(OSError):
                path = Path(f"/proc/self/fd/{fd}").readlink()
                if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY and path.is_file():
                    yield str(path)


def _inode(path: str) -> int | None:
    try:
        return os.lstat(path).st_ino
    except OSError:
        return _MISSING
