"""The CloudFormation template of an endpoint. No I/O."""

from stoker_aws import _names as names
from stoker_aws._account import AwsError
from stoker_aws._deployment import ASYNC, REALTIME, SCALE_TO_ZERO, SERVERLESS, Deployment
from stoker_aws._monitoring import alarms, dashboard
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


def endpoint_stack_template(deployment: Deployment, data: Place, bucket: Text) -> Json:
    """`data` is the model, and `bucket` holds the deployment's own objects."""
    name, mode, hosting = deployment.name, deployment.mode, deployment.hosting
    if mode == SERVERLESS and not is_archive(data.key):
        raise AwsError("Serverless Inference needs a .tar.gz. Give one, or a local MODEL to pack.")
    if (is_store := deployment.settings.multi_model) and not data.key.endswith("/"):
        raise AwsError(
            "With --multi-model, MODEL is a folder or an s3:// prefix that holds models."
        )
    # While an update runs, and if it is rolled back, instances still fetch the last upload.
    uploads = Place(bucket, names.models_prefix(name))
    reads = [uploads if data.key.startswith(uploads.key) and data.bucket == bucket else data]
    writes = []
    if mode == ASYNC:
        reads.append(_async_place(name, bucket, "inputs/"))
        writes = [_async_place(name, bucket, "outputs/"), _async_place(name, bucket, "failures/")]
    groups = log_groups(name, mode)
    resources = {
        **{key: _log_group(deployment, group) for key, group in groups.items()},
        **role(hosting, groups.values(), reads, writes),
        "Model": model(hosting, data, deployment.environment, is_store=is_store),
        "EndpointConfig": _endpoint_config(deployment, bucket),
        "Endpoint": resource(
            "SageMaker::Endpoint",
            after=groups,  # Or SageMaker would make them first, to be kept for ever.
            EndpointName=name,
            EndpointConfigName={"Fn::GetAtt": ["EndpointConfig", "EndpointConfigName"]},
            # An update must not shrink an endpoint that has scaled out under load.
            RetainAllVariantProperties=(mode == REALTIME and deployment.is_autoscaled) or None,
            Tags=tag_list(hosting.tags),
        ),
        **({"Component": _component(deployment)} if mode == SCALE_TO_ZERO else {}),
        **scaling(deployment),
        **alarms(deployment),
        "Dashboard": dashboard(deployment),
    }
    return {
        "AWSTemplateFormatVersion": "2010-09-09",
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
            "MaxInstanceCount": deployment.most_instances,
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
