"""Where the things of a deployment are, from its name. No I/O."""

from stoker_aws._resources import ACCOUNT, REGION, Text, join

VARIANT = "AllTraffic"
TRANSFORM_LOG_GROUP = "/aws/sagemaker/TransformJobs"


def stack(name: str) -> str:
    return f"stoker-{name}"


def default_bucket(region: Text = REGION, account_id: Text = ACCOUNT) -> Text:
    return join("stoker-", region, "-", account_id)


def models_prefix(name: str) -> str:
    return f"stoker/{name}/models/"


def async_prefix(name: str) -> str:
    return f"stoker/{name}/async/"


def endpoint_log_group(name: str) -> str:
    return f"/aws/sagemaker/Endpoints/{name}"


def component_log_group(name: str) -> str:
    return f"/aws/sagemaker/InferenceComponents/{name}"


def endpoint_config(name: str, revision: str) -> str:
    return f"{name}-{revision}"
