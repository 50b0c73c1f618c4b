"""A few facts that outlive the front that learnt them, in memory that its arbiter holds."""

import json
import mmap
from typing import Any, Literal

Key = Literal["was_ready", "has_given_up", "lost_gpus", "grpc_port"]
_SIZE_BYTES = 16 * 1024


class RestartState:
    def __init__(self) -> None:
        self._bytes = mmap.mmap(-1, _SIZE_BYTES)

    def get(self, key: Key) -> Any:
        return self._read().get(key)

    def set(self, key: Key, value: Any) -> None:
        self._bytes[:] = json.dumps(self._read() | {key: value}).encode().ljust(_SIZE_BYTES)

    def _read(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self._bytes[:]))
        except ValueError:  # Never written, or the front was killed as it wrote.
            return {}
