"""After a batch that was large, cut short or out of memory: clean up, and judge what is left."""

from dataclasses import dataclass

from msgspec.structs import replace

from stoker.common import to_mb
from stoker.ipc import wire
from stoker.worker import _out_of_memory as oom
from stoker.worker._batch import Outcome, device_fault
from stoker.worker._device import Device
from stoker.worker._helpers import Helpers
from stoker.worker._interruption import Interrupter
from stoker.worker._memory import Meter
from stoker.worker._modes import Modes


@dataclass
class Settler:
    _meter: Meter
    _device: Device
    _helpers: Helpers
    _interrupter: Interrupter
    has_baseline: bool  # Whether the model had run when the memory's baseline was taken.

    def settle(self, outcome: Outcome, before: wire.Memory, modes: Modes | None) -> wire.Done:
        was_cut_short = outcome.gave_up or self._interrupter.has_raised
        if was_cut_short and (fault := device_fault(self._device) or self.doubt(modes)):
            return wire.Done(before, fault)
        memory = self._meter.latest
        takes_baseline = outcome.has_succeeded and not self.has_baseline
        is_thorough = takes_baseline or memory.ran_out or was_cut_short
        if is_thorough or self._meter.is_large(memory):
            keeps_cache = not is_thorough and self._meter.may_keep_cache(memory)
            memory = self._meter.clean_up(keeps_cache=keeps_cache)
        if takes_baseline:
            self._meter.take_baseline()
            self.has_baseline = True
        if outcome.shortage:
            return self._judge_shortage(outcome.shortage, outcome.ran_out_on_gpu, before, memory)
        return wire.Done(memory)

    def doubt(self, modes: Modes | None) -> wire.Fault | None:
        """After work that was cut short. With on_cancel=keep, `modes` are those from before it."""
        if not modes:
            helper = self._helpers.find()
            message = (
                f"The handler has {helper}, which may hold the cancelled request's answer and "
                "give it to the next caller. To keep the worker, end that before the handler "
                "returns."
            )
            return wire.Fault("unsafe_to_keep", message) if helper else None
        if self._interrupter.has_raised:
            modes.restore_after_interruption()
            self._device.reset_streams()
        if Modes().is_inference != modes.is_inference:
            return wire.Fault(
                "work_left_behind",
                "The handler was interrupted just as it entered or left "
                "torch.inference_mode, and that cannot be undone. If this is frequent, use "
                "torch.no_grad.",
            )
        return None

    def _judge_shortage(
        self, shortage: oom.Shortage, is_on_gpu: bool, before: wire.Memory, after: wire.Memory
    ) -> wire.Done:
        """After the cleanup: would a fresh worker have more memory to offer than this one?"""
        diagnosis, message = oom.diagnose(shortage), None
        # On a GPU, libraries keep some memory from their first use, such as cuBLAS's workspace.
        notable_bytes = shortage.notable_bytes if is_on_gpu else oom.NOTABLE_BYTES
        kept_bytes = max(
            after.host_bytes - before.host_bytes, self._meter.growth_bytes(before, after)
        )
        wasted_bytes = after.unused_reserve_bytes - self._meter.baseline.unused_reserve_bytes
        if diagnosis is oom.LEAK or (
            diagnosis is oom.FRAGMENTATION and wasted_bytes >= notable_bytes
        ):
            message = diagnosis.advice
        elif kept_bytes >= notable_bytes:
            message = (
                f"{to_mb(kept_bytes)} MB did not come back after a request ran out of memory. "
                "Look for a list or cache that keeps request data."
            )
        elif diagnosis is oom.GPU_BUSY:  # Only the front can tell a neighbour's batch from a leak.
            after = replace(after, crowded_out_by_bytes=notable_bytes)
        return wire.Done(after, wire.Fault("out_of_memory", message) if message else None)
