"""What a stack's template says was deployed, and how another template differs. No I/O."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from stoker_aws._resources import Json, Place, split_s3

_VARIANT = ("EndpointConfig", "ProductionVariants", 0)
# Where each option ends up: a resource, and a path among its properties.
_OPTIONS: dict[str, list[tuple[Any, ...]]] = {
    "--image": [("Model", "PrimaryContainer", "Image")],
    "MODEL": [
        ("Model", "PrimaryContainer", "ModelDataUrl"),
        ("Model", "PrimaryContainer", "ModelDataSource", "S3DataSource", "S3Uri"),
    ],
    "--instance-type": [(*_VARIANT, "InstanceType")],
    "--ami": [(*_VARIANT, "InferenceAmiVersion")],
    "--min-instances": [("ScalingTarget", "MinCapacity"), (*_VARIANT, "InitialInstanceCount")],
    "--max-instances": [("ScalingTarget", "MaxCapacity"), (*_VARIANT, "InitialInstanceCount")],
    "--concurrency": [
        ("LoadPolicy", "TargetTrackingScalingPolicyConfiguration", "TargetValue"),
        (*_VARIANT, "ServerlessConfig", "MaxConcurrency"),
    ],
    "--memory-mb": [
        (*_VARIANT, "ServerlessConfig", "MemorySizeInMB"),
        ("Component", "Specification", "ComputeResourceRequirements", "MinMemoryRequiredInMb"),
    ],
    "--role": [("Model", "ExecutionRoleArn")],
    "--subnet": [("Model", "VpcConfig", "Subnets")],
    "--security-group": [("Model", "VpcConfig", "SecurityGroupIds")],
    "--network-isolation": [("Model", "EnableNetworkIsolation")],
    "--kms-key": [("EndpointLogs", "KmsKeyId")],
    "--log-retention-days": [("EndpointLogs", "RetentionInDays")],
    "--alarm-topic": [("ErrorsAlarm", "AlarmActions")],
}


class Change(NamedTuple):
    name: str  # A flag, or a variable.
    before: Any
    after: Any


@dataclass(frozen=True)
class Deployed:
    template: Json

    @property
    def options(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for flag, paths in _OPTIONS.items():
            # A dict is one of CloudFormation's functions, which stands for a resource of ours.
            values = (self._at(*path) for path in paths)
            found[flag] = next((v for v in values if not isinstance(v, dict | None)), None)
        found |= {f"--tag {tag['Key']}": tag["Value"] for tag in self._at("Model", "Tags") or ()}
        found |= self._at("Model", "PrimaryContainer", "Environment") or {}
        return {name: value for name, value in found.items() if value is not None}

    @property
    def needs_role_for_clean_up(self) -> bool:
        """SageMaker uses the role to release keys and network interfaces after a deletion."""
        return "--role" not in self.options and bool({"--kms-key", "--subnet"} & {*self.options})

    def changes_to(self, template: Json) -> list[Change]:
        before, after = self.options, Deployed(template).options
        changes = (Change(name, before.get(name), after.get(name)) for name in before | after)
        return [each for each in changes if each.before != each.after]

    def sources_beside(self, image: str, data: Place) -> list[tuple[str, Place]]:
        """These, and then the last image and model that differed from them."""
        options, earlier = self.options, self.template.get("Metadata", {}).get("Earlier", {})
        for old_image, url in (
            (options.get("--image"), options.get("MODEL")),
            (earlier.get("Image"), earlier.get("Model")),
        ):
            place = split_s3(url or "")
            if old_image and place and (old_image, url) != (image, data.url):
                return [(image, data), (old_image, Place(*place))]
        return [(image, data)]

    def _at(self, resource: str, *path: Any) -> Any:
        try:
            value = self.template["Resources"][resource]["Properties"]
            for step in path:
                value = value[step]
        except (LookupError, TypeError):
            return None
        return value
