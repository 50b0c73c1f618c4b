"""Reading what is free on the machine, and promising some of it to a load."""

from collections import Counter
from collections.abc import Iterable

from stoker.common import MB, Failure, Settings
from stoker.front.models import _admission
from stoker.front.models._admission import Need
from stoker.front.models._entry import Entry
from stoker.machine import Machine

_DESCRIPTORS_FOR_A_PROCESS = 8


class MemoryBudget:
    def __init__(self, machine: Machine, spare_descriptors: int) -> None:
        self._machine = machine
        self._most_processes = spare_descriptors // _DESCRIPTORS_FOR_A_PROCESS

    def admit(
        self, entry: Entry, settings: Settings, size_bytes: int, entries: Iterable[Entry]
    ) -> Failure | None:
        """Give the entry its GPUs and its promise, unless it would not fit."""
        gpus = [] if settings.device == "cpu" else self._machine.usable_gpus()
        others = [each for each in entries if each.pool]
        taken = Counter(gpu for each in others for p in each.placements for gpu in p.gpus)
        free_on_gpus = {
            gpu.uuid: int((gpu.total_mb - gpu.used_mb) * MB)
            for gpu in self._machine.gpus.status()
            if gpu.total_mb and gpu.used_mb is not None
        }
        promised = [each.promised for each in others if each.promised]
        peaks = [e.pool.largest_peaks_bytes() for e in others if e.pool and not e.promised]
        processes = sum(1 + each.pool.capacity for each in others if each.pool)
        if processes + 1 + (settings.workers or 1) > self._most_processes:
            return Failure("out_of_memory", "The limit on open files leaves no room for a model.")
        failure = None
        # The GPUs with the fewest models first, and then those with the most memory free.
        for ranks in (taken, {gpu: -size for gpu, size in free_on_gpus.items()}):
            placements = _admission.place(settings, gpus, ranks)
            need = _admission.estimate_need(size_bytes, placements)
            free = Need(self._machine.cgroup.free_bytes(), free_on_gpus)
            if not (failure := _admission.refusal(need, free, promised, peaks)):
                entry.placements, entry.promised = placements, need
                break
        return failure
