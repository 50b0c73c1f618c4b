"""The one table of routes. Flask runs those that carry no inference."""

import os
import traceback
from collections.abc import Container, Iterable, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from itertools import product
from typing import Any
from urllib.parse import unquote, urlsplit

from flask import Blueprint, Flask, Response, request
from werkzeug.exceptions import HTTPException, MethodNotAllowed, NotFound

from stoker._logs import Log
from stoker.common import Failure, Settings, health_paths, ping_reply, vertex_predict_path
from stoker.front.http import (
    NO_BODY,
    Answer,
    App,
    Connection,
    HttpRequest,
    error_answer,
    json_answer,
)
from stoker.front.models import Models, Registry
from stoker.front.routes._endpoints import endpoints_routes
from stoker.front.routes._invoker import Invoker
from stoker.front.routes._keys import Guard, api_key_guard
from stoker.front.routes._kserve import kserve_routes
from stoker.front.routes._monitoring import Metrics, monitoring_routes
from stoker.front.routes._multi_model import multi_model_routes
from stoker.front.routes._open_inference import explain_in_v2, open_inference_routes
from stoker.front.routes._openai import OPENAI_PATHS, explain_to_openai, openai_routes
from stoker.front.routes._responses import to_response
from stoker.front.routes._runtime_api import runtime_api_routes
from stoker.front.routes._sagemaker import sagemaker_routes
from stoker.front.routes._torchserve import one_model_routes, torchserve_routes
from stoker.front.routes._trace_id import traced_request_id

Request = tuple[str, str]  # A method and a path.
_READS = ("GET", "HEAD")
PROBES = set(product(_READS, ("/v2/health/live", "/v2/health/ready")))


def create_app(
    models: Models, invoker: Invoker, metrics: Metrics, settings: Settings, log: Log
) -> App:
    if isinstance(models, Registry):
        about_models, advice = multi_model_routes(models, invoker), "POST to /models/NAME/invoke."
    else:
        about_models, advice = one_model_routes(models, invoker), "POST to /invocations."
    blueprints = [
        *inference_routes(models, invoker, settings, log),
        about_models,
        monitoring_routes(models, metrics),
    ]
    fixed = platform_routes(models, invoker)
    checks = {(method, path) for method, path in fixed if method != "POST"} | PROBES
    if ("POST", "/ping") not in fixed:
        checks.add(("POST", "/ping"))
    return assemble(blueprints, fixed, api_key_guard(settings.api_key), checks, advice, log)


def inference_routes(
    models: Models, invoker: Invoker, settings: Settings, log: Log
) -> list[Blueprint]:
    return [
        sagemaker_routes(models, invoker, settings),
        runtime_api_routes(invoker, log),
        torchserve_routes(invoker),
        kserve_routes(models, invoker),
        endpoints_routes(invoker),
        openai_routes(models, invoker, settings),
        open_inference_routes(models, invoker),
    ]


def platform_routes(models: Models, invoker: Invoker) -> dict[Request, App]:
    """A platform may choose any path, even one of ours, or the same for pings and predictions."""

    def ping(connection: Connection) -> Answer:
        return json_answer(*ping_reply(*models.health, os.environ))

    routes: dict[Request, App] = dict.fromkeys(product(_READS, health_paths(os.environ)), ping)
    if vertex_path := vertex_predict_path(os.environ):
        routes["POST", vertex_path] = partial(invoker.invoke, operation="instances")
    return routes


def assemble(
    blueprints: Iterable[Blueprint],
    fixed: Mapping[Request, App],
    guard: Guard | None,
    unguarded: Container[Request],
    advice: str,
    log: Log,
) -> App:
    """`fixed` comes before the blueprints. `advice` is for a caller whose path leads nowhere."""
    flask = Flask("stoker", static_folder=None)
    for blueprint in blueprints:
        flask.register_blueprint(blueprint)
    routes = flask.url_map.bind("")

    def explain(error: Exception, connection: Connection, path: str) -> Answer:
        failure = _as_failure(error, path, advice)
        request_id = traced_request_id(connection.request.headers, log)
        log.emit_failure(failure, request_id=request_id)
        is_kserves = f"{path}/".startswith("/v2/") or path.startswith("/v1/models/")
        shape = explain_in_v2 if is_kserves else error_answer
        answer = (explain_to_openai if path in OPENAI_PATHS else shape)(failure, request_id)
        if isinstance(error, MethodNotAllowed):
            answer.headers.append(("Allow", ", ".join(error.valid_methods or ())))
        if failure.status == 401:
            answer.headers.append(("WWW-Authenticate", "Bearer"))
        return answer._replace(failure=failure)

    @flask.errorhandler(Exception)
    def explain_in_flask(error: Exception) -> Response:
        return to_response(explain(error, request.environ["stoker.connection"], request.path))

    def through_flask(connection: Connection, path: str) -> Answer:
        environ = _environ(connection.request, path) | {"stoker.connection": connection}
        with flask.request_context(environ):
            response = flask.full_dispatch_request()
        del response.headers["Content-Length"]
        body, failure = list(response.iter_encoded()), vars(response).get("failure")
        return Answer(response.status_code, list(response.headers), body, failure)

    @lru_cache(maxsize=1024)
    def find_route(method: str, target: str) -> tuple[App, str]:
        path = path_of(target)
        if (method, path) in fixed:
            return fixed[method, path], path
        if method != "OPTIONS":
            with suppress(HTTPException):
                endpoint, arguments = routes.match(path, method)
                route: Any = flask.view_functions[endpoint]
                if hasattr(route, "is_inference"):
                    return partial(route, **arguments), path
        return partial(through_flask, path=path), path

    def answer(connection: Connection) -> Answer:
        route, path = find_route(connection.request.method, connection.request.path)
        try:
            if guard and (connection.request.method, path) not in unguarded:
                guard(connection, path)
            reply = route(connection)
        except Exception as error:
            reply = explain(error, connection, path)
        return _without_body(reply) if connection.request.method == "HEAD" else reply

    return answer


def path_of(target: str) -> str:
    with suppress(ValueError):  # A proxy may send a whole URL.
        target = target if target.startswith("/") else urlsplit(target).path
    # TorchServe ignores slashes at the end, and Flask those at the start. A guard must do so too.
    return "/" + unquote(target).strip("/")


def _without_body(reply: Answer) -> Answer:
    if isinstance(reply.body, list):
        reply.headers.append(("Content-Length", str(sum(map(len, reply.body)))))
    return Answer(reply.status, reply.headers, NO_BODY)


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


def _as_failure(error: Exception, path: str, advice: str) -> Failure:
    match error:
        case Failure():
            return error
        case NotFound():
            return Failure("not_found", f"There is no {path[:200]}. {advice}")
        case MethodNotAllowed():
            allowed = ", ".join(sorted(error.valid_methods or ()))
            return Failure("method_not_allowed", f"{path[:200]} takes {allowed}.")
        case HTTPException(code=int(status)):
            return Failure("bad_input", str(error.description), status=status)
    return Failure("internal_error", "A fault in Stoker.", {"traceback": traceback.format_exc()})
