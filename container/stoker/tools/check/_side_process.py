"""Loading the model in a process of its own, once the server has stopped and its memory is free."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from stoker._logs import Log
from stoker.common import Settings, StartError
from stoker.ipc import Load, PreforkStage, leave
from stoker.model import Model, prepare_model
from stoker.system import kill_process_tree, start_process_tree
from stoker.tools.check._record import Record, Sample

_PATIENCE_S = 120


class Order(msgspec.Struct):
    load: Load
    sample: Sample
    calls: int


class SideProcesses:
    def __init__(self, model: Model, scratch: Path, settings: Settings, record: Record) -> None:
        self._model = model
        self._scratch = scratch
        self._settings = settings
        self._record = record

    def run(
        self, module: str, sample: Sample, calls: int, stage: PreforkStage, result_type: Any
    ) -> Any:
        """Raises StartError if the module gives no result."""
        model, settings, record = self._model, self._settings, self._record
        gpus = tuple(record.gpus)
        limits = 1, 0, settings.max_batch_size  # One thread, and a cleanup after each call.
        device = "cuda" if gpus else "cpu"
        load = Load(model.folder, device, stage, *limits, settings.dialect, gpus, len(gpus))
        limit_s = _PATIENCE_S + 3 * (record.load_s + (calls + 2) * record.calls[0].duration_s)
        order_path, result_path, errors_path = (self._scratch / n for n in ("in", "out", "errors"))
        order_path.write_bytes(msgspec.msgpack.encode(Order(load, sample, calls)))
        result_path.unlink(missing_ok=True)
        with (
            errors_path.open("wb") as errors,
            subprocess.Popen(
                [model.python, "-P", "-m", f"{__package__}.{module}", order_path, result_path],
                env={
                    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
                    **os.environ,
                    **model.environ,
                    "CUDA_VISIBLE_DEVICES": ",".join(gpus),
                },
                stdin=subprocess.PIPE,  # Its lifeline.
                stdout=subprocess.DEVNULL,
                stderr=errors,
                start_new_session=True,
            ) as process,
        ):
            try:
                process.wait(limit_s)
            except subprocess.TimeoutExpired:
                raise StartError(f"it took over {limit_s:.0f} s") from None
            finally:
                kill_process_tree(process.pid)
        if not result_path.exists():
            last_line = errors_path.read_text(errors="replace").strip().rpartition("\n")[2]
            raise StartError(last_line or f"it ended with status {process.returncode}")
        return msgspec.msgpack.decode(result_path.read_bytes(), type=result_type)


@contextmanager
def side_processes(source: str, settings: Settings, record: Record) -> Iterator[SideProcesses]:
    with tempfile.TemporaryDirectory(prefix="stoker-", ignore_cleanup_errors=True) as folder:
        # The server has already logged all that preparing the model has to say.
        log = Log("json", os.open(os.devnull, os.O_WRONLY))
        model = prepare_model(source, Path(folder), log, replace(settings, host="127.0.0.1"))
        yield SideProcesses(model, Path(folder), settings, record)


def carry_out_order(work: Callable[[Order], object]) -> NoReturn:
    """The main function of such a process."""
    start_process_tree(lifeline_fd=0)
    order_path, result_path = map(Path, sys.argv[1:])
    del sys.argv[1:]  # A handler may parse its command line.
    order = msgspec.msgpack.decode(order_path.read_bytes(), type=Order)
    result_path.write_bytes(msgspec.msgpack.encode(work(order)))
    leave(0)
