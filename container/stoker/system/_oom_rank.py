"""Telling the kernel which process to kill when memory runs out."""

from contextlib import suppress
from pathlib import Path

import psutil

from stoker.system._cgroup import Cgroup

# The kernel kills the process with the highest sum of this and its thousandths of the memory.
LOADING, SERVING, SPARED = 1000, 900, 0


def set_rank(rank: int, *, by_growth: bool = False) -> None:
    """With `by_growth`, what it holds now does not count against it."""
    if by_growth:
        share = psutil.Process().memory_info().rss / Cgroup().limit_bytes()
        rank = max(SPARED, rank - round(1000 * share))
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text(str(rank))
