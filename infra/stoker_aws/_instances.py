"""What an instance type's name says of it, and the AMI that it should run. No I/O."""

import re
from dataclasses import dataclass

from stoker_aws._account import AwsError

DEFAULT_INSTANCE_TYPE = "ml.g5.xlarge"

# Left alone, g4dn and g5 get driver 470, which predates CUDA 12. A driver runs every older CUDA,
# so these, with driver 580, fit the image and any rebuild of it up to CUDA 13.0, without compat.
_ENDPOINT_AMI = "al2023-ami-sagemaker-inference-gpu-4-1"
_TRANSFORM_AMI = "al2-ami-sagemaker-batch-gpu-580"
_FAMILIES_WITH_OLD_DRIVERS = ("g4dn", "g5", "g6", "g6e", "p4d", "p4de", "p5", "p5e", "p5en")

# By size, where it is not one.
_GPUS = {
    "g4dn": {"12xlarge": 4},
    "g5": {"12xlarge": 4, "24xlarge": 4, "48xlarge": 8},
    "g6": {"12xlarge": 4, "24xlarge": 4, "48xlarge": 8},
    "g7": {"12xlarge": 2, "24xlarge": 4, "48xlarge": 8},
    "p": {"8xlarge": 4, "16xlarge": 8, "24xlarge": 8, "36xlarge": 4, "48xlarge": 8},
}
_NAME = re.compile(r"ml\.([a-z][a-z0-9-]+)\.(medium|large|\d*xlarge)")
_ARM_FAMILY = re.compile(r"[a-z]\d+g.*|.*-gb\d+")  # Graviton, and Grace.


@dataclass(frozen=True)
class Instance:
    type: str
    family: str
    size: str

    @staticmethod
    def parse(instance_type: str) -> "Instance":
        if not (match := _NAME.fullmatch(instance_type)):
            example = f"ml.{instance_type}" if _NAME.fullmatch(f"ml.{instance_type}") else None
            raise AwsError(
                f"--instance-type is {instance_type!r}, but must be like "
                f"{example or DEFAULT_INSTANCE_TYPE}."
            )
        family, size = match.groups()
        if family.startswith(("inf", "trn", "dl", "p2")):
            raise AwsError(
                f"The image cannot use the accelerator of {instance_type}. Choose an NVIDIA GPU "
                f"that CUDA 12 supports, as in {DEFAULT_INSTANCE_TYPE}."
            )
        if _ARM_FAMILY.fullmatch(family):
            raise AwsError(
                f"{instance_type} has an Arm processor, but the image is for x86-64. Choose a "
                f"type such as ml.c6i.xlarge or {DEFAULT_INSTANCE_TYPE}."
            )
        return Instance(instance_type, family, size)

    @property
    def gpus(self) -> int:
        if self.family[0] not in "gp":
            return 0
        sizes = next((_GPUS[start] for start in _GPUS if self.family.startswith(start)), {})
        return sizes.get(self.size, 1)

    @property
    def is_burstable(self) -> bool:
        return self.family[0] == "t"

    @property
    def has_local_disk(self) -> bool:
        """Such a disk is encrypted by its hardware, and SageMaker refuses a KMS key for it."""
        return "d" in self.family[1:] or (self.gpus > 0 and self.family != "p3")

    @property
    def endpoint_ami(self) -> str | None:
        return _ENDPOINT_AMI if self.family in _FAMILIES_WITH_OLD_DRIVERS else None

    @property
    def transform_ami(self) -> str | None:
        return _TRANSFORM_AMI if self.family in _FAMILIES_WITH_OLD_DRIVERS else None
