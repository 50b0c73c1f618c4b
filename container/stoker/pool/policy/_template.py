"""When to start the template, and how deep it may load. No I/O."""

from collections.abc import Callable
from math import inf
from typing import NamedTuple

from stoker.common import LogEvent, to_ms
from stoker.ipc import PreforkStage
from stoker.pool.policy import _actions as act
from stoker.pool.policy._backoff import Backoff
from stoker.pool.policy._state import FailedStarts

_STAGE_BY_SETTING = {
    "auto": PreforkStage.MODEL,
    "weights": PreforkStage.WEIGHTS,
    "imports": PreforkStage.IMPORTS,
    "off": PreforkStage.TORCH,
}
_LOST_FORKS_THAT_CONDEMN = 2  # One may be chance, or the doing of a bad request.
_HOUR_S = 3600.0


class Limit(NamedTuple):
    """Why the template loads no deeper: in a word for programs, and in words for people."""

    cause: str | None = None
    reason: str | None = None


class TemplatePolicy:
    def __init__(self, preload: str, clock: Callable[[], float], actions: list[act.Action]) -> None:
        self._clock = clock
        self._actions = actions
        self.stage = _STAGE_BY_SETTING[preload]
        self.limit = Limit() if preload == "auto" else Limit("setting", f"preload is {preload}")
        self.dialect: str | None = None
        self.is_running = self.is_ready = False
        self.failed_starts = FailedStarts()
        self.load_s = 0.0
        self.overdue_at = inf
        self.started_at = 0.0
        self.number = 0  # How many have been started.
        self.has_answered = False
        self._lost_forks = 0
        self._renewals = Backoff(60.0, _HOUR_S)
        # A stage and its reason, given up because of requests that may have been bad themselves.
        self._given_up: tuple[PreforkStage, Limit] | None = None
        self._retries = Backoff(60.0, 24 * _HOUR_S)
        self.fits_twice = True
        # The stage and limit of a template that is only in doubt. It stays until a worker of its
        # successor is ready, since the model may no longer be there to load.
        self._reserve: tuple[PreforkStage, Limit] | None = None

    def start_if_due(self, limit_s: float) -> None:
        now = self._clock()
        if not self.is_running and now >= self.failed_starts.retry_at:
            self.is_running, self.started_at, self.overdue_at = True, now, now + limit_s
            self.number += 1
            self._actions.append(act.StartTemplate(self.stage))

    def loaded(self, stage: PreforkStage, dialect: str | None, obstacle: str | None) -> None:
        if obstacle:
            self.limit = Limit("gpu", obstacle)
        self.stage, self.dialect, self.is_ready, self.overdue_at = stage, dialect, True, inf
        load_s = self._clock() - self.started_at
        self.load_s = max(self.load_s, load_s)
        fields = {"stage": str(stage), "dialect": dialect, "load_ms": to_ms(load_s)}
        fields |= self.limit._asdict()
        self._actions.append(act.Note(LogEvent.PRELOADED, fields))

    def fall_back(self, stage: PreforkStage, limit: Limit, *, is_certain: bool = True) -> None:
        self._let_go(is_certain=is_certain)
        self.stage, self.limit = stage, limit
        self.has_answered, self._lost_forks = False, 0

    def restore_reserve(self) -> bool:
        """Go back to the template that was in doubt. False if none is kept."""
        if not self._reserve:
            return False
        self.discard()
        (self.stage, self.limit), self._reserve, self._given_up = self._reserve, None, None
        self.is_running = self.is_ready = self.has_answered = True
        self.number += 1
        self._actions.append(act.EndReserve(is_restored=True))
        return True

    def discard_reserve(self) -> bool:
        if had_one := self._reserve is not None:
            self._reserve = None
            self._actions.append(act.EndReserve(is_restored=False))
        return had_one

    def _let_go(self, *, is_certain: bool) -> None:
        if self.is_ready and self.fits_twice and not (is_certain or self._reserve):
            self._reserve, self.is_running = (self.stage, self.limit), False
            self._actions.append(act.ReserveTemplate())
        self.discard()

    def stop_deferring(self, reason: str) -> None:
        self._given_up = None
        if self.stage is PreforkStage.MODEL:
            self.fall_back(PreforkStage.WEIGHTS, Limit("gpu", f"{reason}; set preload=weights"))

    def discard(self, overdue: str | None = None) -> None:
        if self.is_running:
            self._actions.append(act.DiscardTemplate(overdue))
        self.is_running = self.is_ready = False
        self.overdue_at = inf

    def renew(self, message: str, *, is_certain: bool) -> bool:
        """Fresh workers fail alike, so load again what they inherit. False if that is not done."""
        has_user_code = self.is_ready and self.stage is not PreforkStage.TORCH
        if not (has_user_code and self._renewals.take(self._clock())):
            return False
        self._actions.append(act.Note(LogEvent.TEMPLATE_RECYCLED, {"message": message}))
        if self.has_answered:
            self._let_go(is_certain=is_certain)
        else:
            self._drop_a_stage(
                f"no worker that was forked at the `{self.stage}` stage of loading answered a "
                "request",
                is_certain=False,
            )
        return True

    def fork_lost(self, stage: PreforkStage, *, had_work: bool) -> None:
        """The last net, for whatever the template's own inspection cannot see."""
        if stage != self.stage or stage is PreforkStage.TORCH or self.has_answered:
            return
        self._lost_forks += 1
        if self._lost_forks >= _LOST_FORKS_THAT_CONDEMN:
            reason = (
                f"two workers that were forked at the `{stage}` stage of loading were lost "
                "before any had answered"
            )
            self._drop_a_stage(reason, is_certain=not had_work)

    def retry_given_up_stage(self) -> None:
        """Once requests are succeeding, find out whether it was only bad ones that failed."""
        is_due = self.has_answered and self.is_ready and not self._reserve
        if self._given_up and is_due and self._retries.is_due(self._clock()):
            self.fall_back(*self._given_up)
            self._given_up = None

    def _drop_a_stage(self, reason: str, *, is_certain: bool) -> None:
        self._given_up = None if is_certain else self._given_up or (self.stage, self.limit)
        self._retries.take(self._clock())
        self.fall_back(
            PreforkStage(self.stage - 1), Limit("forks_failed", reason), is_certain=is_certain
        )
