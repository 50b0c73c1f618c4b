"""The memory that the front may give to bodies, and each model's share of it."""

import time
from collections import Counter

from stoker.common import MB
from stoker.system import Cgroup

_SHARE_OF_FREE_MEMORY = 0.25
_LOOK_INTERVAL_S = 0.25
_WORTH_A_LOOK_BYTES = 8 * MB
_MARGIN_BYTES = 48 * MB


class Budget:
    """Among several models, each may take half of what the others have left."""

    def __init__(self, most_bytes: float, cgroup: Cgroup, *, is_shared: bool) -> None:
        self._most_bytes = self._limit_bytes = most_bytes
        self._cgroup = cgroup
        self._share = 0.5 if is_shared else 1.0
        self._held: Counter[object] = Counter()
        self._total_bytes = 0
        self._look_at = 0.0

    def add(self, owner: object, size_bytes: int) -> None:
        self._total_bytes += size_bytes
        self._held[owner] += size_bytes
        if not self._held[owner]:
            del self._held[owner]

    def held_by(self, owner: object) -> int:
        return self._held[owner]

    def room_bytes(self, owner: object) -> float:
        if (now := time.monotonic()) >= self._look_at:
            self._look_at = now + _LOOK_INTERVAL_S
            free_bytes = self._cgroup.free_bytes() + self._total_bytes
            self._limit_bytes = min(self._most_bytes, free_bytes * _SHARE_OF_FREE_MEMORY)
        own_bytes = self._held[owner]
        return (self._limit_bytes - self._total_bytes + own_bytes) * self._share - own_bytes

    def could_hold(self, size_bytes: int) -> bool:
        """Whether the machine has that much free, whatever the budget."""
        return (
            size_bytes < _WORTH_A_LOOK_BYTES
            or size_bytes < self._cgroup.free_bytes() - _MARGIN_BYTES
        )
