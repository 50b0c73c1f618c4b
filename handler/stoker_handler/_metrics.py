"""`context.metrics`, with the members that it has under TorchServe and Multi Model Server."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

_Record = Callable[[str, float, str, bool], None]


@dataclass
class Metric:
    _record: _Record
    metric_name: str
    unit: str
    dimension_names: list[str]
    metric_type: Any

    def add_or_update(self, value: float, dimension_values: Any = (), request_id: str = "") -> None:
        with suppress(TypeError, ValueError):  # A value that is no number never failed a request.
            is_counter = _name_of(self.metric_type) == "counter"
            self._record(self.metric_name, float(value), self.unit, is_counter)

    def emit_metrics(self, request_id: str, value: float, dimension_string: str) -> None:
        self.add_or_update(value)

    def update(self, value: float, request_id: str = "", dimensions: Any = ()) -> None:
        self.add_or_update(value)


class Metrics:
    """Dimensions are accepted and dropped."""

    config_file_path = None

    def __init__(self, context: Any, record: _Record) -> None:
        self._context = context
        self._record = record
        self.cache: dict[Any, dict[str, Metric]] = {}
        self.store: list[Metric] = []  # Stays empty: each value is sent at once.

    @property
    def model_name(self) -> str:
        return str(self._context.model_name)

    @property
    def request_ids(self) -> Any:
        return self._context.request_ids

    def set_request_ids(self, request_ids: Any) -> None:
        """No metric carries a request's id."""

    def initialize_cache(self) -> None:
        """There is no metrics.yaml to read."""

    def cache_keys(self) -> list[str]:
        return [f"{_name_of(kind)}:{name}" for kind in self.cache for name in self.cache[kind]]

    def add_metric(
        self,
        name: str,
        value: float,
        unit: str | None = None,
        idx: Any = None,
        dimensions: Any = (),
        metric_type: Any = "counter",
    ) -> None:
        if not isinstance(unit, str):  # Multi Model Server has these two the other way round.
            unit = idx if isinstance(idx, str) else ""
        self.add_metric_to_cache(name, unit, (), metric_type).add_or_update(value)

    def add_counter(self, name: str, value: float, idx: Any = None, dimensions: Any = ()) -> None:
        self.add_metric(name, value, "count")

    def add_error(self, name: str, value: float | str, dimensions: Any = ()) -> None:
        self.add_metric(name, 1 if isinstance(value, str) else value, "")

    def add_percent(
        self,
        name: str,
        value: float,
        idx: Any = None,
        dimensions: Any = (),
        metric_type: Any = "gauge",
    ) -> None:
        self.add_metric(name, value, "percent", metric_type=metric_type)

    def add_time(
        self,
        name: str,
        value: float,
        idx: Any = None,
        unit: str = "ms",
        dimensions: Any = (),
        metric_type: Any = "gauge",
    ) -> None:
        self.add_metric(name, value, unit, metric_type=metric_type)

    def add_size(
        self,
        name: str,
        value: float,
        idx: Any = None,
        unit: str = "MB",
        dimensions: Any = (),
        metric_type: Any = "gauge",
    ) -> None:
        self.add_metric(name, value, unit, metric_type=metric_type)

    def add_metric_to_cache(
        self, metric_name: str, unit: str, dimension_names: Any = (), metric_type: Any = "counter"
    ) -> Metric:
        metric = Metric(self._record, metric_name, unit, list(dimension_names or ()), metric_type)
        self.cache.setdefault(metric_type, {})[metric_name] = metric
        return metric

    def get_metric(self, metric_name: str, metric_type: Any = "counter") -> Metric:
        """A metric that TorchServe's metrics.yaml would have declared is made on first use."""
        for kind, metrics in self.cache.items():
            if _name_of(kind) == _name_of(metric_type) and metric_name in metrics:
                return metrics[metric_name]
        return self.add_metric_to_cache(metric_name, "", (), metric_type)


def _name_of(metric_type: Any) -> str:
    """A type is one of TorchServe's MetricTypes, or its value."""
    return str(getattr(metric_type, "value", metric_type))
