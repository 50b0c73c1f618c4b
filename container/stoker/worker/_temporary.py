"""A worker's own folder for temporary files, which the front removes when the worker has gone."""

import getpass
import os
import tempfile
from contextlib import suppress
from pathlib import Path


class TemporaryFolder:
    def __init__(self, path: str) -> None:
        self._path = path
        try:
            self._shared = Path(tempfile.gettempdir())
        except OSError:
            self._shared = Path(path).parent
        with suppress(KeyError, OSError):
            # As torch names it. Each worker would otherwise compile everything again.
            compiled = self._shared / f"torchinductor_{getpass.getuser()}"
            os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(compiled))
        os.environ["TMPDIR"] = tempfile.tempdir = path
        self.create_if_missing()

    def create_if_missing(self) -> None:
        """It starts with a link to each shared file, so that what the load left there is found."""
        if os.access(self._path, os.F_OK):
            return
        with suppress(OSError):
            Path(self._path).mkdir(mode=0o700, parents=True)
            for entry in self._shared.iterdir():
                if not Path(self._path).is_relative_to(entry):
                    Path(self._path, entry.name).symlink_to(entry)

    def usage(self) -> tuple[int, int]:
        """The number of files and folders in it, and their size in bytes."""
        count = size_bytes = 0
        folders = [self._path]
        while folders:
            with suppress(OSError), os.scandir(folders.pop()) as entries:
                for entry in entries:
                    if not entry.is_symlink():
                        count += 1
                        size_bytes += entry.stat().st_blocks * 512
                        folders += [entry.path] if entry.is_dir() else []
        return count, size_bytes

    def free_bytes(self) -> int:
        try:
            disk = os.statvfs(self._path)
        except OSError:
            return 0
        return disk.f_bavail * disk.f_frsize
