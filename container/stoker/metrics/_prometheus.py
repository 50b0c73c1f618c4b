"""The metrics in Prometheus's text format. No I/O."""

from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import accumulate

from prometheus_client import core, generate_latest
from prometheus_client.registry import Collector

from stoker.metrics._tally import BOUNDS_MS, HANDLERS_PREFIX, Histogram, Metric, Series, Value

PROMETHEUS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_SUFFIXES = {"Milliseconds": "_seconds", "Bytes": "_bytes"}
# Each bucket is a series to store, so only 1, 2.5 and 5 of each power of ten are shown.
_SHOWN_STEPS = (0, 4, 7)


def name_of(metric: Metric) -> str:
    unit = "" if metric.name.startswith(HANDLERS_PREFIX) else _SUFFIXES.get(metric.unit, "")
    return f"stoker_{metric.name}{unit}{'_total' if metric.kind == 'counter' else ''}"


def render_prometheus(values: Mapping[Metric, Value], details: Iterable[Series] = ()) -> bytes:
    families: dict[Metric, core.Metric] = {}

    def family(metric: Metric) -> core.Metric:
        if metric not in families:
            name = name_of(metric).removesuffix("_total")
            families[metric] = core.Metric(name, metric.help, metric.kind)
        return families[metric]

    for metric, value in values.items():
        own = family(metric)
        if isinstance(value, Counter):
            for label, total in sorted(value.items()):
                _add(own, Series(metric, {str(metric.label): label}, total))
        else:
            _add(own, Series(metric, {}, value))
    for series in details:
        _add(family(series.metric), series)

    class Families(Collector):
        def collect(self) -> Iterable[core.Metric]:
            return families.values()

    return generate_latest(Families())


def _add(family: core.Metric, series: Series) -> None:
    name, (_, labels, value) = name_of(series.metric), series
    if not isinstance(value, Histogram):
        family.add_sample(name, labels, value)
        return
    totals = list(accumulate(value.counts))
    for index, bound_ms in enumerate(BOUNDS_MS):
        if index % 10 in _SHOWN_STEPS:
            bound = {"le": f"{bound_ms / 1000:g}"}
            family.add_sample(f"{name}_bucket", labels | bound, totals[index])
    family.add_sample(f"{name}_bucket", labels | {"le": "+Inf"}, totals[-1])
    family.add_sample(f"{name}_count", labels, totals[-1])
    family.add_sample(f"{name}_sum", labels, value.sum_ms / 1000)
