"""The metrics in Prometheus's text format. No I/O."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import accumulate

from prometheus_client import core, generate_latest
from prometheus_client.registry import Collector

from stoker.metrics._tally import BOUNDS_MS, METRICS, Histogram, Metric, Value

PROMETHEUS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_SUFFIXES = {"Milliseconds": "_seconds", "Bytes": "_bytes"}
# Each bucket is a series to store, so only 1, 2.5 and 5 of each power of ten are shown.
_SHOWN_STEPS = (0, 4, 7)


def name_of(metric: Metric) -> str:
    unit = _SUFFIXES.get(metric.unit, "") if metric in METRICS else ""
    return f"stoker_{metric.name}{unit}{'_total' if metric.kind == 'counter' else ''}"


def render_prometheus(values: Mapping[Metric, Value]) -> bytes:
    class Values(Collector):
        def collect(self) -> Iterator[core.Metric]:
            return (_family(metric, value) for metric, value in values.items())

    return generate_latest(Values())


def _family(metric: Metric, value: Value) -> core.Metric:
    name = name_of(metric)
    if isinstance(value, Histogram):
        totals = list(accumulate(value.counts))
        buckets = [
            (f"{bound_ms / 1000:g}", totals[index])
            for index, bound_ms in enumerate(BOUNDS_MS)
            if index % 10 in _SHOWN_STEPS
        ]
        buckets.append(("+Inf", totals[-1]))
        return core.HistogramMetricFamily(name, metric.help, buckets, value.sum_ms / 1000)
    if isinstance(value, Counter):
        family = core.CounterMetricFamily(name, metric.help, labels=[str(metric.label)])
        for label, total in sorted(value.items()):
            family.add_metric([label], total)
        return family
    kind = core.CounterMetricFamily if metric.kind == "counter" else core.GaugeMetricFamily
    return kind(name, metric.help, value)
