"""Where one pool's workers keep their sessions. The front never reads one."""

import secrets
import shutil
from pathlib import Path

import gevent

from stoker.common import MB, ModelSettings
from stoker.machine import in_a_thread
from stoker.pool.policy import SessionTerms
from stoker.system import room_bytes


class SessionFiles:
    def __init__(self, settings: ModelSettings, parent: Path) -> None:
        prefix, most_mb = f"s{secrets.token_hex(4)}-", settings.max_sessions_mb
        self.folder = parent / prefix.rstrip("-")  # A worker makes it.
        disk = next(each for each in parent.parents if each.exists())
        most_bytes = most_mb * MB if most_mb else room_bytes(disk) / 2
        self.terms = SessionTerms(prefix, most_bytes)

    def remove(self, key: str) -> None:
        if key.replace("-", "").isalnum() and (path := self.folder / key).exists():
            gevent.spawn(in_a_thread, path.unlink, True)

    def remove_all(self) -> None:
        if self.folder.exists():
            in_a_thread(shutil.rmtree, self.folder, True)
