"""What SageMaker asks of a container: /ping, /invocations and /execution-parameters."""

import os
from collections.abc import Mapping

from flask import Blueprint, Response

from stoker.common import DECLARATIONS, Settings, is_batch_transform, ping_reply, variable_of
from stoker.front.http import Answer, Connection, json_answer
from stoker.front.models import Models
from stoker.front.routes._invoker import Invoker
from stoker.front.routes._responses import inference, json_response, to_response
from stoker_handler._for_server import DEFAULT_PAYLOAD_MB, MOST_PAYLOAD_MB


def sagemaker_routes(models: Models, invoker: Invoker, settings: Settings) -> Blueprint:
    routes = Blueprint("sagemaker", __name__)

    @routes.route("/ping", methods=["GET", "POST"])
    def ping() -> Response:
        return to_response(json_answer(*ping_reply(*models.health, os.environ)))

    @routes.route("/invocations", methods=["POST", "PUT"])
    @inference
    def invocations(connection: Connection) -> Answer:
        return invoker.invoke(connection)

    @routes.get("/execution-parameters")
    def parameters() -> Response:
        workers = max((pool.capacity for pool in models.pools()), default=1)
        return json_response(execution_parameters(workers, settings, os.environ))

    return routes


def execution_parameters(
    workers: int, settings: Settings, environ: Mapping[str, str]
) -> dict[str, int | str]:
    """What the job has set stands. The rest keeps concurrency times payload within the limit."""
    concurrency = _number(environ, "SAGEMAKER_MAX_CONCURRENT_TRANSFORMS")
    payload_mb = _number(environ, "SAGEMAKER_MAX_PAYLOAD_IN_MB")
    concurrency = concurrency or max(1, min(workers, MOST_PAYLOAD_MB // (payload_mb or 1)))
    if payload_mb is None:
        wanted_mb = _wanted_payload_mb(settings, environ)
        payload_mb = max(1, int(min(wanted_mb, MOST_PAYLOAD_MB / concurrency)))
    is_single = environ.get("SAGEMAKER_BATCH_STRATEGY", "").upper().startswith("SINGLE")
    strategy = {"BatchStrategy": "SINGLE_RECORD" if is_single else "MULTI_RECORD"}
    # The SDK's local mode, which alone writes a capital, knows neither of SageMaker's spellings.
    is_local_mode = environ.get("SAGEMAKER_BATCH") == "True"
    return {
        "MaxConcurrentTransforms": concurrency,
        **({} if is_local_mode else strategy),
        "MaxPayloadInMB": payload_mb,
    }


def _wanted_payload_mb(settings: Settings, environ: Mapping[str, str]) -> float:
    # The setting's default is only a ceiling. Requests that large would make poor batches.
    default_mb = Settings.max_payload_mb
    if is_batch_transform(environ):
        default_mb = DECLARATIONS["max_payload_mb"].in_batch
    if settings.max_payload_mb == default_mb and not environ.get(variable_of("max_payload_mb")):
        return DEFAULT_PAYLOAD_MB
    return settings.max_payload_mb or MOST_PAYLOAD_MB


def _number(environ: Mapping[str, str], name: str) -> int | None:
    text = environ.get(name, "").strip()
    return int(text) if text.isdecimal() else None
