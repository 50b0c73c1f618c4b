"""The metrics in CloudWatch's embedded metric format, as the fields of log events. No I/O."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import accumulate
from math import ceil
from typing import Any

from stoker.metrics._tally import BOUNDS_MS, MODEL, Histogram, Metric, Value

NAMESPACE = "Stoker"
DIMENSION = "endpoint"
# The most that the format takes for one metric.
_MAX_VALUES = 100
# From a bucket's upper bound to its middle.
_TO_MIDDLE = 10**-0.05


def cloudwatch_documents(
    values: Mapping[Metric, Value], earlier: Mapping[Metric, Value], endpoint: str, now_s: float
) -> Iterator[dict[str, Any]]:
    """What has happened since `earlier`: the totals, and then one for each label's value."""

    def document(numbers: Mapping[Metric, Any], **labels: str) -> dict[str, Any]:
        dimensions = {DIMENSION: endpoint, **labels}
        directive = {
            "Namespace": NAMESPACE,
            "Dimensions": [list(dimensions)],
            "Metrics": [{"Name": metric.name, "Unit": metric.unit} for metric in numbers],
        }
        return {
            **dimensions,
            **{metric.name: number for metric, number in numbers.items()},
            "_aws": {"Timestamp": int(now_s * 1000), "CloudWatchMetrics": [directive]},
        }

    totals: dict[Metric, Any] = {}
    labelled = []
    for metric, value in values.items():
        before: Any = earlier.get(metric)
        if isinstance(value, Histogram):
            if spread := _spread(value, before or Histogram()):
                totals[metric] = spread
        elif isinstance(value, Counter) and metric.label == MODEL:
            news = value - (before or Counter())
            labelled += [document({metric: n}) | {MODEL: name} for name, n in news.items()]
        elif isinstance(value, Counter):
            news = value - (before or Counter())
            totals[metric] = news.total()
            labelled += [document({metric: n}, **{str(metric.label): k}) for k, n in news.items()]
        else:
            totals[metric] = value - (before or 0) if metric.kind == "counter" else value
    yield document(totals)
    yield from labelled


def _spread(histogram: Histogram, earlier: Histogram) -> list[float]:
    """Evenly spaced quantiles of the new values, from which CloudWatch can take percentiles."""
    totals = list(accumulate(a - b for a, b in zip(histogram.counts, earlier.counts, strict=True)))
    size = min(totals[-1], _MAX_VALUES)
    ranks = (ceil(totals[-1] * (index + 1) / size) for index in range(size))
    buckets = (min(bisect_left(totals, rank), len(BOUNDS_MS) - 1) for rank in ranks)
    return [float(f"{BOUNDS_MS[bucket] * _TO_MIDDLE:.3g}") for bucket in buckets]
