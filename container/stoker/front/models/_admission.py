"""Whether another model fits beside those that are serving, and where. No I/O."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from stoker.common import MB, Failure, ModelSettings, to_mb
from stoker.ipc import wire
from stoker.pool import Placement, place_workers

# A loader usually holds a file's contents and the model at once.
_LOAD_PEAK_FACTOR = 2
_PROCESSES_BYTES = 32 * MB
_CONTEXT_BYTES = 512 * MB  # On the GPU, and about as much on the host.
_MARGIN_BYTES = 64 * MB


class Need(NamedTuple):
    host_bytes: int
    gpu_bytes: Mapping[str, int]


def place(
    settings: ModelSettings, gpus: Sequence[str], taken: Mapping[str, float]
) -> list[Placement]:
    """On the GPUs that are least taken."""
    placements = place_workers(settings, sorted(gpus, key=lambda gpu: taken.get(gpu, 0)))
    return [replace(each, is_shared=True) for each in placements]


def estimate_need(weights_bytes: int, placements: Sequence[Placement]) -> Need:
    host_bytes, gpu_bytes = _LOAD_PEAK_FACTOR * weights_bytes, {}
    for each in placements:
        copies = each.workers + each.spares
        host_bytes += copies * (_CONTEXT_BYTES if each.gpus else _PROCESSES_BYTES)
        for gpu in each.gpus:
            gpu_bytes[gpu] = copies * (weights_bytes // len(each.gpus) + _CONTEXT_BYTES)
    return Need(host_bytes, gpu_bytes)


def refusal(
    need: Need, free: Need, promised: Sequence[Need], peaks_bytes: Sequence[tuple[int, int]]
) -> Failure | None:
    """`promised` is for the loads under way, and `peaks_bytes` for each model that is serving.

    A model that would be alone is always tried, since the estimate is rough.
    """
    if not (promised or peaks_bytes):
        return None
    host_peak, gpu_peak = (max((each[i] for each in peaks_bytes), default=0) for i in (0, 1))
    host_kept = host_peak + sum(each.host_bytes for each in promised)
    places = [("host memory", need.host_bytes, free.host_bytes - host_kept)]
    for gpu in need.gpu_bytes.keys() & free.gpu_bytes.keys():
        gpu_kept = gpu_peak + sum(each.gpu_bytes.get(gpu, 0) for each in promised)
        places.append(("GPU memory", need.gpu_bytes[gpu], free.gpu_bytes[gpu] - gpu_kept))
    for kind, wanted_bytes, left_bytes in places:
        if wanted_bytes > (spare_bytes := max(0, left_bytes - _MARGIN_BYTES)):
            return Failure(
                "out_of_memory",
                f"The load would take about {to_mb(wanted_bytes):.0f} MB of {kind}, and the other "
                f"models can spare {to_mb(spare_bytes):.0f} MB.",
                {"wanted_mb": to_mb(wanted_bytes), "ran_out_on": kind.split()[0].lower()},
            )
    return None


def load_failure(failed_start: Mapping[str, Any]) -> Failure:
    """From its `start_failed` event. A 507 makes the platform unload other models and try again."""
    message = failed_start.get("message", "The model's load was stopped.")
    if failed_start.get("oom_killed") or failed_start.get("cause") == wire.OUT_OF_MEMORY:
        shortage = {name: failed_start.get(name) for name in ("wanted_mb", "ran_out_on")}
        return Failure("out_of_memory", message, shortage)
    return Failure("load_failed", message)


def would_make_room(failure: Failure, host_bytes: int, gpu_bytes: int) -> bool:
    """Whether it might be mended by what unloading others would leave free."""
    room_bytes = gpu_bytes if failure.details.get("ran_out_on") == "gpu" else host_bytes
    wanted_bytes: float = (failure.details.get("wanted_mb") or 0) * MB
    return failure.code == "out_of_memory" and wanted_bytes < room_bytes
