"""How a container is hosted, on an endpoint or in a transform job: checked options. No I/O."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stoker_aws._account import AwsError

# Space is left for what is added to it, within SageMaker's 63 characters.
_NAME = re.compile(r"[A-Za-z0-9]([A-Za-z0-9-]{0,48}[A-Za-z0-9])?")
_IMAGE = re.compile(
    r"((\d{12})\.dkr\.ecr(?:-fips)?\.([a-z0-9-]+)\.[a-z.]+)/([a-z0-9._/-]+)"
    r"(?::([\w.-]+))?(?:@(sha256:[0-9a-f]{64}))?"
)
_MAX_VARIABLES = 85  # SageMaker takes 100, and some are ours.
_MAX_VARIABLE_BYTES = 1024


class Image(NamedTuple):
    registry: str
    account_id: str
    region: str
    repository: str
    tag: str | None
    digest: str | None

    @staticmethod
    def parse(address: str) -> "Image":
        if not (match := _IMAGE.fullmatch(address)):
            raise AwsError(
                f"--image is {address!r}, but SageMaker pulls from Amazon ECR. `stoker build "
                "--push` puts an image there, and prints its address."
            )
        return Image(*match.groups())


# From the settings that we want and the user's variables: the container's variables, and the
# settings that it will make of them. It raises AwsError if the container would refuse them.
Configure = Callable[[Mapping[str, object], Mapping[str, str]], tuple[dict[str, str], Any]]


@dataclass(frozen=True)
class Hosting:
    configure: Configure
    image: str
    instance_type: str | None = None
    ami: str | None = None
    role: str | None = None
    bucket: str | None = None
    subnets: tuple[str, ...] = ()
    security_groups: tuple[str, ...] = ()
    network_isolation: bool = False
    kms_key: str | None = None
    tags: Mapping[str, str] = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        Image.parse(self.image)
        require("--role", self.role, r"arn:[\w-]+:iam::\d{12}:role/\S+", "a role's ARN")
        require(
            "--kms-key", self.kms_key, r"arn:[\w-]+:kms:[\w-]+:\d{12}:key/[\w-]+", "a key's ARN"
        )
        require("--bucket", self.bucket, r"[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]", "a bucket's name")
        if bool(self.subnets) != bool(self.security_groups):
            raise AwsError("A VPC needs both --subnet and --security-group.")
        for subnet in self.subnets:
            require("--subnet", subnet, "subnet-[0-9a-f]+", "a subnet's id")
        for group in self.security_groups:
            require("--security-group", group, "sg-[0-9a-f]+", "a security group's id")
        for key, value in self.tags.items():
            rule = "letters, digits, spaces and _.:/=+-@, and not start with aws: or stoker:"
            require("--tag", key, r"(?!aws:|stoker:)[\w .:/=+@-]{1,128}", rule)
            require(f"--tag {key}", value, r"[\w .:/=+@-]{1,256}", "letters, digits and _.:/=+-@")
        self._check_env()

    def _check_env(self) -> None:
        if len(self.env) > _MAX_VARIABLES:
            raise AwsError(f"--env may be given {_MAX_VARIABLES} times at most.")
        for name, value in self.env.items():
            # CloudFormation would take `Ref` for a function, and fill in `{{resolve:...}}`.
            require("--env", name, r"(?!Ref$)[A-Za-z_][A-Za-z0-9_]*", "a variable's name")
            if "{{resolve:" in value:
                raise AwsError(
                    f"--env {name} holds {{{{resolve:, which CloudFormation would replace."
                )
            if len(value.encode(errors="replace")) > _MAX_VARIABLE_BYTES:
                raise AwsError(f"--env {name} is over SageMaker's {_MAX_VARIABLE_BYTES} bytes.")
        self.configure({}, self.env)


def check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise AwsError(f"The name {name!r} must be up to 50 letters, digits and inner hyphens.")


def require(flag: str, value: str | None, pattern: str, description: str) -> None:
    if value is not None and not re.fullmatch(pattern, value):
        raise AwsError(f"{flag} is {value!r}, but must be {description}.")
