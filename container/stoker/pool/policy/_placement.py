"""Which GPUs each worker gets. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass

from stoker.common import ModelSettings, StartError


@dataclass(frozen=True)
class Placement:
    """Workers that share the same GPUs, or the CPU if there are none."""

    gpus: tuple[str, ...]
    workers: int
    spares: int
    is_shared: bool = False  # Other models may use those GPUs too.


def place_workers(settings: ModelSettings, gpus: Sequence[str]) -> list[Placement]:
    if settings.device == "cuda" and not gpus:
        raise StartError(
            "device is cuda, but no usable GPU is visible. Start the container with `--gpus all`, "
            "and check CUDA_VISIBLE_DEVICES."
        )
    if settings.device == "cpu" or not gpus:
        return [Placement((), settings.workers or 1, settings.spare_workers)]
    size = settings.gpus_per_worker or len(gpus)
    if size > len(gpus):
        raise StartError(
            f"gpus_per_worker is {size}, but only {len(gpus)} GPUs are visible. Lower it, or "
            "give the container more GPUs."
        )
    groups = [tuple(gpus[start : start + size]) for start in range(0, len(gpus) - size + 1, size)]
    workers = settings.workers or len(groups)
    groups = groups[:workers]

    def share(count: int, index: int) -> int:
        return len(range(index, count, len(groups)))

    return [
        Placement(group, share(workers, index), share(settings.spare_workers, index))
        for index, group in enumerate(groups)
    ]
