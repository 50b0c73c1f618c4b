"""What GET /status gives. The defaults describe a server that has no front yet."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct

import stoker
from stoker.common._platforms import is_on_runpod


class ModelStatus(Struct, frozen=True):
    name: str | None = None
    folder: str | None = None
    dialect: str | None = None


class TemplateStatus(Struct, frozen=True):
    pid: int | None = None
    stage: str | None = None
    reason: str | None = None


class WorkerStatus(Struct, frozen=True):
    id: int
    pid: int | None
    state: str
    state_s: float
    device: str
    gpus: tuple[str, ...]
    requests: int
    batch_size: int
    memory: dict[str, float] | None
    resources: dict[str, int] = {}
    model: str | None = None  # In multi-model mode.
    concurrency: int = 1


class StandbyStatus(Struct, frozen=True):
    id: int  # It keeps this as a worker.
    pid: int | None
    state: str
    gpus: tuple[str, ...]


class QueueStatus(Struct, frozen=True):
    length: int = 0
    size_mb: float = 0
    max_length: int = 0
    active: int = 0  # The requests that wait, and those that run.


class SessionsStatus(Struct, frozen=True):
    open: int = 0
    in_memory: int = 0
    on_disk: int = 0  # One may be in both places.
    lost: int = 0  # Since the model was loaded.
    disk_mb: float = 0


class GpuStatus(Struct, frozen=True):
    uuid: str
    name: str
    driver: str | None
    total_mb: float | None
    used_mb: float | None
    utilization_percent: int | None
    lost: str | None
    age_s: float


class StoredModelStatus(Struct, frozen=True):
    name: str
    url: str
    state: str
    reason: str
    dialect: str | None
    stage: str | None
    idle_s: float


class Status(Struct, frozen=True):
    version: str = stoker.__version__
    pid: int | None = None
    state: str = "starting"
    reason: str = "The model and its requirements are being fetched."
    model: ModelStatus = ModelStatus()
    template: TemplateStatus = TemplateStatus()
    workers: tuple[WorkerStatus, ...] = ()
    standbys: tuple[StandbyStatus, ...] = ()
    queue: QueueStatus = QueueStatus()
    sessions: SessionsStatus = SessionsStatus()
    gpus: tuple[GpuStatus, ...] = ()
    events: tuple[dict[str, Any], ...] = ()
    models: tuple[StoredModelStatus, ...] | None = None  # In multi-model mode.


def ping_reply(state: str, reason: str, environ: Mapping[str, str]) -> tuple[int, dict[str, str]]:
    """The status and body of /ping. The body's `status` is worded as TorchServe's is."""
    is_ok = state in ("serving", "recovering")
    body = {"status": "Healthy" if is_ok else "Unhealthy", "state": state, "reason": reason}
    if state == "starting" and is_on_runpod(environ):
        return 204, body
    return 200 if is_ok else 503, body
