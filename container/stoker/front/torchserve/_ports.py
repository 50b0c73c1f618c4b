"""What each port answers: its routes, its token, and TorchServe's errors and headers."""

import os
import re
import socket
from collections.abc import Callable
from functools import lru_cache
from typing import Any
from urllib.parse import parse_qs

import gevent
from flask import Blueprint, Response, request
from gevent.local import local

from stoker._logs import Log
from stoker.common import Failure, Settings, health_paths, vertex_predict_path
from stoker.front.http import BACKLOG, Answer, App, Connection, Uploads, json_answer
from stoker.front.models import Models
from stoker.front.routes import (
    OPENAI_PATHS,
    PROBES,
    Guard,
    Invoker,
    Metrics,
    api_key_guard,
    assemble,
    has_key,
    inference,
    inference_routes,
    path_of,
    platform_routes,
)
from stoker.front.torchserve._catalog import Catalog
from stoker.front.torchserve._errors import reworded
from stoker.front.torchserve._management import management_routes
from stoker.front.torchserve._metrics import TorchServeMetrics
from stoker.machine import Machine
from stoker.metrics import PROMETHEUS_TYPE
from stoker.pool import HealthState, Invocation, Pool
from stoker.torchserve import Plan, Port, Refusal, Tokens
from stoker_handler._for_server import Operation

_PATHS_BY_ROLE = {
    "management": r"/(models(?!/[^/]+/invoke$)|workflows|token|status)(/.*)?",
    "metrics": "/metrics",
}
_OWN_PREDICTIONS = ("/predictions/", "/v1/models/", "/invocations")
_POLL_S = 0.05


def serve_ports(
    plan: Plan,
    catalog: Models,
    metrics: Metrics,
    machine: Machine,
    settings: Settings,
    log: Log,
    accept: Callable[[socket.socket, App], None],
) -> App:
    """Returns the inference routes with Stoker's own errors, for gRPC."""
    assert isinstance(catalog, Catalog)
    counts = TorchServeMetrics()
    log.observers.append(counts.observe)
    invoker = _CountingInvoker(catalog, machine, settings, counts)
    tokens = Tokens(plan) if plan.has_tokens else None
    has_model_api = plan.properties.is_on("enable_model_api")
    management = management_routes(catalog, invoker, tokens, has_model_api=has_model_api)
    apps = {
        "inference": _inference_app(plan, catalog, invoker, tokens, settings, log),
        "management": assemble(
            [management, _refusals()],
            {},
            _guard("management", tokens, settings),
            (),
            "This port is for /models.",
            log,
        ),
        "metrics": assemble(
            [_metrics_routes(catalog, metrics, counts)],
            {},
            api_key_guard(settings.api_key),
            (),
            "This port is for /metrics.",
            log,
        ),
    }

    def open_port(port: Port) -> None:
        while port.is_kserves and not catalog.health.is_ok:
            gevent.sleep(_POLL_S)
        listener = socket.socket(fileno=port.listener.detach())  # Now that gevent has patched it.
        listener.listen(BACKLOG)
        accept(listener, _port_app(port, apps, plan, counts))

    for port in plan.ports:
        gevent.spawn(open_port, port)
    return apps["inference"]


def _port_app(port: Port, apps: dict[str, App], plan: Plan, counts: TorchServeMetrics) -> App:
    cors = [
        (f"Access-Control-Allow-{what.title()}", text)
        for what in ("origin", "methods", "headers")
        if (text := plan.properties.get(f"cors_allowed_{what}"))
    ]

    @lru_cache(maxsize=1024)
    def find_app(target: str) -> tuple[App, bool]:
        path = path_of(target)
        roles = [role for role, paths in _PATHS_BY_ROLE.items() if re.fullmatch(paths, path)]
        role = next(role for role in (*roles, *apps) if role in port.roles)
        return apps[role], port.is_kserves or path.startswith("/v2/") or path in OPENAI_PATHS

    def answer(connection: Connection) -> Answer:
        sent = connection.request
        if cors and sent.method == "OPTIONS" and "ACCESS-CONTROL-REQUEST-METHOD" in sent.headers:
            return Answer(200, cors, [])  # A browser asks first, and with no token.
        app, has_own_errors = find_app(sent.path)
        reply = app(connection)
        if reply.failure and not (has_own_errors and reply.failure.code != "unauthorized"):
            reply = reworded(reply, reply.failure)
        if cors:
            own = {name.lower() for name, _ in reply.headers}
            reply.headers.extend(header for header in cors if header[0].lower() not in own)
        counts.count_reply(reply.status)
        return reply

    return answer


def _guard(role: str, tokens: Tokens | None, settings: Settings) -> Guard | None:
    if not tokens:
        return api_key_guard(settings.api_key)

    def guard(connection: Connection, path: str) -> None:
        kind = "API" if (role, path) == ("management", "/token") else role
        if not has_key(connection, filter(None, [*tokens.valid(kind), settings.api_key])):
            message = f"This needs the {kind} key of key_file.json, as `Authorization: Bearer KEY`."
            raise Failure("unauthorized", message)

    return guard


def _inference_app(
    plan: Plan,
    catalog: Catalog,
    invoker: Invoker,
    tokens: Tokens | None,
    settings: Settings,
    log: Log,
) -> App:
    def ping(connection: Connection) -> Answer:
        """It is often a liveness probe, so a load does not fail it. Calls wait for that load."""
        status = {HealthState.DEAD: 500, HealthState.DRAINING: 503}.get(catalog.health.state, 200)
        return json_answer(status, {"status": "Healthy" if status == 200 else "Unhealthy"})

    routes = Blueprint("torchserve_only", __name__)

    @routes.route("/models/<name>/invoke", methods=["POST", "PUT"])
    @inference
    def invoke(connection: Connection, name: str) -> Answer:
        return invoker.invoke(connection, invoker.find(connection, name))

    pings = {(method, "/ping"): ping for method in ("GET", "HEAD", "POST")} | {("GET", "/"): ping}
    fixed = platform_routes(catalog, invoker)
    vertex_path = vertex_predict_path(os.environ) or ""
    if vertex_path.startswith(_OWN_PREDICTIONS) and not plan.trusted_url:
        del fixed["POST", vertex_path]  # TorchServe gave that route's handler the whole body.
    unguarded = (
        PROBES
        if tokens
        else PROBES | pings.keys() | {("GET", path) for path in health_paths(os.environ)}
    )
    if os.environ.get("AIP_HEALTH_ROUTE") != "/ping":  # To Vertex AI it means readiness.
        fixed |= pings
    blueprints = [*inference_routes(catalog, invoker, settings, log), routes, _refusals()]
    guard, advice = _guard("inference", tokens, settings), "POST to /predictions/NAME."
    return assemble(blueprints, fixed, guard, unguarded, advice, log)


def _metrics_routes(catalog: Catalog, metrics: Metrics, counts: TorchServeMetrics) -> Blueprint:
    routes = Blueprint("metrics", __name__)

    @routes.get("/metrics")
    def prometheus() -> Response:
        wanted = request.args.getlist("name[]")
        ours = b"" if wanted else metrics.for_prometheus()
        theirs = counts.render(catalog.status(), wanted).encode()
        return Response(theirs + ours, content_type=PROMETHEUS_TYPE)

    return routes


def _refusals() -> Blueprint:
    routes = Blueprint("left_out", __name__)

    @routes.before_app_request
    def refuse_by_name() -> None:
        first = request.path.split("/")[1]
        if first in ("workflows", "wfpredict"):
            missing = "workflows"
        elif first == "api-description" or request.method == "OPTIONS":
            missing = "OpenAPI description"
        elif request.path.startswith("/v2/repository/"):
            missing = "model repository API. Use TorchServe's management API"
        else:
            return
        kind = "UnsupportedOperationException"
        raise Refusal("not_found", f"Stoker has no {missing}.", status=501, kind=kind)

    return routes


class _CountingInvoker(Invoker):
    """TorchServe's metrics tell a call that named a version from one that took the default."""

    def __init__(
        self, catalog: Catalog, machine: Machine, settings: Settings, counts: TorchServeMetrics
    ) -> None:
        super().__init__(catalog, machine, settings)
        self._counts, self._callers = counts, local()

    def find(self, connection: Connection, name: str | None, version: str | None = None) -> Pool:
        if not name and (query := connection.request.query):
            name = parse_qs(query).get("model_name", [""])[0]
        self._callers.version = version
        return super().find(connection, name, version)

    def invoke(
        self,
        connection: Connection,
        pool: Pool | None = None,
        operation: Operation = "invoke",
        *,
        prepare: Callable[[Invocation, Uploads], None] | None = None,
        **more: Any,
    ) -> Answer:
        found = pool or self.find(connection, None)

        def count(invocation: Invocation, uploads: Uploads) -> None:
            if operation != "describe":
                self._counts.count_call(
                    invocation.id, found.model.name, getattr(self._callers, "version", None)
                )
            if prepare:
                prepare(invocation, uploads)

        return super().invoke(connection, found, operation, prepare=count, **more)
