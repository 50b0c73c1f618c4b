"""TorchServe's management API."""

from collections.abc import Mapping
from typing import Any

import msgspec
from flask import Blueprint, Response, request

from stoker.common import Failure
from stoker.front.http import MalformedRequest
from stoker.front.routes import Invoker, customized, describe_model, flask_connection, json_response
from stoker.front.torchserve._catalog import Catalog
from stoker.front.torchserve._version import Version
from stoker.torchserve import Order, Refusal, Tokens

_PAGE_LENGTH = 100
_MOST_WORKERS = 256
_SETTINGS_BY_PARAMETER = {
    "batch_size": "max_batch_size",
    "max_batch_delay": "max_batch_delay_ms",
    "response_timeout": "deadline_s",
    "startup_timeout": "load_timeout_s",
}
_UNDER_WAY = "Processing worker updates..."


def management_routes(
    catalog: Catalog, invoker: Invoker, tokens: Tokens | None, *, has_model_api: bool
) -> Blueprint:
    routes = Blueprint("management", __name__)

    @routes.before_request
    def await_the_startup_models() -> None:
        flask_connection().prevent_eviction()
        if not request.path.startswith("/models"):
            return
        if request.method in ("POST", "DELETE") and not has_model_api:
            message = (
                "Requested method is not allowed, please refer to API document. To register and "
                "unregister models, start the server with --enable-model-api."
            )
            raise Refusal("method_not_allowed", message, kind="MethodNotAllowedException")
        catalog.await_startup()

    @routes.post("/models")
    def register() -> Response:
        asked = _parameters()
        version = catalog.register(_order(asked))
        name, number, workers = version.model.name, version.model.version, version.order.workers
        said = f'Model "{name}" Version: {number} registered with {workers} initial workers'
        if not workers:
            return _said(f"{said}. Use scale workers API to add workers for the model.")
        if str(asked.get("synchronous", "true")).lower() != "true":
            return _said(_UNDER_WAY, 202)
        if failure := version.change.get():
            catalog.unregister(version)
            raise _not_started(version, failure)
        return _said(said)

    @routes.get("/models")
    def list_models() -> Response:
        first = max(0, request.args.get("next_page_token", 0, type=int))
        length = request.args.get("limit", _PAGE_LENGTH, type=int)
        end = first + (length if 0 <= length <= _PAGE_LENGTH else _PAGE_LENGTH)
        names = catalog.names()
        models = [
            {"modelName": name, "modelUrl": catalog.version(name, None).order.url}
            for name in names[first:end]
        ]
        more = {"nextPageToken": str(end)} if end <= len(names) else {}
        return json_response(more | {"models": models})

    @routes.get("/models/<name>")
    @routes.get("/models/<name>/<version>")
    def describe(name: str, version: str | None = None) -> Response:
        if version == "all":
            versions = sorted(catalog.versions(name), key=lambda each: each.model.version)
            return json_response(list(map(description, versions)))
        found = catalog.version(name, version)
        if request.args.get("customized", "").lower() == "true":
            pool = invoker.find(flask_connection(), name, version)
            return customized(description(found), pool, invoker)
        return json_response([description(found)])

    @routes.put("/models/<name>")
    @routes.put("/models/<name>/<version>")
    def scale(name: str, version: str | None = None) -> Response:
        version = version or request.args.get("model_version")
        least = _workers(request.args, "min_worker", 1)
        if (most := _whole(request.args, "max_worker", least)) < least:
            raise Failure("bad_input", "max_worker cannot be less than min_worker.")
        change = catalog.scale(found := one(name, version), least, most)
        if request.args.get("synchronous", "").lower() != "true":
            return _said(_UNDER_WAY, 202)
        if failure := change.get():
            raise _not_started(found, failure)
        said = f"Workers scaled to {least} for model: {name}"
        return _said(f"{said}, version: {version}" if version else said)

    @routes.put("/models/<name>/<version>/set-default")
    def set_default(name: str, version: str) -> Response:
        if version not in (each.model.version for each in catalog.versions(name)):
            message = f"Model version {version[:200]} does not exist for model {name}"
            raise Refusal("not_found", message, kind="ModelVersionNotFoundException")
        catalog.set_default(catalog.version(name, version))
        return _said(f'Default version successfully updated for model "{name}" to "{version}"')

    @routes.delete("/models/<name>")
    @routes.delete("/models/<name>/<version>")
    def unregister(name: str, version: str | None = None) -> Response:
        found, (default, *others) = one(name, version), catalog.versions(name)
        if found is default and others:
            message = f"Cannot remove default version for model {name}"
            raise Refusal("bad_input", message, status=403, kind="InvalidModelVersionException")
        catalog.unregister(found)
        return _said(f'Model "{name}" unregistered')

    def description(version: Version) -> dict[str, Any]:
        namesakes = catalog.versions(version.model.name)
        is_at_startup = any(each.order.is_at_startup for each in namesakes)
        return _description(version) | {"loadedAtStartup": is_at_startup}

    def one(name: str, version: str | None) -> Version:
        if version == "all":
            raise Failure("bad_input", "Only a description can be of all versions. Name one.")
        return catalog.version(name, version)

    @routes.get("/status")
    def status() -> Response:
        return json_response(catalog.status())

    if tokens:

        @routes.route("/token", methods=["GET", "POST", "PUT"])
        def renew() -> Response:
            if (kind := request.args.get("type")) not in ("management", "inference"):
                raise Failure("bad_input", "type must be management or inference.")
            tokens.renew(kind)
            return Response()  # As in TorchServe, only the file has the new key.

    return routes


def _said(sentence: str, status: int = 200) -> Response:
    return json_response({"status": sentence}, status)


def _not_started(version: Version, failure: Failure) -> Failure:
    model = version.model
    said = f"Failed to start workers for model {model.name} version: {model.version}"
    return Failure(failure.code, f"{said}. {failure.message}")


def _description(version: Version) -> dict[str, Any]:
    order = version.order
    return describe_model(version.model, version.settings, version.pool) | {
        "modelUrl": order.url,
        "minWorkers": order.workers,
        "maxWorkers": order.max_workers or order.workers,
        **({"status": version.failure.message} if version.failure else {}),
    }


def _parameters() -> Mapping[str, Any]:
    sent = flask_connection().request
    if not sent.headers.get("CONTENT-TYPE", "").lower().startswith("application/json"):
        return request.args
    try:
        body = sent.read()  # Its first 16 KB at least.
        return {**request.args, **msgspec.json.decode(body or b"{}", type=dict)}
    except (ValueError, RecursionError, OSError, MalformedRequest):
        raise Failure("bad_input", "The body must be a JSON object, with `url`.") from None


def _order(asked: Mapping[str, Any]) -> Order:
    if not asked.get("url"):
        raise Failure("bad_input", "Parameter url is required.")
    if not str(runtime := asked.get("runtime") or "python").lower().startswith("python"):
        raise Failure("bad_input", f"Invalid RuntimeType value: {str(runtime)[:200]}")
    name, handler = (str(asked.get(key) or "") or None for key in ("model_name", "handler"))
    return Order(
        url=str(asked["url"]),
        name=name,
        handler=handler,
        settings={
            setting: (str(number), key)
            for key, setting in _SETTINGS_BY_PARAMETER.items()
            if (number := _whole(asked, key, -1)) >= 0  # To TorchServe, less means unset.
        },
        workers=_workers(asked, "initial_workers", 0) if "initial_workers" in asked else None,
    )


def _workers(asked: Mapping[str, Any], key: str, usual: int) -> int:
    if (workers := _whole(asked, key, usual)) > _MOST_WORKERS:
        raise Failure("bad_input", f"{key} may be at most {_MOST_WORKERS}.")
    return max(0, workers)


def _whole(asked: Mapping[str, Any], key: str, usual: int) -> int:
    try:
        return usual if asked.get(key) in (None, "") else int(str(asked[key]))
    except ValueError:
        raise Failure("bad_input", f"{key} must be a whole number.") from None
