"""Finding a request's route with Flask, and answering for those that have none."""

import traceback
from collections.abc import Callable, Iterable
from typing import cast

from flask import Flask, Response, request
from werkzeug.exceptions import HTTPException, MethodNotAllowed, NotFound

from stoker._logs import Log
from stoker.common import Failure, Settings
from stoker.front.http import NO_BODY, Answer, Connection, Environ, error_answer, new_request_id
from stoker.front.routes._endpoints import endpoints_routes
from stoker.front.routes._invoker import Invoker
from stoker.front.routes._monitoring import Metrics, monitoring_routes
from stoker.front.routes._responses import to_response
from stoker.front.routes._runtime_api import runtime_api_routes
from stoker.front.routes._sagemaker import sagemaker_routes
from stoker.front.routes._torchserve import torchserve_routes
from stoker.pool import Pool


def create_app(
    pool: Pool, invoker: Invoker, metrics: Metrics, settings: Settings, log: Log
) -> Callable[[Connection, Environ], Answer]:
    flask = Flask("stoker", static_folder=None)
    flask.register_blueprint(sagemaker_routes(pool, invoker, settings))
    flask.register_blueprint(runtime_api_routes(invoker))
    flask.register_blueprint(torchserve_routes(pool, invoker))
    flask.register_blueprint(endpoints_routes(invoker))
    flask.register_blueprint(monitoring_routes(pool, metrics))

    @flask.errorhandler(Exception)
    def explain(error: Exception) -> Response:
        failure, request_id = _as_failure(error), new_request_id()
        log.emit_failure(failure, request_id=request_id)
        response = to_response(error_answer(failure, request_id))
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
