"""How an endpoint stands: its state, instances, alarms and latest metrics."""

from datetime import UTC, datetime, timedelta
from typing import Any

from stoker_aws import _names as names
from stoker_aws._account import Account, AwsError, ignoring_denial, ignoring_errors
from stoker_aws._monitoring import our_series
from stoker_aws._resources import Json

WINDOW_MINUTES = 15
_METRICS = (
    ("requests", "Sum"),
    ("errors", "Sum"),
    ("cancellations", "Sum"),
    ("recycles", "Sum"),
    ("handler_time", "p50"),
    ("handler_time", "p99"),
    ("queue_time", "p99"),
    ("ready_workers", "Minimum"),
    ("growth_per_request", "Maximum"),
    ("gpu_memory_free", "Minimum"),
)


def report_on_endpoint(account: Account, name: str) -> Json:
    """`alarms` and `metrics` are None if we may not read them."""
    sagemaker, endpoint = account.client("sagemaker"), None
    with ignoring_errors("ValidationException", saying="Could not find endpoint"):
        endpoint = sagemaker.describe_endpoint(EndpointName=name)
    if not endpoint:
        raise AwsError(f"There is no endpoint {name} in {account.region}.")
    config = sagemaker.describe_endpoint_config(EndpointConfigName=endpoint["EndpointConfigName"])
    declared = {each["VariantName"]: each for each in config["ProductionVariants"]}
    report: Json = {
        "state": endpoint["EndpointStatus"],
        "reason": endpoint.get("FailureReason"),
        "variants": [
            {
                "name": each["VariantName"],
                "type": declared.get(each["VariantName"], {}).get("InstanceType", "serverless"),
                "instances": each.get("CurrentInstanceCount"),
                "wanted": each.get("DesiredInstanceCount"),
            }
            for each in endpoint.get("ProductionVariants", ())
        ],
        "components": [],
        "alarms": None,
        "metrics": None,
    }
    with ignoring_denial():
        if not all("ModelName" in each for each in declared.values()):
            report["components"] = _components(sagemaker, name)
    with ignoring_denial():
        report["alarms"] = _alarms(account, name)
    with ignoring_denial():
        report["metrics"] = _metrics(account, name)
    return report


def _alarms(account: Account, name: str) -> list[Json]:
    """CloudFormation names them after the stack, which may be the start of another's name."""
    prefix, client = f"{names.stack(name)}-", account.client("cloudwatch")
    return [
        {
            "name": alarm["AlarmName"].removeprefix(prefix).partition("-")[0],
            "state": alarm["StateValue"],
            "meaning": alarm["AlarmDescription"].removeprefix(f"{name}: ").partition(". See:")[0],
        }
        for page in client.get_paginator("describe_alarms").paginate(AlarmNamePrefix=prefix)
        for alarm in page["MetricAlarms"]
        if alarm.get("AlarmDescription", "").startswith(f"{name}: ")
    ]


def _components(sagemaker: Any, name: str) -> list[Json]:
    listed = sagemaker.list_inference_components(EndpointNameEquals=name)["InferenceComponents"]
    return [
        {
            "name": each["InferenceComponentName"],
            "state": each["InferenceComponentStatus"],
            "copies": each.get("RuntimeConfig", {}).get("CurrentCopyCount"),
            "wanted": each.get("RuntimeConfig", {}).get("DesiredCopyCount"),
            "reason": each.get("FailureReason"),
        }
        for each in (
            sagemaker.describe_inference_component(
                InferenceComponentName=summary["InferenceComponentName"]
            )
            for summary in listed
        )
    ]


def _metrics(account: Account, name: str) -> list[Json]:
    queries = []
    for index, (metric, statistic) in enumerate(_METRICS):
        series = our_series(name, metric, statistic)
        dimensions = [{"Name": key, "Value": value} for key, value in series.dimensions.items()]
        about = {"Namespace": series.namespace, "MetricName": metric, "Dimensions": dimensions}
        stat = {"Metric": about, "Period": WINDOW_MINUTES * 60, "Stat": statistic}
        queries.append({"Id": f"m{index}", "MetricStat": stat})
    # The end of this minute, so that the window is one whole period.
    end = datetime.now(UTC).replace(second=0, microsecond=0) + timedelta(minutes=1)
    results = account.client("cloudwatch").get_metric_data(
        MetricDataQueries=queries, StartTime=end - timedelta(minutes=WINDOW_MINUTES), EndTime=end
    )["MetricDataResults"]
    values = {each["Id"]: each["Values"] for each in results}
    return [
        {"name": metric, "statistic": statistic, "value": found[0]}
        for index, (metric, statistic) in enumerate(_METRICS)
        if (found := values.get(f"m{index}"))
    ]
