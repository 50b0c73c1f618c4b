"""The monitor process. Any NVML call can hang for good, so they are all made here."""

import ctypes
import time
from contextlib import suppress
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
            cards = [_Card(index) for index in range(pynvml.nvmlDeviceGetCount())]
        except pynvml.NVMLError as error:
            channel.send(wire.GpuReport([], error=str(error)))
            return
        events = _subscribe_to_xids(cards)
        while True:
            channel.send(wire.GpuReport([card.read() for card in cards], driver))
            _relay_xids(events, cards, channel, until=time.monotonic() + _POLL_INTERVAL_S)


class _Card:
    def __init__(self, index: int) -> None:
        self.handle: Any = None
        self.uuid, self._name = str(index), "unknown"
        self._lost: str | None = None
        try:
            self.handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            self.uuid = pynvml.nvmlDeviceGetUUID(self.handle)
            self._name = pynvml.nvmlDeviceGetName(self.handle)
        except pynvml.NVMLError as error:
            self._note(error)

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


def _subscribe_to_xids(cards: list[_Card]) -> Any:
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


def _relay_xids(events: Any, cards: list[_Card], channel: Channel, until: float) -> None:
    with suppress(pynvml.NVMLError):  # A timeout is raised as an error too.
        while events is not None and (left_s := until - time.monotonic()) > 0:
            event = pynvml.nvmlEventSetWait_v2(events, int(left_s * 1000))
            # By its handle, since a GPU that has fallen off the bus cannot be asked for its UUID.
            for card in cards:
                if _address(card.handle) == _address(event.device):
                    channel.send(wire.Xid(card.uuid, event.eventData))
    time.sleep(max(0.0, until - time.monotonic()))


def _address(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value


if __name__ == "__main__":
    main()
