"""TorchServe's routes: predictions, explanations, and a read-only description of the model."""

from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import msgspec
import psutil
from flask import Blueprint, Response, request

from stoker.common import MB, ModelSettings, QueueStatus, Status, WorkerStatus
from stoker.front.http import Answer, Connection
from stoker.front.models import Models
from stoker.front.routes._invoker import Invoker
from stoker.front.routes._responses import flask_connection, inference, json_response, to_response
from stoker.model import Model
from stoker.pool import Pool
from stoker_handler._for_server import Operation

_PREDICTIONS = "/<any(predictions, explanations):kind>/<name>"
_METHODS = ["GET", "POST", "PUT"]
_SERVING_STATES = ("idle", "busy", "checking")


def torchserve_routes(invoker: Invoker) -> Blueprint:
    routes = Blueprint("torchserve", __name__)

    @routes.route(_PREDICTIONS, methods=_METHODS)
    @routes.route(f"{_PREDICTIONS}/<version>", methods=_METHODS)
    @routes.route(f"{_PREDICTIONS}/<version>/<path:rest>", methods=_METHODS)
    @inference
    def predict(
        connection: Connection, kind: str, name: str, version: str | None = None, rest: str = ""
    ) -> Answer:
        operation: Operation = "predict" if kind == "predictions" else "explain"
        connection.request.headers["URL_PATH"] = rest
        return invoker.invoke(connection, invoker.find(connection, name, version), operation)

    @routes.route("/<name>/predict", methods=["POST", "PUT"])
    @routes.route("/<name>/<version>/predict", methods=["POST", "PUT"])
    @inference
    def invoke(connection: Connection, name: str, version: str | None = None) -> Answer:
        return invoker.invoke(connection, invoker.find(connection, name, version))

    return routes


def one_model_routes(models: Models, invoker: Invoker) -> Blueprint:
    routes = Blueprint("one_model", __name__)

    @routes.route("/models/<name>/invoke", methods=["POST", "PUT"])
    @inference
    def invoke(connection: Connection, name: str) -> Answer:
        return invoker.invoke(connection, invoker.find(connection, name))

    @routes.get("/models/<name>")
    @routes.get("/models/<name>/<version>")
    def describe(name: str, version: str | None = None) -> Response:
        pool = models.find(name, version)
        return customized(describe_model(pool.model, pool.settings, pool), pool, invoker)

    return routes


def customized(description: dict[str, Any], pool: Pool, invoker: Invoker) -> Response:
    """With what the handler says of itself, if the caller asks for that."""
    if request.args.get("customized", "").lower() == "true" and pool.model.is_torchserve:
        reply = to_response(invoker.invoke(flask_connection(), pool, "describe"))
        if reply.status_code != 200:
            return reply
        with reply:
            description["customizedMetadata"] = _metadata(b"".join(reply.iter_encoded()))
    return json_response([description])


def describe_model(model: Model, settings: ModelSettings, pool: Pool | None) -> dict[str, Any]:
    """Each figure is the one in force, wherever it was set."""
    status = pool.status() if pool else Status(queue=QueueStatus(max_length=settings.max_queue))
    queue, workers, capacity = status.queue, status.workers, pool.capacity if pool else 0
    return {
        "modelName": model.name,
        "modelVersion": model.version,
        "modelUrl": model.folder,
        "runtime": "python",
        "minWorkers": capacity,
        "maxWorkers": capacity,
        "batchSize": max(
            (worker.batch_size for worker in workers), default=settings.max_batch_size or 1
        ),
        "maxBatchDelay": _whole_if_it_is(settings.max_batch_delay_ms),
        "responseTimeout": _whole_if_it_is(settings.deadline_s),
        "startupTimeout": _whole_if_it_is(settings.load_timeout_s),
        "clientTimeoutInMills": round(settings.deadline_s * 1000),
        "loadedAtStartup": True,
        "deviceType": "gpu" if any(worker.gpus for worker in workers) else "cpu",
        "workers": [_describe_worker(worker) for worker in workers],
        "jobQueueStatus": {
            "remainingCapacity": max(0, queue.max_length - queue.length),
            "pendingRequests": queue.length,
        },
    }


def _describe_worker(worker: WorkerStatus) -> dict[str, Any]:
    started_at = None
    if worker.pid:
        with suppress(psutil.Error):
            started_at = datetime.fromtimestamp(psutil.Process(worker.pid).create_time(), UTC)
    return {
        "id": str(worker.id),
        "startTime": started_at,
        # TorchServe has only these two words. `state` says which kind of unready a worker is.
        "status": "READY" if worker.state in _SERVING_STATES else "UNLOADING",
        "state": worker.state,
        "memoryUsage": round((worker.memory or {}).get("host_mb", 0) * MB),
        "pid": worker.pid,
        "gpu": bool(worker.gpus),
    }


def _metadata(body: bytes) -> Any:
    try:
        return msgspec.json.decode(body)
    except ValueError:
        return body.decode(errors="replace")


def _whole_if_it_is(number: float) -> float:
    """Typed clients of TorchServe read these as integers."""
    return int(number) if number == int(number) else number
