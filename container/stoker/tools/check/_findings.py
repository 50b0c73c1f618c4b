"""What a check concludes, and the terms that it judges by. No I/O."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from stoker.common import Settings, resolve, variables_for
from stoker_aws import LIMITS, Limits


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
        added = variables_for(LIMITS[mode].settings, environ)
        return Terms(mode, added, resolve({}, {**environ, **added}))

    @property
    def limits(self) -> Limits:
        return LIMITS[self.mode]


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
