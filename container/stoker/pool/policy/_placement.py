"""Which GPUs may be used, and which of them each worker gets. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass

from stoker._errors import StartError
from stoker._settings import Settings

# NVIDIA's Xid catalogue asks for a GPU reset or a reboot after these (48 and 74 by the cautious
# reading). The rest, such as 13, 31, 43 and the 45 that our SIGKILL causes, concern one process.
FATAL_XIDS = frozenset({46, 48, 62, 64, 74, 79, 95, 109, 119, 120, 140})


@dataclass(frozen=True)
class Placement:
    """Workers that share the same GPUs, or the CPU if there are none."""

    gpus: tuple[str, ...]
    workers: int
    spares: int


def visible_gpus(inventory: Sequence[str], cuda_visible_devices: str | None) -> list[str]:
    """The GPUs that the user's CUDA_VISIBLE_DEVICES leaves, read as CUDA reads it."""
    if cuda_visible_devices is None:
        return list(inventory)
    visible: list[str] = []
    for entry in (entry.strip() for entry in cuda_visible_devices.split(",")):
        if entry.isdecimal():
            matches = list(inventory[int(entry) : int(entry) + 1])
        elif entry.startswith("GPU-"):
            matches = [uuid for uuid in inventory if uuid.startswith(entry)]
            if inventory and not inventory[0].startswith("GPU-"):
                matches = [entry]  # Without NVML we know of no UUIDs, so the user's word stands.
        else:
            matches = [entry] if inventory and entry.startswith("MIG-") else []
        if len(matches) != 1:
            break  # An invalid entry ends the list.
        if matches[0] in visible:
            return []
        visible += matches
    return visible


def place_workers(settings: Settings, gpus: Sequence[str]) -> list[Placement]:
    if settings.device == "cuda" and not gpus:
        raise StartError(
            "device is cuda, but no usable GPU is visible. Start the container with `--gpus all`, "
            "and check CUDA_VISIBLE_DEVICES."
        )
    if settings.device == "cpu" or not gpus:
        return [Placement((), settings.workers or 1, settings.spare_workers)]
    size = settings.gpus_per_worker or len(gpus)
    if size > len(gpus):
        raise StartError(f"gpus_per_worker is {size}, but only {len(gpus)} GPUs are visible.")
    groups = [tuple(gpus[start : start + size]) for start in range(0, len(gpus) - size + 1, size)]
    workers = settings.workers or len(groups)
    groups = groups[:workers]

    def share(count: int, index: int) -> int:
        return len(range(index, count, len(groups)))

    return [
        Placement(group, share(workers, index), share(settings.spare_workers, index))
        for index, group in enumerate(groups)
    ]
