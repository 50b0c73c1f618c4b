"""The routes, with one file for each protocol."""

from stoker.front.routes._app import create_app
from stoker.front.routes._invoker import Invoker, StreamBroken
from stoker.front.routes._monitoring import Metrics
