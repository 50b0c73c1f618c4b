"""Where the clients of Hugging Face Inference Endpoints send their calls."""

from flask import Blueprint, Response

from stoker.front.routes._invoker import Invoker
from stoker.front.routes._responses import to_response


def endpoints_routes(invoker: Invoker) -> Blueprint:
    routes = Blueprint("endpoints", __name__)

    @routes.post("/")
    @routes.post("/predict")
    def predict() -> Response:
        return to_response(invoker.invoke_from_flask())

    return routes
