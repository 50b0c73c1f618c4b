"""The memory and cores that this container really has, under cgroup v1, v2 or neither."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil


class Cgroup:
    def __init__(
        self, mount: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
    ) -> None:
        self._mount = mount
        self._paths: dict[str, str] = {}
        for line in _read(membership).splitlines():
            _, controllers, path = line.split(":", 2)
            self._paths.update(dict.fromkeys(controllers.split(","), path))

    def free_bytes(self) -> int:
        """What can still be allocated before the kernel kills something."""
        free = [psutil.virtual_memory().available]
        for folder in self._folders("memory"):
            limit = _memory_limit(folder)
            used = _number(folder / "memory.current") or _number(folder / "memory.usage_in_bytes")
            if limit:
                stat = _table(folder / "memory.stat")
                # The page cache counts as used, but is given up on demand.
                cache = sum(
                    stat.get(f"total_{key}", stat.get(key, 0))
                    for key in ("active_file", "inactive_file")
                )
                free.append(limit - used + cache)
        return max(0, min(free))

    def limit_bytes(self) -> int:
        limits = (_memory_limit(folder) for folder in self._folders("memory"))
        return min(filter(None, [psutil.virtual_memory().total, *limits]))

    def free_tasks(self) -> float:
        """How many more threads and processes may be started."""
        limits = ((_number(folder / "pids.max"), folder) for folder in self._folders("pids"))
        return min(
            (limit - _number(folder / "pids.current") for limit, folder in limits if limit),
            default=math.inf,
        )

    def oom_kills(self) -> int:
        """How many processes the kernel has killed for memory."""
        for folder in self._folders("memory"):
            events = _table(folder / "memory.events") or _table(folder / "memory.oom_control")
            if "oom_kill" in events:
                return events["oom_kill"]
        return _table(Path("/proc/vmstat")).get("oom_kill", 0)

    def cores(self) -> int:
        cores = [len(os.sched_getaffinity(0))]
        for folder in self._folders("cpu"):
            words = _read(folder / "cpu.max").split() or [
                _read(folder / name).strip() for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")
            ]
            if all(word.isdigit() for word in words):
                cores.append(math.ceil(int(words[0]) / int(words[1])))
        return min(cores)

    def _folders(self, controller: str) -> Iterator[Path]:
        """Our group and its ancestors. A container often sees only the last, as its own."""
        is_v1 = controller in self._paths
        root = self._mount / controller if is_v1 else self._mount
        path = Path(self._paths.get(controller if is_v1 else "", "/").lstrip("/"))
        return (root / part for part in (path, *path.parents) if (root / part).is_dir())


def _memory_limit(folder: Path) -> int:
    return _number(folder / "memory.max") or _number(folder / "memory.limit_in_bytes")


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _number(path: Path) -> int:
    text = _read(path).strip()
    return int(text) if text.isdigit() else 0


def _table(path: Path) -> dict[str, int]:
    rows = (line.split() for line in _read(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) == 2 and row[1].isdigit()}
