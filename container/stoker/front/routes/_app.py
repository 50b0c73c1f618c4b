"""The routes. None of them loads code or changes a setting."""

import os
import traceback

from flask import Flask, Response, request
from werkzeug.exceptions import HTTPException, MethodNotAllowed, NotFound

import stoker
from stoker._errors import Failure
from stoker._logs import Log
from stoker.front._invoker import Invoker
from stoker.front.http._replies import error_answer, new_request_id
from stoker.front.routes._execution_parameters import execution_parameters
from stoker.front.routes._metrics import Metrics
from stoker.front.routes._responses import json_response, to_response
from stoker.front.routes._runtime_api import runtime_api
from stoker.front.routes._torchserve import torchserve_routes
from stoker.pool._pool import Pool


def create_app(pool: Pool, invoker: Invoker, metrics: Metrics, log: Log) -> Flask:
    flask = Flask("stoker", static_folder=None)

    @flask.route("/ping", methods=["GET", "POST"])
    def ping() -> Response:
        health = pool.scheduler.health
        body = {
            "status": "Healthy" if health.is_ok else "Unhealthy",  # As TorchServe says it.
            "state": health.state,
            "reason": health.reason,
        }
        return json_response(body, 200 if health.is_ok else 503)

    @flask.get("/status")
    def status() -> Response:
        return json_response({"version": stoker.__version__, "pid": os.getpid(), **pool.status()})

    @flask.post("/invocations")
    def invocations() -> Response:
        return to_response(invoker.invoke(request.environ))

    @flask.get("/execution-parameters")
    def parameters() -> Response:
        workers = pool.scheduler.fleet.capacity
        return json_response(execution_parameters(workers, pool.settings, os.environ))

    flask.register_blueprint(runtime_api(invoker))
    flask.register_blueprint(torchserve_routes(pool, invoker))
    flask.register_blueprint(metrics.blueprint())

    @flask.errorhandler(Exception)
    def explain(error: Exception) -> Response:
        failure, request_id = _as_failure(error), new_request_id()
        log.emit(
            "error" if failure.status >= 500 else "warning",
            "request_failed",
            code=failure.code,
            message=failure.message,
            request_id=request_id,
            status=failure.status,
            **failure.details,
        )
        response = to_response(error_answer(failure, request_id))
        if isinstance(error, MethodNotAllowed):
            response.allow.update(error.valid_methods or ())
        return response

    return flask


def _as_failure(error: Exception) -> Failure:
    match error:
        case Failure():
            return error
        case NotFound():
            return Failure("not_found", f"There is no {request.path[:200]}. POST to /invocations.")
        case MethodNotAllowed():
            allowed = ", ".join(sorted(error.valid_methods or ()))
            return Failure("method_not_allowed", f"{request.path[:200]} takes {allowed}.")
        case HTTPException(code=int(status)):
            return Failure("bad_input", str(error.description), status=status)
    return Failure("internal_error", "A fault in Stoker.", {"traceback": traceback.format_exc()})
