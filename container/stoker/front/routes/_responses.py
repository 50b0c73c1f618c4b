"""Between Flask and the front's own connections and answers."""

from flask import Response, request

from stoker.front.http import Answer, Connection, json_answer


def to_response(answer: Answer) -> Response:
    return Response(answer.body, answer.status, answer.headers)


def json_response(value: object, status: int = 200) -> Response:
    return to_response(json_answer(status, value))


def flask_connection() -> Connection:
    connection: Connection = request.environ["stoker.connection"]
    return connection
