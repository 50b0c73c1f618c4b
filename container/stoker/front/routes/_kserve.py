"""KServe's first protocol, and the routes that KServe adds to the second."""

from flask import Blueprint, Response

from stoker.common import Failure
from stoker.front.http import Answer, Connection
from stoker.front.models import Models
from stoker.front.routes._invoker import Invoker
from stoker.front.routes._open_inference import explain_in_v2
from stoker.front.routes._openai import describe_to_openai
from stoker.front.routes._responses import inference, json_response
from stoker_handler._for_server import Operation


def kserve_routes(models: Models, invoker: Invoker) -> Blueprint:
    routes = Blueprint("kserve", __name__)

    @routes.get("/v1/models/<name>")
    def ready(name: str) -> Response:
        is_ready = models.health_of(name).is_ok
        about = {"name": name, "ready": is_ready}
        return json_response(about | describe_to_openai(name), 200 if is_ready else 503)

    @routes.get("/v2/models")
    def names() -> Response:
        return json_response({"models": models.names()})

    @routes.post("/v1/models/<name>:<any(predict, explain):verb>")
    @routes.post("/v2/models/<name>/<any(explain):verb>")
    @inference
    def predict(connection: Connection, name: str, verb: str) -> Answer:
        pool = invoker.find(connection, name)
        operation: Operation = "explain" if verb == "explain" else "predict"
        if not pool.model.is_torchserve:  # Whose envelope, or handler, reads `instances` itself.
            if verb == "explain":
                raise Failure("not_found", "Only a TorchServe handler gives explanations.")
            operation = "instances"
        return invoker.invoke(connection, pool, operation, explain=_explain)

    return routes


def _explain(failure: Failure, request_id: str) -> Answer:
    return explain_in_v2(failure, request_id)._replace(failure=failure)
