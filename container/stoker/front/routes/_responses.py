"""Between Flask and the front's own connections and answers."""

from collections.abc import Callable
from typing import Any

from flask import Response, request

from stoker.front.http import Answer, Connection, json_answer


def inference(route: Callable[..., Answer]) -> Any:
    """Mark a route that is called straight from its connection, which is its first argument.

    Flask's request and response would cost more than all the rest of a small call.
    """
    vars(route)["is_inference"] = True
    return route


def to_response(answer: Answer) -> Response:
    response = Response(answer.body, answer.status, answer.headers)
    vars(response)["failure"] = answer.failure
    return response


def json_response(value: object, status: int = 200) -> Response:
    return to_response(json_answer(status, value))


def flask_connection() -> Connection:
    connection: Connection = request.environ["stoker.connection"]
    return connection
