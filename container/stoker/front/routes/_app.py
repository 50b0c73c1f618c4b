"""The one table of routes. Flask runs those that carry no inference."""

import os
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any
from urllib.parse import unquote, urlsplit

from flask import Flask, Response, request
from werkzeug.exceptions import HTTPException, MethodNotAllowed, NotFound

from stoker._logs import Log
from stoker.common import Failure, Settings, health_paths, ping_reply, vertex_predict_path
from stoker.front.http import (
    NO_BODY,
    Answer,
    Connection,
    HttpRequest,
    error_answer,
    json_answer,
    new_request_id,
)
from stoker.front.models import Models, Registry
from stoker.front.routes._endpoints import endpoints_routes
from stoker.front.routes._invoker import Invoker
from stoker.front.routes._keys import api_key_guard
from stoker.front.routes._monitoring import Metrics, monitoring_routes
from stoker.front.routes._multi_model import multi_model_routes
from stoker.front.routes._open_inference import explain_in_v2, open_inference_routes
from stoker.front.routes._responses import to_response
from stoker.front.routes._runtime_api import runtime_api_routes
from stoker.front.routes._sagemaker import sagemaker_routes
from stoker.front.routes._torchserve import torchserve_routes

_PROBES = ("/v2/health/live", "/v2/health/ready")


def create_app(
    models: Models, invoker: Invoker, metrics: Metrics, settings: Settings, log: Log
) -> Callable[[Connection], Answer]:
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
    usual_route = "/models/NAME/invoke" if isinstance(models, Registry) else "/invocations"

    routes, guard = flask.url_map.bind(""), api_key_guard(settings.api_key)

    def explain(error: Exception, path: str) -> Answer:
        failure, request_id = _as_failure(error, path, usual_route), new_request_id()
        log.emit_failure(failure, request_id=request_id)
        answer = (explain_in_v2 if f"{path}/".startswith("/v2/") else error_answer)(
            failure, request_id
        )
        if isinstance(error, MethodNotAllowed):
            answer.headers.append(("Allow", ", ".join(error.valid_methods or ())))
        if failure.status == 401:
            answer.headers.append(("WWW-Authenticate", "Bearer"))
        return answer

    flask.register_error_handler(Exception, lambda error: to_response(explain(error, request.path)))

    @flask.before_request
    def follow_the_platforms_pings() -> Response | None:
        if request.path in pings and request.method in ("GET", "HEAD"):
            return to_response(json_answer(*ping_reply(*models.health, os.environ)))
        return None

    def through_flask(connection: Connection, path: str) -> Answer:
        environ = _environ(connection.request, path) | {"stoker.connection": connection}
        with flask.request_context(environ):
            response = flask.full_dispatch_request()
        if connection.request.method == "HEAD":
            return Answer(response.status_code, list(response.get_wsgi_headers(environ)), NO_BODY)
        del response.headers["Content-Length"]
        return Answer(response.status_code, list(response.headers), list(response.iter_encoded()))

    @lru_cache(maxsize=1024)
    def find_route(method: str, target: str) -> tuple[Callable[[Connection], Answer], str]:
        with suppress(ValueError):  # A proxy may send a whole URL.
            target = target if target.startswith("/") else urlsplit(target).path
        path = unquote(target).rstrip("/") or "/"  # As TorchServe does.
        # A platform may choose any path, even one of ours, or the same for pings and predictions.
        if path == vertex_path and method == "POST":
            return partial(invoker.invoke, operation="instances"), path
        if method != "OPTIONS" and not (method in ("GET", "HEAD") and path in pings):
            with suppress(HTTPException):
                endpoint, arguments = routes.match(path, method)
                route: Any = flask.view_functions[endpoint]
                if hasattr(route, "is_inference"):
                    return partial(route, **arguments), path
        return partial(through_flask, path=path), path

    def is_health_check(method: str, path: str) -> bool:
        if method == "POST":
            return path == "/ping" != vertex_path
        return method in ("GET", "HEAD") and (path in pings or path in _PROBES)

    def answer(connection: Connection) -> Answer:
        route, path = find_route(connection.request.method, connection.request.path)
        try:
            if guard and not is_health_check(connection.request.method, path):
                guard(connection, path)
            reply = route(connection)
        except Exception as error:
            reply = explain(error, path)
        return reply._replace(body=NO_BODY) if connection.request.method == "HEAD" else reply

    return answer


def _environ(sent: HttpRequest, path: str) -> dict[str, Any]:
    """With no body: a route that wants one reads it from the connection."""
    return {
        **{f"HTTP_{name.replace('-', '_')}": value for name, value in sent.headers.items()},
        "REQUEST_METHOD": sent.method,
        "PATH_INFO": path.encode().decode("latin-1"),
        "QUERY_STRING": sent.query,
        "SERVER_NAME": "localhost",
        "SERVER_PORT": "80",
        "wsgi.url_scheme": "http",
    }


def _as_failure(error: Exception, path: str, usual_route: str) -> Failure:
    match error:
        case Failure():
            return error
        case NotFound():
            return Failure("not_found", f"There is no {path[:200]}. POST to {usual_route}.")
        case MethodNotAllowed():
            allowed = ", ".join(sorted(error.valid_methods or ()))
            return Failure("method_not_allowed", f"{path[:200]} takes {allowed}.")
        case HTTPException(code=int(status)):
            return Failure("bad_input", str(error.description), status=status)
    return Failure("internal_error", "A fault in Stoker.", {"traceback": traceback.format_exc()})
