"""One model of a store, for as long as it takes up memory."""

import time
from dataclasses import dataclass, field
from pathlib import Path

import gevent

from stoker._logs import LabelledLog
from stoker.common import Settings, Status, StoredModelStatus
from stoker.front.models._admission import Need
from stoker.ipc.parent import AsyncResult
from stoker.model import Model
from stoker.pool import Placement, Pool


@dataclass(eq=False)
class Entry:
    name: str
    url: str
    path: Path
    log: LabelledLog
    is_on_demand: bool  # A call loaded it, so it is ours to evict. The others are the platform's.
    prepared: tuple[Model, Settings] | None = None  # If its files outlast it.
    state: str = "loading"  # Then `loaded`, and then `unloading`.
    unloaded_because: str = "shutdown"
    pool: Pool | None = None
    placements: list[Placement] = field(default_factory=list)
    promised: Need | None = None  # While it loads.
    used_at: float = field(default_factory=time.monotonic)
    waiters: int = 0
    loaded: AsyncResult = field(default_factory=AsyncResult)  # Gives None, or the load's Failure.
    life: gevent.Greenlet = field(init=False)

    def status(self, pools: Status | None) -> StoredModelStatus:
        serving = pools if self.state == "loaded" else None
        return StoredModelStatus(
            name=self.name,
            url=self.url,
            state=serving.state if serving else self.state,
            reason=serving.reason if serving else "",
            dialect=pools.model.dialect if pools else None,
            stage=pools.template.stage if pools else None,
            idle_s=round(time.monotonic() - self.used_at, 1),
        )
