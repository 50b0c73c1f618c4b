"""/status and /metrics, and the same metrics in the log on a timer."""

import time

import gevent
from flask import Blueprint, Response

from stoker._logs import Log
from stoker.common import LogEvent, ServerSettings
from stoker.front.models import Models
from stoker.front.routes._responses import json_response
from stoker.metrics import (
    MAX_HANDLER_METRICS,
    PROMETHEUS_TYPE,
    REQUESTS,
    Metric,
    Tally,
    Value,
    cloudwatch_documents,
    render_prometheus,
)


def monitoring_routes(models: Models, metrics: "Metrics") -> Blueprint:
    routes = Blueprint("monitoring", __name__)

    @routes.get("/status")
    def status() -> Response:
        return json_response(models.status())

    @routes.get("/metrics")
    def prometheus() -> Response:
        return Response(metrics.for_prometheus(), content_type=PROMETHEUS_TYPE)

    return routes


class Metrics:
    def __init__(self, models: Models, settings: ServerSettings, log: Log) -> None:
        self._log = log
        self._endpoint = settings.endpoint_name
        # The embedded format is JSON. In a text log it would be only noise.
        self._interval_s = None if log.is_text else settings.metrics_interval_s
        self.tally = Tally(models.status, self._warn_of_overflow)
        self._published: dict[Metric, Value] = {}
        log.observers.append(self.tally.observe)
        if self._interval_s:
            gevent.spawn(self._keep_publishing, self._interval_s)

    def for_prometheus(self) -> bytes:
        return render_prometheus(self.tally.read(), self.tally.details())

    def close(self) -> None:
        """A server's last minute is often the one that matters."""
        if self._interval_s and self.tally.read()[REQUESTS] != self._published.get(REQUESTS, 0):
            self._publish()

    def _keep_publishing(self, interval_s: float) -> None:
        while True:
            gevent.sleep(interval_s)
            self._publish()

    def _publish(self) -> None:
        earlier, self._published = self._published, self.tally.read()
        for fields in cloudwatch_documents(self._published, earlier, self._endpoint, time.time()):
            self._log.emit(LogEvent.METRICS, **fields)

    def _warn_of_overflow(self, name: str) -> None:
        message = f"The handler has {MAX_HANDLER_METRICS} metrics already. No new name is kept."
        self._log.emit(LogEvent.METRICS_DROPPED, message=message, name=name)
