"""Finding a request's route with Flask, and answering for those that have none."""

import os
import traceback
from collections.abc import Callable, Iterable
from typing import cast

from flask import Flask, Response, request
from werkzeug.exceptions import HTTPException, MethodNotAllowed, NotFound

from stoker._logs import Log
from stoker.common import Failure, Settings, health_paths, ping_reply, vertex_predict_path
from stoker.front.http import (
    NO_BODY,
    Answer,
    Connection,
    Environ,
    error_answer,
    json_answer,
    new_request_id,
)
from stoker.front.models import Models, Registry
from stoker.front.routes._endpoints import endpoints_routes
from stoker.front.routes._invoker import Invoker
from stoker.front.routes._monitoring import Metrics, monitoring_routes
from stoker.front.routes._multi_model import multi_model_routes
from stoker.front.routes._open_inference import explain_in_v2, open_inference_routes
from stoker.front.routes._responses import to_response
from stoker.front.routes._runtime_api import runtime_api_routes
from stoker.front.routes._sagemaker import sagemaker_routes
from stoker.front.routes._torchserve import torchserve_routes


def create_app(
    models: Models, invoker: Invoker, metrics: Metrics, settings: Settings, log: Log
) -> Callable[[Connection, Environ], Answer]:
    flask = Flask("stoker", static_folder=None)
    flask.register_blueprint(sagemaker_routes(models, invoker, settings))
    flask.register_blueprint(runtime_api_routes(invoker, log))
    flask.register_blueprint(torchserve_routes(models, invoker))
    flask.register_blueprint(endpoints_routes(invoker))
    flask.register_blueprint(open_inference_routes(models, invoker))
    if isinstance(models, Registry):
        flask.register_blueprint(multi_model_routes(models, invoker))
    flask.register_blueprint(monitoring_routes(models, metrics))
    pings, vertex_path = health_paths(os.environ), vertex_predict_path(os.environ)

    @flask.before_request
    def follow_the_hosts_routes() -> Response | None:
        """A host may choose any path, even one of ours, or the same for both."""
        if request.path == vertex_path and request.method == "POST":
            return to_response(invoker.invoke_from_flask(operation="instances"))
        if request.path in pings and request.method in ("GET", "HEAD"):
            return to_response(json_answer(*ping_reply(*models.health, os.environ)))
        return None

    @flask.errorhandler(Exception)
    def explain(error: Exception) -> Response:
        failure, request_id = _as_failure(error), new_request_id()
        log.emit_failure(failure, request_id=request_id)
        write = explain_in_v2 if f"{request.path}/".startswith("/v2/") else error_answer
        response = to_response(write(failure, request_id))
        if isinstance(error, MethodNotAllowed):
            response.allow.update(error.valid_methods or ())
        return response

    def answer(connection: Connection, environ: Environ) -> Answer:
        environ["stoker.connection"] = connection
        environ["PATH_INFO"] = environ["PATH_INFO"].rstrip("/") or "/"  # As TorchServe does.
        with flask.request_context(environ):
            response = flask.full_dispatch_request()
        if 300 <= response.status_code < 400 and "X-Request-Id" not in response.headers:
            response.make_sequence()  # Flask's own redirects come as iterators.
        if environ["REQUEST_METHOD"] == "HEAD":
            response.close()
            return Answer(response.status_code, list(response.get_wsgi_headers(environ)), NO_BODY)
        del response.headers["Content-Length"]
        body = cast(Iterable[bytes], response.response)
        return Answer(response.status_code, list(response.headers), body)

    return answer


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
