"""Connections, uploads and replies. Nothing here knows what a route means."""

from stoker.front.http._connection import Connection
from stoker.front.http._connections import BACKLOG, AbortReply, App, Connections
from stoker.front.http._replies import (
    NO_BODY,
    Answer,
    encode_reply,
    error_answer,
    json_answer,
    new_request_id,
)
from stoker.front.http._requests import HttpRequest, MalformedRequest
from stoker.front.http._uploads import Uploads
