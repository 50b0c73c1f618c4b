"""Starting the tracer, once the server has stopped and its memory is free."""

import os
import subprocess
import tempfile
from pathlib import Path

import msgspec

from stoker._logs import Log
from stoker.common import Settings, StartError
from stoker.ipc import Load, PreforkStage
from stoker.model import prepare_model
from stoker.system import kill_process_tree
from stoker.tools.check._record import Holder, Record, Sample

_LEAST_CALLS, _MOST_CALLS = 2, 5
_PATIENCE_S = 120


class Order(msgspec.Struct):
    load: Load
    sample: Sample
    calls: int


def trace_leak(
    source: str, sample: Sample, settings: Settings, budget_s: float, record: Record
) -> None:
    """Fill in the record's `holders`, or else its `trace_failure`."""
    calls = max(_LEAST_CALLS, min(_MOST_CALLS, int(budget_s / 4 / record.usual_call_s)))
    limit_s = _PATIENCE_S + 3 * (record.load_s + (calls + 2) * record.calls[0].duration_s)
    with tempfile.TemporaryDirectory(prefix="stoker-", ignore_cleanup_errors=True) as folder:
        scratch = Path(folder)
        try:
            model = prepare_model(source, scratch, _silent_log(), settings)
            device = "cuda" if record.gpus else "cpu"
            limits = 1, 0, settings.max_batch_size  # One thread, and a cleanup after each call.
            load = Load(model.folder, device, PreforkStage.MODEL, *limits, settings.dialect)
            environ = {**os.environ, **model.environ, "CUDA_VISIBLE_DEVICES": ",".join(record.gpus)}
            order = Order(load, sample, calls)
            record.holders = _run_tracer(model.python, order, environ, scratch, limit_s)
        except (StartError, OSError) as error:
            record.trace_failure = str(error)


def _run_tracer(
    python: str, order: Order, environ: dict[str, str], scratch: Path, limit_s: float
) -> list[Holder]:
    order_path, result_path, errors_path = (scratch / n for n in ("order", "result", "errors"))
    order_path.write_bytes(msgspec.msgpack.encode(order))
    with (
        errors_path.open("wb") as errors,
        subprocess.Popen(
            [python, "-P", "-m", "stoker.tools.check._tracer", order_path, result_path],
            env=environ,
            stdin=subprocess.PIPE,  # Its lifeline.
            stdout=subprocess.DEVNULL,
            stderr=errors,
            start_new_session=True,
        ) as tracer,
    ):
        try:
            tracer.wait(limit_s)
        except subprocess.TimeoutExpired:
            raise StartError(f"it took over {limit_s:.0f} s") from None
        finally:
            kill_process_tree(tracer.pid)
    if not result_path.exists():
        last_line = errors_path.read_text(errors="replace").strip().rpartition("\n")[2]
        raise StartError(last_line or f"it ended with status {tracer.returncode}")
    return msgspec.msgpack.decode(result_path.read_bytes(), type=list[Holder])


def _silent_log() -> Log:
    """The server has already logged all that preparing the model has to say."""
    return Log("json", os.open(os.devnull, os.O_WRONLY))
