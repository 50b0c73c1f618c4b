"""The monitor process. Any NVML call can hang for good, so they are all made here."""

import ctypes
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import pynvml

from stoker.ipc import Channel, attach, descriptors_from_arguments, wire

_POLL_INTERVAL_S = 1.0
_ERRORS_OF_A_LOST_GPU = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)


def main() -> None:
    channel = attach(descriptors_from_arguments())
    with suppress(ConnectionError):
        try:
            pynvml.nvmlInit()
            driver = pynvml.nvmlSystemGetDriverVersion()
            indices = range(pynvml.nvmlDeviceGetCount())
            cards = [_Gpu(index, pynvml.nvmlDeviceGetHandleByIndex) for index in indices]
        except pynvml.NVMLError as error:
            channel.send(wire.GpuReport([], error=str(error)))
            return
        gpus = [gpu for card in cards for gpu in card.slices() or [card]]
        events = _subscribe_to_xids(cards)
        while True:
            channel.send(wire.GpuReport([gpu.read() for gpu in gpus], driver))
            _relay_xids(events, gpus, channel, until=time.monotonic() + _POLL_INTERVAL_S)


class _Gpu:
    """A card, or one of its MIG slices."""

    def __init__(self, index: int, get_handle: Callable[[int], Any], card: Any = None) -> None:
        self.handle: Any = None
        self.uuid, self._name = str(index), "unknown"
        self._lost: str | None = None
        try:
            self.handle = get_handle(index)
            self.uuid = pynvml.nvmlDeviceGetUUID(self.handle)
            self._name = pynvml.nvmlDeviceGetName(self.handle)
        except pynvml.NVMLError as error:
            self._note(error)
        self.card = card or self.handle  # Xids come only through it.

    def slices(self) -> list["_Gpu"]:
        """A worker can use only one, and only they tell of their memory."""
        get_slice = partial(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, self.handle)
        places = range(self._ask(pynvml.nvmlDeviceGetMaxMigDeviceCount) or 0)
        return [each for place in places if (each := _Gpu(place, get_slice, self.handle)).handle]

    def read(self) -> wire.Gpu:
        memory = self._ask(pynvml.nvmlDeviceGetMemoryInfo)
        rates = self._ask(pynvml.nvmlDeviceGetUtilizationRates)
        return wire.Gpu(
            self.uuid,
            self._name,
            total_bytes=memory and memory.total,
            used_bytes=memory and memory.used,
            utilization_percent=rates and rates.gpu,
            lost=self._lost,
        )

    def _ask(self, query: Any) -> Any:
        try:
            return None if self.handle is None else query(self.handle)
        except pynvml.NVMLError as error:
            self._note(error)
            return None

    def _note(self, error: Any) -> None:
        # Other errors, such as "not supported" and "no permission", say nothing about health.
        if error.value in _ERRORS_OF_A_LOST_GPU:
            self._lost = f"NVML: {error}"


def _subscribe_to_xids(cards: list[_Gpu]) -> Any:
    try:
        events = pynvml.nvmlEventSetCreate()
    except pynvml.NVMLError:
        return None
    for card in cards:
        with suppress(pynvml.NVMLError):
            pynvml.nvmlDeviceRegisterEvents(
                card.handle, pynvml.nvmlEventTypeXidCriticalError, events
            )
    return events


def _relay_xids(events: Any, gpus: list[_Gpu], channel: Channel, until: float) -> None:
    with suppress(pynvml.NVMLError):  # A timeout is raised as an error too.
        while events is not None and (left_s := until - time.monotonic()) > 0:
            event = pynvml.nvmlEventSetWait_v2(events, int(left_s * 1000))
            # By its handle, since a GPU that has fallen off the bus cannot be asked for its UUID.
            for gpu in gpus:
                if _address(gpu.card) == _address(event.device):
                    channel.send(wire.Xid(gpu.uuid, event.eventData))
    time.sleep(max(0.0, until - time.monotonic()))


def _address(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value


if __name__ == "__main__":
    main()
