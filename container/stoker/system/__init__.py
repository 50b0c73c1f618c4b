"""Questions and requests that any process may put to the kernel or the NVIDIA driver."""

from stoker.system import _oom_rank as oom_rank
from stoker.system._cgroup import Cgroup
from stoker.system._disk import is_in_memory, room_bytes
from stoker.system._driver import count_device_files, driver_cuda_version, is_cuda_initialised
from stoker.system._files import Journal, written_files
from stoker.system._process_tree import (
    adopt_orphans,
    is_running,
    kill_descendants,
    kill_process_tree,
    list_process_tree,
    proportional_bytes,
    start_process_tree,
)
