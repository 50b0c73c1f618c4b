"""Flask responses, for the routes that go through Flask."""

from typing import Any

import msgspec
from flask import Response

from stoker.front.http._replies import Answer


def to_response(answer: Answer) -> Response:
    return Response(answer.body, answer.status, answer.headers, direct_passthrough=True)


def json_response(body: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(body), status, content_type="application/json")
