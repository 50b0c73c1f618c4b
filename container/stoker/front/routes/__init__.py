"""The routes, with one file for each protocol."""

from stoker.front.routes._app import (
    PROBES,
    assemble,
    create_app,
    inference_routes,
    path_of,
    platform_routes,
)
from stoker.front.routes._invoker import Invoker, StreamBroken
from stoker.front.routes._keys import Guard, api_key_guard, has_key
from stoker.front.routes._monitoring import Metrics
from stoker.front.routes._openai import OPENAI_PATHS
from stoker.front.routes._responses import flask_connection, inference, json_response
from stoker.front.routes._torchserve import customized, describe_model
