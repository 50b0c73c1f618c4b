"""Folders whose files are really memory."""

from pathlib import Path

import pytest

from stoker.system import Cgroup, is_in_memory, room_bytes

ON_THE_ROOT = Path("/etc")


def test_shared_memory_is_memory_and_cloud_runs_root_is_too(monkeypatch):
    if is_in_memory(ON_THE_ROOT):
        pytest.skip("this machine's root is in memory")
    assert is_in_memory(Path("/dev/shm"))
    monkeypatch.setenv("K_SERVICE", "segment")
    assert is_in_memory(ON_THE_ROOT)
    assert room_bytes(ON_THE_ROOT) <= Cgroup().limit_bytes()
    assert not is_in_memory(Path("/proc"))  # As any other mount.
