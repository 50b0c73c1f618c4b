"""A worker process, which runs the handler."""

from stoker.worker._device import Device, require_cuda_build
from stoker.worker._exit import flush_files
from stoker.worker._failures import describe
from stoker.worker._file_watch import FileWatch
from stoker.worker._heap import Heap, find_unfrozen, find_untracked
from stoker.worker._helpers import close_hub_connection, open_descriptors, stop_progress_monitors
from stoker.worker._loading import Loader, load_failure
from stoker.worker._warmup import whole_answer
from stoker.worker._worker import run_worker
