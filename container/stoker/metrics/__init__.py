"""Metrics: one set of definitions, read by Prometheus and by CloudWatch."""

from stoker.metrics._embedded import cloudwatch_documents
from stoker.metrics._prometheus import PROMETHEUS_TYPE, render_prometheus
from stoker.metrics._tally import (
    GROWTH,
    MAX_HANDLER_METRICS,
    REQUESTS,
    Metric,
    Tally,
    Value,
    error_code,
    recycle_reason,
)
