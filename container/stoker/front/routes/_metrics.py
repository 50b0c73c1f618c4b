"""Publishing the metrics: at /metrics when asked, and in the log on a timer."""

import time

import gevent
from flask import Blueprint, Response

from stoker._logs import Log
from stoker.metrics import _embedded
from stoker.metrics._tally import MAX_HANDLER_METRICS, REQUESTS, Metric, Tally, Value
from stoker.pool._pool import Pool


class Metrics:
    def __init__(self, pool: Pool, log: Log) -> None:
        self._log = log
        self._endpoint = pool.settings.endpoint_name
        # The embedded format is JSON. In a text log it would be only noise.
        self._interval_s = None if log.is_text else pool.settings.metrics_interval_s
        self._tally = Tally(pool.status, self._warn_of_overflow)
        self._published: dict[Metric, Value] = {}
        log.observers.append(self._tally.observe)
        if self._interval_s:
            gevent.spawn(self._keep_publishing, self._interval_s)

    def blueprint(self) -> Blueprint:
        blueprint = Blueprint("metrics", __name__)

        @blueprint.get("/metrics")
        def metrics() -> Response:
            from stoker.metrics import _prometheus  # Not at start-up: it may never be needed.

            text = _prometheus.render(self._tally.read())
            return Response(text, content_type=_prometheus.CONTENT_TYPE)

        return blueprint

    def close(self) -> None:
        """A server's last minute is often the one that matters."""
        if self._interval_s and self._tally.read()[REQUESTS] != self._published.get(REQUESTS, 0):
            self._publish()

    def _keep_publishing(self, interval_s: float) -> None:
        while True:
            gevent.sleep(interval_s)
            self._publish()

    def _publish(self) -> None:
        earlier, self._published = self._published, self._tally.read()
        for fields in _embedded.documents(self._published, earlier, self._endpoint, time.time()):
            self._log.emit("info", "metrics", **fields)

    def _warn_of_overflow(self, name: str) -> None:
        message = f"The handler has {MAX_HANDLER_METRICS} metrics already. No new name is kept."
        self._log.emit("warning", "metrics_dropped", message=message, name=name)
