"""What SageMaker asks of a multi-model container. No other server has a route that loads code."""

from urllib.parse import parse_qsl

import msgspec
from flask import Blueprint, Response, request

from stoker.common import Failure
from stoker.front.http import Answer, Connection, MalformedRequest
from stoker.front.models import Entry, Registry
from stoker.front.routes._invoker import Invoker
from stoker.front.routes._responses import flask_connection, inference, json_response
from stoker_handler._for_server import TARGET_MODEL

_PAGE_LENGTH = 100
_MOST_NAME_CHARS = 1024


def multi_model_routes(registry: Registry, invoker: Invoker) -> Blueprint:
    routes = Blueprint("multi_model", __name__, url_prefix="/models")

    def without_version(path: str) -> str:
        """A name may have slashes in it, so NAME/VERSION is only the second reading."""
        name, _, version = path.rpartition("/")
        if path in (names := registry.names()) or name not in names:
            return path
        registry.find(name, version)
        return name

    @routes.post("")
    def load() -> Response:
        name, url = _name_and_url()
        flask_connection().prevent_eviction()
        registry.load(name, url)
        pool = registry.find(name)
        status = (
            f'Model "{name}" Version: {pool.model.version} registered with {pool.capacity} '
            "initial workers"
        )
        return json_response(_describe(registry.entry(name)) | {"status": status})

    @routes.get("")
    def list_loaded() -> Response:
        # The token is the last name that was listed, so loads and unloads cannot shift a page.
        try:
            after = bytes.fromhex(request.args.get("next_page_token", "")).decode()
        except ValueError:
            raise Failure("bad_input", "next_page_token is not one that was given out.") from None
        length = max(1, min(request.args.get("limit", _PAGE_LENGTH, type=int), _PAGE_LENGTH))
        rest = [entry for entry in registry.loaded() if entry.name > after]
        page: dict[str, object] = {"models": list(map(_describe, rest[:length]))}
        if len(rest) > length:
            page["nextPageToken"] = rest[length - 1].name.encode().hex()
        return json_response(page)

    @routes.get("/<path:name>")
    def describe(name: str) -> Response:
        return json_response(_describe(registry.entry(without_version(name))))

    @routes.delete("/<path:name>")
    def unload(name: str) -> Response:
        registry.unload(name := without_version(name))
        return json_response({"modelName": name, "status": f'Model "{name}" unregistered'})

    @routes.post("/<path:name>/invoke")
    @inference
    def invoke(connection: Connection, name: str) -> Answer:
        # The platform's name for a model is a hash. This is the one that its users know.
        if target := connection.request.headers.get(TARGET_MODEL.upper()):
            registry.entry(name).log.labels["target_model"] = target[:_MOST_NAME_CHARS]
        return invoker.invoke(connection, registry.find(name))

    return routes


def _describe(entry: Entry) -> dict[str, str]:
    return {"modelName": entry.name, "modelUrl": entry.url}


def _name_and_url() -> tuple[str, str]:
    """From a JSON body, or as TorchServe took them: from a form or the query."""
    try:
        body = flask_connection().request.read()  # Its first 16 KB at least.
        is_json = body.lstrip().startswith(b"{")
        fields = msgspec.json.decode(body) if is_json else dict(parse_qsl(body.decode()))
    except (ValueError, RecursionError, OSError, MalformedRequest):
        fields = {}
    name, url = (fields.get(key, request.args.get(key)) for key in ("model_name", "url"))
    if not (isinstance(name, str) and isinstance(url, str) and name and url):
        raise Failure("bad_input", 'Send {"model_name": NAME, "url": FOLDER}.')
    if not name.isprintable() or len(name) > _MOST_NAME_CHARS or "" in name.split("/"):
        raise Failure("bad_input", "model_name must be printable, and fit in a URL's path.")
    return name, url
