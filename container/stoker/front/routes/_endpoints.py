"""Where the clients of Hugging Face Inference Endpoints send their calls."""

from flask import Blueprint

from stoker.front.http import Answer, Connection
from stoker.front.routes._invoker import Invoker
from stoker.front.routes._responses import inference


def endpoints_routes(invoker: Invoker) -> Blueprint:
    routes = Blueprint("endpoints", __name__)

    @routes.post("/")
    @routes.post("/predict")
    @inference
    def predict(connection: Connection) -> Answer:
        return invoker.invoke(connection)

    return routes
