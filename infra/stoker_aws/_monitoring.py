"""The template's alarms and dashboard. No I/O."""

import json
from collections.abc import Mapping
from itertools import chain
from typing import NamedTuple

from stoker_aws import _names as names
from stoker_aws._deployment import ASYNC, SCALE_TO_ZERO, Deployment
from stoker_aws._resources import Json, Text, resource

_Line = list[Json | str]

_NAMESPACE, _DIMENSION = "Stoker", "endpoint"  # Of the metrics that the server logs.
_NEAR_DEADLINE = 0.8
_OLD_BACKLOG_S = 3600
_RECYCLES_IN_FIVE_MINUTES = 10
_ROLLBACK_ERROR_RATE = 0.01
ROLLBACK_ALARMS = ("RollbackErrorsAlarm", "RollbackLatencyAlarm")


class Series(NamedTuple):
    namespace: str
    name: str
    dimensions: Mapping[str, str]
    statistic: str = "Average"


def sagemaker_series(deployment: Deployment, name: str, statistic: str) -> Series:
    dimensions = {"EndpointName": deployment.name, "VariantName": names.VARIANT}
    if deployment.mode == SCALE_TO_ZERO:
        dimensions = {"InferenceComponentName": deployment.name}
    return Series("AWS/SageMaker", name, dimensions, statistic)


def alarm(
    description: str, series: Series, threshold: float, action: Text | None, period_s: int = 60
) -> Json:
    return resource(
        "CloudWatch::Alarm",
        AlarmDescription=description,
        Namespace=series.namespace,
        MetricName=series.name,
        Dimensions=[{"Name": name, "Value": value} for name, value in series.dimensions.items()],
        Statistic=series.statistic,
        Period=period_s,
        EvaluationPeriods=1,
        ComparisonOperator="GreaterThanOrEqualToThreshold",
        Threshold=threshold,
        TreatMissingData="notBreaching",  # An idle endpoint reports nothing.
        AlarmActions=[action] if action else None,
    )


def alarms(deployment: Deployment) -> dict[str, Json]:
    """Errors and latency are the host's own figures, so they hold when the container is silent."""
    name = deployment.name

    def warn(trouble: str, series: Series, threshold: float) -> Json:
        description = f"{name}: {trouble}. See: stoker logs --endpoint {name} --summary"
        return alarm(description, series, threshold, deployment.alarm_topic, period_s=300)

    resources = {
        "ErrorsAlarm": warn(
            "calls are failing", sagemaker_series(deployment, "Invocation5XXErrors", "Sum"), 1
        ),
        "LatencyAlarm": warn(
            "calls are near their deadline",
            sagemaker_series(deployment, "ModelLatency", "Average"),
            _near_deadline_us(deployment),
        ),
        "RecyclesAlarm": warn(
            "workers keep being replaced",
            our_series(deployment.name, "recycles", "Sum"),
            _RECYCLES_IN_FIVE_MINUTES,
        ),
    }
    if deployment.mode == ASYNC:
        oldest = _backlog_series(deployment, "ApproximateAgeOfOldestRequest")
        resources["BacklogAlarm"] = warn("a call has waited for an hour", oldest, _OLD_BACKLOG_S)
        failures = sagemaker_series(deployment, "InvocationFailures", "Sum")
        resources["FailuresAlarm"] = warn("queued calls are failing", failures, 1)
        expired = sagemaker_series(deployment, "ExpiredRequests", "Sum")
        resources["ExpiredAlarm"] = warn("calls have expired in the queue", expired, 1)
    return resources


def rollback_alarms(deployment: Deployment, revision: str) -> dict[str, Json]:
    """They watch only the new fleet, or a failing endpoint would roll back its own cure."""
    config = {"EndpointConfigName": names.endpoint_config(deployment.name, revision)}
    limits = {
        "Invocation5XXErrors": _ROLLBACK_ERROR_RATE,  # Its average is the share of calls.
        "ModelLatency": _near_deadline_us(deployment),
    }
    resources = {}
    for key, (metric, limit) in zip(ROLLBACK_ALARMS, limits.items(), strict=True):
        series = sagemaker_series(deployment, metric, "Average")
        series = series._replace(dimensions={**series.dimensions, **config})
        description = f"Rolls back an update of {deployment.name} on the new fleet's {metric}."
        resources[key] = alarm(description, series, limit, None, period_s=300)
        # An alarm that is changed in place keeps its state, so each revision gets new ones.
        name = f"{names.stack(deployment.name)}-{key}-{revision}"
        resources[key]["Properties"]["AlarmName"] = name
    return resources


def _near_deadline_us(deployment: Deployment) -> int:
    return round(float(deployment.settings.deadline_s) * _NEAR_DEADLINE * 1e6)


def dashboard(deployment: Deployment) -> Json:
    def ours(metric: str, *statistics: str) -> list[_Line]:
        return [_line(our_series(deployment.name, metric, each)) for each in statistics]

    def hosts(name: str, *statistics: str) -> list[_Line]:
        return [_line(sagemaker_series(deployment, name, each)) for each in statistics]

    def by_label(metric: str, label: str) -> list[_Line]:
        schema = f"{{{_NAMESPACE},{label},{_DIMENSION}}}"
        terms = f'MetricName="{metric}" {_DIMENSION}="{deployment.name}"'
        return [[{"expression": f"SEARCH('{schema} {terms}', 'Sum', 60)", "id": metric}]]

    charts = {
        "Requests": ours("requests", "Sum") + ours("cancellations", "Sum"),
        "Errors by code": by_label("errors", "code"),
        "Errors, as SageMaker saw them": hosts("Invocation4XXErrors", "Sum")
        + hosts("Invocation5XXErrors", "Sum"),
        "Handler time": ours("handler_time", "p50", "p99"),
        "Queue time": ours("queue_time", "p50", "p99"),
        "Latency, as SageMaker saw it": hosts("ModelLatency", "Average", "Maximum"),
        "Ready workers on an instance": ours("ready_workers", "Minimum"),
        "Recycles by reason": by_label("recycles", "reason"),
        "Memory growth per request": ours("growth_per_request", "Maximum"),
    }
    if deployment.gpus:
        charts["GPU memory"] = ours("gpu_memory_used", "Maximum") + ours(
            "gpu_memory_free", "Minimum"
        )
    if deployment.mode == ASYNC:
        charts["Backlog"] = [_line(_backlog_series(deployment, "ApproximateBacklogSize"))]
    widgets = [
        {
            "type": "metric",
            "width": 8,
            "height": 6,
            "properties": {
                "title": title,
                "region": "${AWS::Region}",
                "period": 60,
                "metrics": rows,
            },
        }
        for title, rows in charts.items()
    ]
    return resource(
        "CloudWatch::Dashboard",
        # Dashboards are named for the whole account, and endpoints for one region.
        DashboardName={"Fn::Sub": names.stack(deployment.name) + "-${AWS::Region}"},
        DashboardBody={"Fn::Sub": json.dumps({"widgets": widgets})},
    )


def our_series(name: str, metric: str, statistic: str) -> Series:
    return Series(_NAMESPACE, metric, {_DIMENSION: name}, statistic)


def _backlog_series(deployment: Deployment, name: str) -> Series:
    return Series("AWS/SageMaker", name, {"EndpointName": deployment.name}, "Maximum")


def _line(series: Series) -> _Line:
    options = {"stat": series.statistic, "label": f"{series.name} {series.statistic}"}
    return [series.namespace, series.name, *chain(*series.dimensions.items()), options]
