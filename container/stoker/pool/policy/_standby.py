"""Keeping a standby on each GPU: a fork that has its CUDA context, but no weights. No I/O."""

from collections import defaultdict
from collections.abc import Callable
from math import inf

from stoker.common import MB, LogEvent, StandbyStatus, to_ms
from stoker.ipc import wire
from stoker.pool.policy import _actions as act
from stoker.pool.policy import _memory_budget
from stoker.pool.policy._backoff import Backoff
from stoker.pool.policy._state import DeviceGroup, Worker, WorkerState
from stoker.pool.policy._template import TemplatePolicy

# Of GPU memory that no batch has needed, for each GPU. A standby takes a few hundred MB.
_AMPLE_BYTES = 6144 * MB
_SHORT_BYTES = 1024 * MB
_AMPLE_HOST_BYTES = 2048 * MB  # CUDA's libraries take host memory too.
_SHORT_HOST_BYTES = 512 * MB
_STATES = {WorkerState.LOADING: "starting", WorkerState.IDLE: "ready"}


class Standbys:
    def __init__(
        self,
        setting: str,
        clock: Callable[[], float],
        actions: list[act.Action],
        template: TemplatePolicy,
    ) -> None:
        self._setting = setting
        self._clock = clock
        self._actions = actions
        self._template = template
        self._setbacks: dict[DeviceGroup, Backoff] = defaultdict(lambda: Backoff(60.0, 3600.0))

    def reconcile(self, group: DeviceGroup, new_worker: Callable[[DeviceGroup], Worker]) -> None:
        if not group.placement.gpus or self._setting == "off":
            return
        is_usable = self._template.is_ready and not group.lost
        if not (standby := group.standby):
            is_settled = bool(group.workers) and all(each.is_loaded for each in group.workers)
            if is_usable and is_settled and self._is_wanted(group):
                standby = group.standby = new_worker(group)
                standby.is_standby = True
                self._actions.append(act.Fork(standby, group.placement, is_standby=True))
                self._flag(group)
        elif not is_usable or standby.template_number != self._template.number:
            self._drop(
                standby,
                "The standby process is no longer of use: the model was loaded again, or its "
                "GPU is out of service.",
            )
        elif self._clock() >= standby.limit_at:
            self._drop(
                standby,
                "The standby process took too long to open its GPU. Requests are still "
                "served, but replacing a worker takes longer.",
                has_failed=True,
            )
        elif not _has_room(group, _SHORT_BYTES, _SHORT_HOST_BYTES):
            self.make_room(group)

    def take(self, group: DeviceGroup) -> Worker | None:
        """The standby, as a loading worker. Even half started, it is ahead of a new fork."""
        standby = group.standby
        if not standby or standby.state is WorkerState.EXITING:
            return None
        group.standby, standby.is_standby, standby.state = None, False, WorkerState.LOADING
        standby.since, standby.fork_s = self._clock(), None
        self._actions.append(act.Proceed(standby))
        self._flag(group)
        return standby

    def make_room(self, group: DeviceGroup) -> None:
        if group.standby and group.standby.state is not WorkerState.EXITING:
            self._setbacks[group].take(self._clock())
            self._drop(group.standby, "Memory is short.")

    def said(self, standby: Worker, message: wire.Message) -> None:
        match message:
            case wire.Forked(pid):
                standby.pid = pid
            case wire.StandingBy() if standby.state is WorkerState.LOADING:
                start_ms = to_ms(self._clock() - standby.since)
                standby.state, standby.limit_at = WorkerState.IDLE, inf
                _memory_budget.account_for_standby(standby.group)
                self._note(LogEvent.STANDBY_READY, standby, start_ms=start_ms)
            case wire.LoadFailed(text):
                self._drop(standby, text, has_failed=True)

    def died(self, standby: Worker, message: str) -> None:
        self._drop(standby, message, has_failed=True)

    def gone(self, standby: Worker) -> None:
        standby.group.standby = None
        standby.group.forget_gpu_readings()
        self._flag(standby.group)

    def status(self, standby: Worker) -> StandbyStatus:
        state = _STATES.get(standby.state, standby.state)
        return StandbyStatus(standby.id, standby.pid, state, standby.group.placement.gpus)

    def _is_wanted(self, group: DeviceGroup) -> bool:
        if not self._setbacks[group].is_due(self._clock()):
            return False
        if self._setting == "on":
            return _has_room(group, 2 * _SHORT_BYTES, 2 * _SHORT_HOST_BYTES)
        return not group.placement.spares and _has_room(group, _AMPLE_BYTES, _AMPLE_HOST_BYTES)

    def _drop(self, standby: Worker, message: str, *, has_failed: bool = False) -> None:
        if standby.state is WorkerState.EXITING:
            return
        if has_failed:
            self._setbacks[standby.group].take(self._clock())
        standby.state, standby.limit_at = WorkerState.EXITING, inf
        standby.group.forget_gpu_readings()
        self._actions.append(act.Drop(standby))
        level = "warning" if has_failed else "info"
        self._note(LogEvent.STANDBY_DROPPED, standby, level=level, message=message)

    def _flag(self, group: DeviceGroup) -> None:
        has_standby = group.standby is not None
        self._actions += [
            act.FlagStandby(each, has_standby) for each in group.workers if each.is_loaded
        ]

    def _note(self, event: LogEvent, standby: Worker, **fields: object) -> None:
        self._actions.append(act.Note(event, {"worker": standby.id, "pid": standby.pid, **fields}))


def _has_room(group: DeviceGroup, gpu_bytes: int, host_bytes: int) -> bool:
    """Beyond what every worker would need for the largest batch so far. Growth is left out, since
    it ends in a recycle, which is when a standby is wanted."""
    usages = [each.usage for each in group.workers if each.is_loaded]
    if len(usages) < max(1, len(group.workers)):
        return True  # It cannot be told while workers come and go.
    on_gpu = sum(
        each.gpu.ceiling_bytes - each.gpu.baseline_bytes - group.largest_peak_bytes
        for each in usages
    )
    on_host = sum(
        each.host.ceiling_bytes - each.host.baseline_bytes - each.host.largest_peak_bytes
        for each in usages
    )
    return on_gpu >= gpu_bytes * len(group.placement.gpus) and on_host >= host_bytes
