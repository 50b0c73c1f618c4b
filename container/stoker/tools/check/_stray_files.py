"""Files that a handler leaves in its model's folder, or in one for temporary files."""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

_MOST_ENTRIES = 20_000


class StrayFiles:
    def __init__(self, model_folder: str) -> None:
        self._model_folder = model_folder
        self._shared = {"/tmp", "/var/tmp", "/dev/shm", tempfile.gettempdir()}
        self._since = time.time() - 1
        self._before = self._list()

    def find(self) -> dict[str, set[str]]:
        """Those that have appeared, in the model's folder and in folders that others use too."""
        return {name: paths - self._before[name] for name, paths in self._list().items()}

    def _list(self) -> dict[str, set[str]]:
        own = set(islice(self._walk(self._model_folder, is_shared=False), _MOST_ENTRIES))
        shared: set[str] = set()
        for folder in self._shared:
            shared.update(islice(self._walk(folder, is_shared=True), _MOST_ENTRIES))
        return {"stray_files": own, "shared_files": shared - own}

    def _walk(self, folder: str, is_shared: bool) -> Iterator[str]:
        """Of the folders that other programs use too, only those that have changed."""
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                if entry.name.startswith("stoker-"):  # The server counts what is in its own.
                    continue
                yield entry.path
                with suppress(OSError):
                    is_folder = entry.is_dir(follow_symlinks=False)
                    if is_folder and (not is_shared or entry.stat().st_mtime >= self._since):
                        yield from self._walk(entry.path, is_shared)
