"""The CloudFormation template of an endpoint. No I/O."""

import hashlib
import json

from stoker_aws import _names as names
from stoker_aws._account import AwsError
from stoker_aws._deployed import Deployed
from stoker_aws._deployment import ASYNC, REALTIME, SCALE_TO_ZERO, SERVERLESS, Deployment
from stoker_aws._monitoring import ROLLBACK_ALARMS, alarms, dashboard, rollback_alarms
from stoker_aws._resources import (
    Json,
    Place,
    Text,
    given,
    is_archive,
    model,
    network,
    resource,
    role,
    role_arn,
    tag_list,
)
from stoker_aws._scaling import scaling

_DOWNLOAD_TIMEOUT_S = 1800
_CANARY_PERCENT = 50  # The most that is allowed, and so the one that suits two instances.
_WATCH_S = 360  # An alarm's period, and a minute for its metric to arrive.


def endpoint_stack_template(
    deployment: Deployment, data: Place, bucket: Text, before: Deployed | None = None
) -> Json:
    """`data` is the model, and `bucket` holds the deployment's own objects."""
    name, mode, hosting = deployment.name, deployment.mode, deployment.hosting
    if mode == SERVERLESS and not is_archive(data.key):
        raise AwsError("Serverless Inference needs a .tar.gz. Give one, or a local MODEL to pack.")
    if (is_store := deployment.settings.multi_model) and not data.key.endswith("/"):
        raise AwsError(
            "With --multi-model, MODEL is a folder or an s3:// prefix that holds models."
        )
    # While an update runs, and if it is rolled back, instances still fetch what they had before.
    uploads = Place(bucket, names.models_prefix(name))
    sources = before.sources_beside(hosting.image, data) if before else [(hosting.image, data)]
    reads: list[Place] = []
    for _, place in sources:
        is_upload = place.key.startswith(uploads.key) and place.bucket == bucket
        if (read := uploads if is_upload else place) not in reads:
            reads.append(read)
    writes = []
    if mode == ASYNC:
        reads.append(_async_place(name, bucket, "inputs/"))
        writes = [Place(bucket, "")]  # SageMaker tests the role on the whole bucket.
    groups = log_groups(name, mode)
    served = model(hosting, data, deployment.environment, is_store=is_store)
    config, endpoint = _endpoint_config(deployment, bucket), _endpoint(deployment, before)
    guards = {}
    if mode == REALTIME:
        # SageMaker refuses to update an endpoint to the config that it has. So any change to the
        # endpoint must replace the config, as a new name does.
        digest = hashlib.sha256(json.dumps([served, config, endpoint], sort_keys=True).encode())
        revision = digest.hexdigest()[:12]
        config["Properties"]["EndpointConfigName"] = names.endpoint_config(name, revision)
        guards = rollback_alarms(deployment, revision) if deployment.rolls_back else {}
    images = [image for image, _ in sources]
    resources = {
        **{key: _log_group(deployment, group) for key, group in groups.items()},
        **role(hosting, groups.values(), reads, writes, images, reads_alarms=mode == REALTIME),
        "Model": served,
        "EndpointConfig": config,
        "Endpoint": endpoint,
        **({"Component": _component(deployment)} if mode == SCALE_TO_ZERO else {}),
        **scaling(deployment),
        **alarms(deployment),
        **guards,
        "Dashboard": dashboard(deployment),
    }
    earlier = [{"Image": image, "Model": place.url} for image, place in sources[1:]]
    return {
        "AWSTemplateFormatVersion": "2010-09-09",
        **({"Metadata": {"Earlier": earlier[0]}} if earlier else {}),
        "Description": f"The {mode} endpoint {name}, served by Stoker.",
        "Resources": resources,
        "Outputs": {"EndpointName": {"Value": {"Fn::GetAtt": ["Endpoint", "EndpointName"]}}},
    }


def log_groups(name: str, mode: str) -> dict[str, str]:
    """By their names in the template. The last is the one that the container writes to."""
    groups = {"EndpointLogs": names.endpoint_log_group(name)}
    if mode == SCALE_TO_ZERO:
        groups["ComponentLogs"] = names.component_log_group(name)
    return groups


def _log_group(deployment: Deployment, group: str) -> Json:
    # A rollback would otherwise take with it the only account of what went wrong.
    return {"DeletionPolicy": "Retain", "UpdateReplacePolicy": "Retain"} | resource(
        "Logs::LogGroup",
        LogGroupName=group,
        RetentionInDays=deployment.log_retention_days,
        KmsKeyId=deployment.hosting.kms_key,
    )


def _async_place(name: str, bucket: Text, folder: str) -> Place:
    return Place(bucket, names.async_prefix(name) + folder)


def _endpoint(deployment: Deployment, before: Deployed | None) -> Json:
    is_realtime, fewest = deployment.mode == REALTIME, deployment.fewest_instances
    if before and deployment.is_autoscaled:  # It keeps its size until the update is over.
        fewest = min(fewest, before.options.get("--min-instances", fewest))
    return resource(
        "SageMaker::Endpoint",
        # Or SageMaker would make the groups first, to be kept for ever.
        after=log_groups(deployment.name, deployment.mode),
        EndpointName=deployment.name,
        EndpointConfigName={"Fn::GetAtt": ["EndpointConfig", "EndpointConfigName"]},
        # An update must not shrink an endpoint that has scaled out under load.
        RetainAllVariantProperties=(is_realtime and deployment.is_autoscaled) or None,
        DeploymentConfig=_guardrails(fewest) if deployment.rolls_back else None,
        Tags=tag_list(deployment.hosting.tags),
    )


def _guardrails(fewest_instances: int) -> Json:
    """A canary is at most half of the instances, so one instance cannot have any."""
    canary = (
        {"Type": "CAPACITY_PERCENT", "Value": _CANARY_PERCENT} if fewest_instances > 1 else None
    )
    return {
        "BlueGreenUpdatePolicy": {
            "TrafficRoutingConfiguration": given(
                Type="CANARY" if canary else "ALL_AT_ONCE",
                CanarySize=canary,
                WaitIntervalInSeconds=_WATCH_S,
            ),
            "TerminationWaitInSeconds": _WATCH_S,
        },
        "AutoRollbackConfiguration": {
            "Alarms": [{"AlarmName": {"Ref": alarm}} for alarm in ROLLBACK_ALARMS]
        },
    }


def _endpoint_config(deployment: Deployment, bucket: Text) -> Json:
    name, mode, hosting = deployment.name, deployment.mode, deployment.hosting
    properties: Json = {}
    if mode == SCALE_TO_ZERO:
        properties = {"ExecutionRoleArn": role_arn(hosting), **network(hosting)}
    elif mode == ASYNC:
        properties["AsyncInferenceConfig"] = {
            "ClientConfig": {"MaxConcurrentInvocationsPerInstance": deployment.calls_at_once},
            "OutputConfig": given(
                S3OutputPath=_async_place(name, bucket, "outputs").url,
                S3FailurePath=_async_place(name, bucket, "failures").url,
                KmsKeyId=hosting.kms_key,
            ),
        }
    takes_key = mode == SERVERLESS or not deployment.instance.has_local_disk
    return resource(
        "SageMaker::EndpointConfig",
        ProductionVariants=[_variant(deployment)],
        KmsKeyId=hosting.kms_key if takes_key else None,
        Tags=tag_list(hosting.tags),
        **properties,
    )


def _variant(deployment: Deployment) -> Json:
    variant: Json = {"VariantName": names.VARIANT}
    if deployment.mode != SCALE_TO_ZERO:
        variant |= {"ModelName": {"Fn::GetAtt": ["Model", "ModelName"]}, "InitialVariantWeight": 1}
    if deployment.mode == SERVERLESS:
        variant["ServerlessConfig"] = {
            "MemorySizeInMB": deployment.reserved_memory_mb,
            "MaxConcurrency": deployment.calls_at_once,
        }
        return variant
    variant |= given(
        InstanceType=deployment.instance.type,
        InitialInstanceCount=max(1, deployment.fewest_instances),
        InferenceAmiVersion=deployment.hosting.ami or deployment.instance.endpoint_ami,
        **_startup_timeouts(deployment),
    )
    if deployment.mode != ASYNC:
        variant["RoutingConfig"] = {"RoutingStrategy": "LEAST_OUTSTANDING_REQUESTS"}
    if deployment.mode == SCALE_TO_ZERO:
        variant["ManagedInstanceScaling"] = {
            "Status": "ENABLED",
            "MinInstanceCount": deployment.fewest_instances,
            # An update starts a new copy before it ends an old one, and each needs the GPUs.
            "MaxInstanceCount": deployment.most_instances + bool(deployment.gpus),
        }
    return variant


def _component(deployment: Deployment) -> Json:
    """A copy takes all of an instance's GPUs, so that copies and instances are one count."""
    return resource(
        "SageMaker::InferenceComponent",
        InferenceComponentName=deployment.name,
        EndpointName={"Fn::GetAtt": ["Endpoint", "EndpointName"]},
        VariantName=names.VARIANT,
        Specification={
            "ModelName": {"Fn::GetAtt": ["Model", "ModelName"]},
            "ComputeResourceRequirements": given(
                MinMemoryRequiredInMb=deployment.reserved_memory_mb,
                NumberOfAcceleratorDevicesRequired=deployment.gpus or None,
            ),
            "StartupParameters": _startup_timeouts(deployment),
        },
        RuntimeConfig={"CopyCount": max(1, deployment.fewest_instances)},
        Tags=tag_list(deployment.hosting.tags),
    )


def _startup_timeouts(deployment: Deployment) -> Json:
    return {
        "ContainerStartupHealthCheckTimeoutInSeconds": deployment.startup_timeout_s,
        "ModelDataDownloadTimeoutInSeconds": _DOWNLOAD_TIMEOUT_S,
    }
