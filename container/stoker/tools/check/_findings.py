"""What a check concludes, and the terms that it judges by. No I/O."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from stoker._settings import DECLARATIONS, Settings, resolve, variable_of
from stoker_aws._deployment import LIMITS, SERVERLESS, Limits

_START_WINDOW_S, _SERVERLESS_START_WINDOW_S = 480, 180


class Verdict(StrEnum):
    OK = "ok"
    SKIPPED = "skipped"
    WARNING = "warning"  # Callers get right answers, but at a cost or with little to spare.
    PROBLEM = "problem"


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    summary: str
    remedy: str | None = None
    settings: Mapping[str, object] = field(default_factory=dict)  # Those that it recommends.
    figures: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class Terms:
    """A kind of endpoint, and the settings that the model would have there."""

    mode: str
    environ: Mapping[str, str]
    settings: Settings

    @staticmethod
    def of(mode: str, environ: Mapping[str, str]) -> "Terms":
        """As `stoker deploy` would set it up, except where a variable says otherwise."""
        limits = LIMITS[mode]
        usual = {
            "deadline_s": limits.deadline_s,
            "max_payload_mb": limits.payload_mb,
            "overload": limits.overload,
            **({"device": "cpu"} if mode == SERVERLESS else {}),
        }
        added = {
            variable_of(name): str(value)
            for name, value in usual.items()
            if not any(map(environ.get, (variable_of(name), *DECLARATIONS[name].inherits)))
        }
        return Terms(mode, added, resolve({}, {**environ, **added}))

    @property
    def limits(self) -> Limits:
        return LIMITS[self.mode]

    @property
    def start_window_s(self) -> int:
        return _SERVERLESS_START_WINDOW_S if self.mode == SERVERLESS else _START_WINDOW_S


def duration(duration_s: float) -> str:
    if duration_s >= 1:
        return f"{duration_s:.1f} s"
    return f"{duration_s * 1000:.{1 if duration_s < 0.01 else 0}f} ms"


def size(size_bytes: float) -> str:
    for unit, unit_bytes in (("MB", 2**20), ("KB", 2**10)):
        if size_bytes >= unit_bytes:
            count = size_bytes / unit_bytes
            return f"{count:,.{1 if count < 100 else 0}f} {unit}"
    return f"{size_bytes:.0f} bytes"
