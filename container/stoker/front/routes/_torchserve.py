"""TorchServe's routes: predictions, explanations, and a read-only description of the model."""

from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import msgspec
import psutil
from flask import Blueprint, Response, request

from stoker.common import MB, Status, WorkerStatus
from stoker.front.http import Answer, Connection
from stoker.front.models import Models, Registry
from stoker.front.routes._invoker import Invoker
from stoker.front.routes._responses import flask_connection, inference, json_response, to_response
from stoker.pool import Pool
from stoker_handler._for_server import Operation

_METHODS = ["GET", "POST", "PUT"]
_SERVING_STATES = ("idle", "busy", "checking")


def torchserve_routes(models: Models, invoker: Invoker) -> Blueprint:
    routes = Blueprint("torchserve", __name__)

    @routes.route("/<any(predictions, explanations):kind>/<name>", methods=_METHODS)
    @routes.route("/<any(predictions, explanations):kind>/<name>/<version>", methods=_METHODS)
    @inference
    def predict(connection: Connection, kind: str, name: str, version: str | None = None) -> Answer:
        operation: Operation = "predict" if kind == "predictions" else "explain"
        return invoker.invoke(connection, invoker.find(connection, name, version), operation)

    @routes.route("/<name>/predict", methods=["POST", "PUT"])
    @routes.route("/<name>/<version>/predict", methods=["POST", "PUT"])
    @inference
    def invoke(connection: Connection, name: str, version: str | None = None) -> Answer:
        return invoker.invoke(connection, invoker.find(connection, name, version))

    if isinstance(models, Registry):  # There, /models is SageMaker's.
        return routes

    routes.add_url_rule("/models/<name>/invoke", view_func=invoke, methods=["POST", "PUT"])

    @routes.get("/models/<name>")
    @routes.get("/models/<name>/<version>")
    def describe(name: str, version: str | None = None) -> Response:
        pool = models.find(name, version)
        status = pool.status()
        description = _description(pool, status)
        is_customized = request.args.get("customized", "").lower() == "true"
        if is_customized and status.model.dialect == "torchserve":
            reply = to_response(invoker.invoke(flask_connection(), pool, "describe"))
            if reply.status_code != 200:
                return reply
            with reply:
                description["customizedMetadata"] = _metadata(b"".join(reply.iter_encoded()))
        return json_response([description])

    return routes


def _description(pool: Pool, status: Status) -> dict[str, Any]:
    """Each figure is the one in force, wherever it was set."""
    settings, queue, workers = pool.settings, status.queue, status.workers
    capacity = pool.capacity
    return {
        "modelName": pool.model.name,
        "modelVersion": pool.model.version,
        "modelUrl": pool.model.folder,
        "runtime": "python",
        "minWorkers": capacity,
        "maxWorkers": capacity,
        "batchSize": max((worker.batch_size for worker in workers), default=1),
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
