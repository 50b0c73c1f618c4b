"""The CloudFormation resources that endpoints and transform jobs share: role and model. No I/O."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from stoker_aws._hosting import Hosting, Image

Json = dict[str, Any]
Text = str | Json  # A string, or a function that CloudFormation turns into one.

MB = 2**20
PARTITION, REGION = {"Ref": "AWS::Partition"}, {"Ref": "AWS::Region"}
ACCOUNT = {"Ref": "AWS::AccountId"}
# What a role that may write to a whole bucket must still leave alone, besides what it reads.
_MODEL_KEYS = ("stoker/*/models/*", "*.tar.gz", "*.tgz", "*.mar")
_NETWORK_ACTIONS = [
    f"ec2:{action}"
    for action in (
        "CreateNetworkInterface",
        "CreateNetworkInterfacePermission",
        "DeleteNetworkInterface",
        "DeleteNetworkInterfacePermission",
        "DescribeDhcpOptions",
        "DescribeNetworkInterfaces",
        "DescribeSecurityGroups",
        "DescribeSubnets",
        "DescribeVpcEndpoints",
        "DescribeVpcs",
    )
]


class Place(NamedTuple):
    """An object in S3, or a prefix."""

    bucket: Text
    key: str

    @property
    def url(self) -> Text:
        return join("s3://", self.bucket, "/", self.key)


def split_s3(address: str) -> tuple[str, str] | None:
    """The bucket and key of an s3:// address, or None for anything else."""
    bucket, _, key = address.removeprefix("s3://").partition("/")
    return (bucket, key) if address.startswith("s3://") else None


def join(*parts: Text) -> Text:
    """Unlike Fn::Sub, this finds no meaning in a user's text."""
    strings = [part for part in parts if isinstance(part, str)]
    return "".join(strings) if len(strings) == len(parts) else {"Fn::Join": ["", list(parts)]}


def given(**properties: Any) -> Json:
    return {name: value for name, value in properties.items() if value is not None}


def resource(kind: str, *, after: Iterable[str] = (), **properties: Any) -> Json:
    return given(Type=f"AWS::{kind}", DependsOn=list(after) or None, Properties=given(**properties))


def tag_list(tags: Mapping[str, str]) -> list[Json] | None:
    return [{"Key": key, "Value": value} for key, value in tags.items()] or None


def role_arn(hosting: Hosting) -> Text:
    return hosting.role or {"Fn::GetAtt": ["Role", "Arn"]}


def network(hosting: Hosting) -> Json:
    vpc = {"Subnets": list(hosting.subnets), "SecurityGroupIds": list(hosting.security_groups)}
    return given(
        VpcConfig=vpc if hosting.subnets else None,
        EnableNetworkIsolation=hosting.network_isolation or None,
    )


def is_archive(key: str) -> bool:
    """Whether the host unpacks it. Anything else is copied as it is."""
    return key.lower().endswith((".tar.gz", ".tgz"))


def model(
    hosting: Hosting,
    data: Place,
    environment: Mapping[str, str],
    name: str | None = None,
    *,
    is_store: bool = False,
) -> Json:
    """CloudFormation cannot replace a model that has a `name`."""
    container: Json = {"Image": hosting.image, "Environment": dict(environment)}
    if is_store:
        container |= {"Mode": "MultiModel", "ModelDataUrl": data.url}
    elif is_archive(data.key):
        container["ModelDataUrl"] = data.url
    else:
        kind = "S3Prefix" if data.key.endswith("/") else "S3Object"
        source = {"S3Uri": data.url, "S3DataType": kind, "CompressionType": "None"}
        container["ModelDataSource"] = {"S3DataSource": source}
    return resource(
        "SageMaker::Model",
        ModelName=name,
        ExecutionRoleArn=role_arn(hosting),
        PrimaryContainer=container,
        Tags=tag_list(hosting.tags),
        **network(hosting),
    )


def role(
    hosting: Hosting,
    log_groups: Iterable[str],
    reads: list[Place],
    writes: list[Place],
    more_images: Iterable[str] = (),
    *,
    reads_alarms: bool = False,
) -> dict[str, Json]:
    """A role for just these places, each taken as a prefix, unless the user has brought one."""
    if hosting.role:
        return {}
    repositories = dict.fromkeys(
        f":ecr:{image.region}:{image.account_id}:repository/{image.repository}"
        for image in map(Image.parse, (hosting.image, *more_images))
    )
    buckets = {str(place.bucket): place.bucket for place in reads + writes}.values()
    namespaces = ["AWS/SageMaker", "/aws/sagemaker/*", "aws/sagemaker/*"]
    statements = [
        _allow(["ecr:GetAuthorizationToken"], ["*"]),
        _allow(
            ["ecr:BatchCheckLayerAvailability", "ecr:BatchGetImage", "ecr:GetDownloadUrlForLayer"],
            [join("arn:", PARTITION, each) for each in repositories],
        ),
        _allow(
            ["logs:CreateLogGroup", "logs:CreateLogStream", "logs:DescribeLogStreams",
             "logs:PutLogEvents"],
            [join("arn:", PARTITION, ":logs:", REGION, ":", ACCOUNT, f":log-group:{group}:*")
             for group in log_groups],
        ),
        _allow(["cloudwatch:PutMetricData"], ["*"])
        | {"Condition": {"StringLike": {"cloudwatch:namespace": namespaces}}},
        _allow(["s3:ListBucket"], [join("arn:", PARTITION, ":s3:::", each) for each in buckets]),
        _allow(["s3:GetObject"], [_objects(place) for place in reads]),
    ]  # fmt: skip
    if writes:
        objects = [_objects(place) for place in writes]
        statements.append(_allow(["s3:AbortMultipartUpload", "s3:PutObject"], objects))
    for bucket in (place.bucket for place in writes if not place.key):
        models = [join("arn:", PARTITION, ":s3:::", bucket, f"/{keys}") for keys in _MODEL_KEYS]
        kept = [*models, *map(_objects, reads)]
        statements.append({"Effect": "Deny", "Action": ["s3:PutObject"], "Resource": kept})
    if reads_alarms:  # SageMaker watches an update's alarms with this role.
        statements.append(_allow(["cloudwatch:DescribeAlarms"], ["*"]))
    if hosting.kms_key:
        actions = ["kms:CreateGrant", "kms:Decrypt", "kms:DescribeKey", "kms:Encrypt"]
        statements.append(_allow([*actions, "kms:GenerateDataKey"], [hosting.kms_key]))
    if hosting.subnets:
        statements.append(_allow(_NETWORK_ACTIONS, ["*"]))
    trust = {
        "Effect": "Allow",
        "Principal": {"Service": "sagemaker.amazonaws.com"},
        "Action": "sts:AssumeRole",
    }
    return {
        "Role": resource(
            "IAM::Role",
            AssumeRolePolicyDocument=_policy([trust]),
            Policies=[{"PolicyName": "serve", "PolicyDocument": _policy(statements)}],
            Tags=tag_list(hosting.tags),
        )
    }


def _objects(place: Place) -> Text:
    literal = re.sub(r"[*?$]", r"${\g<0>}", place.key)  # As IAM escapes its wildcards.
    return join("arn:", PARTITION, ":s3:::", place.bucket, f"/{literal}*")


def _allow(actions: list[str], resources: list[Text]) -> Json:
    return {"Effect": "Allow", "Action": actions, "Resource": resources}


def _policy(statements: list[Json]) -> Json:
    return {"Version": "2012-10-17", "Statement": statements}
