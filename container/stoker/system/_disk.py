"""How much room a folder has, where its files may really be memory."""

import fcntl
import os
import shutil
import tempfile
from pathlib import Path

from stoker.system._cgroup import Cgroup


def is_in_memory(folder: Path) -> bool:
    # Cloud Run's own file system is memory too, and it kills an instance that overfills it.
    if os.environ.get("K_SERVICE") and folder.stat().st_dev == Path("/").stat().st_dev:
        return True
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            fcntl.fcntl(file, fcntl.F_GET_SEALS)  # Only tmpfs knows of seals.
    except OSError:
        return False
    return True


def room_bytes(folder: Path) -> int:
    free_bytes = shutil.disk_usage(folder).free
    return min(free_bytes, Cgroup().free_bytes()) if is_in_memory(folder) else free_bytes
