"""What each mode allows and needs: an endpoint's checked options, and what follows. No I/O."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from stoker_aws._account import AwsError
from stoker_aws._hosting import Hosting, check_name, require
from stoker_aws._instances import DEFAULT_INSTANCE_TYPE, Instance

REALTIME, SCALE_TO_ZERO, ASYNC, SERVERLESS = "realtime", "scale-to-zero", "async", "serverless"


class Limits(NamedTuple):
    call_s: int  # The longest that the host can be made to wait.
    start_s: int  # How long it waits for /ping, unless it is told otherwise.
    payload_mb: int
    settings: dict[str, object]  # The server's, for `deploy` and `check` alike.


def _limits(call_s: int, start_s: int, payload_mb: int, **settings: object) -> Limits:
    return Limits(call_s, start_s, payload_mb, {"max_payload_mb": payload_mb, **settings})


# Each deadline is just short of what the host waits unasked, so that the caller gets our error.
_REALTIME_LIMITS = _limits(60, 480, 25, deadline_s=58, overload="refuse")
LIMITS = {
    REALTIME: _REALTIME_LIMITS,
    SCALE_TO_ZERO: _REALTIME_LIMITS,
    ASYNC: _limits(3600, 480, 1024, deadline_s=890, overload="queue"),
    SERVERLESS: _limits(
        60, 180, 4, deadline_s=58, overload="refuse", device="cpu", load_timeout_s=170
    ),
}
RETENTIONS_DAYS = (
    1, 3, 5, 7, 14, 30, 60, 90, 120, 150, 180, 365, 400, 545, 731, 1096, 1827, 2192, 2557, 2922,
    3288, 3653,
)  # fmt: skip
_SERVERLESS_MEMORY_MB = range(1024, 6145, 1024)
_SERVERLESS_CONCURRENCY = 5
# Only for placing a copy. The host offers far less than an instance has: on ml.g5.xlarge, with
# 16 GB, it is reported to refuse 4096 MB, and to let a copy that reserved 1024 MB use much more.
_COMPONENT_MEMORY_MB = 1024
# For all of a start that `load_timeout_s` does not cover, so that Stoker can say what is late.
_START_MARGIN_S = 300
_GPU_AT_ZERO = "For a GPU that costs nothing while idle, use --mode scale-to-zero or --mode async."


@dataclass(frozen=True)
class Deployment:
    """An option that is None takes the mode's default, which the property of its kind gives."""

    name: str
    mode: str
    hosting: Hosting
    min_instances: int | None = None
    max_instances: int | None = None
    concurrency: int | None = None
    memory_mb: int | None = None
    log_retention_days: int = 30
    alarm_topic: str | None = None
    all_at_once: bool = False

    def __post_init__(self) -> None:
        check_name(self.name)
        require("--alarm-topic", self.alarm_topic, r"arn:[\w-]+:sns:[\w:.-]+", "a topic's ARN")
        if self.log_retention_days not in RETENTIONS_DAYS:
            choices = ", ".join(map(str, RETENTIONS_DAYS))
            raise AwsError(f"--log-retention-days must be one of {choices}.")
        if self.mode == SERVERLESS:
            self._check_serverless()
        else:
            self._check_instances()
        self._check_settings()

    @cached_property
    def instance(self) -> Instance:
        """Means nothing for a serverless endpoint."""
        return Instance.parse(self.hosting.instance_type or DEFAULT_INSTANCE_TYPE)

    @property
    def gpus(self) -> int:
        return 0 if self.mode == SERVERLESS else self.instance.gpus

    @property
    def fewest_instances(self) -> int:
        return int(self.mode == REALTIME) if self.min_instances is None else self.min_instances

    @property
    def most_instances(self) -> int:
        return self.max_instances or max(2, self.fewest_instances)

    @property
    def is_autoscaled(self) -> bool:
        return self.mode != SERVERLESS and self.fewest_instances < self.most_instances

    @property
    def has_fixed_instance_type(self) -> bool:
        """SageMaker cannot change it under autoscaling, or under a component."""
        return self.is_autoscaled or self.mode == SCALE_TO_ZERO

    @property
    def rolls_back(self) -> bool:
        return self.mode == REALTIME and not self.all_at_once

    @property
    def warnings(self) -> list[str]:
        warnings = []
        if self.gpus and self.settings.multi_model:
            warnings.append("AWS may not admit a custom image to a multi-model endpoint on a GPU.")
        return warnings

    @property
    def calls_at_once(self) -> int:
        """For one instance, or for the whole of a serverless endpoint."""
        if self.concurrency or self.mode == SERVERLESS:
            return self.concurrency or _SERVERLESS_CONCURRENCY
        settings = self.settings
        workers = settings.workers or max(
            1, self.gpus // (settings.gpus_per_worker or self.gpus or 1)
        )
        places = workers * (settings.max_batch_size or 1)
        # An asynchronous call should wait in the host's queue, where its deadline is not running.
        return min(places if self.mode == ASYNC else 2 * places, 1000)

    @property
    def reserved_memory_mb(self) -> int:
        if self.mode == SERVERLESS:
            return self.memory_mb or _SERVERLESS_MEMORY_MB[-1]
        return self.memory_mb or _COMPONENT_MEMORY_MB

    @property
    def startup_timeout_s(self) -> int:
        return min(int(self.settings.load_timeout_s) + _START_MARGIN_S, 3600)

    @property
    def environment(self) -> dict[str, str]:
        # Not `auto`: a GPU that cannot be used should fail the start, not slow every call.
        ours = {"endpoint_name": self.name, "device": "cuda" if self.gpus else "cpu"}
        return self.hosting.configure(ours | LIMITS[self.mode].settings, self.hosting.env)[0]

    @cached_property
    def settings(self) -> Any:
        return self.hosting.configure({}, self.environment)[1]

    def _check_serverless(self) -> None:
        hosting = self.hosting
        if hosting.instance_type and Instance.parse(hosting.instance_type).gpus:
            raise AwsError(f"Serverless Inference has no GPUs. {_GPU_AT_ZERO}")
        lacking = {
            "--instance-type": hosting.instance_type,
            "--ami": hosting.ami,
            "--min-instances": self.min_instances,
            "--max-instances": self.max_instances,
        }
        for flag, value in lacking.items():
            if value:
                raise AwsError(
                    f"Serverless Inference has no instances, so no {flag}. Size it with "
                    "--memory-mb and --concurrency, or use --mode scale-to-zero."
                )
        if hosting.subnets or hosting.network_isolation:
            raise AwsError(
                "Serverless Inference has neither a VPC nor network isolation. Use --mode "
                "scale-to-zero, which has both."
            )
        if self.reserved_memory_mb not in _SERVERLESS_MEMORY_MB:
            raise AwsError(
                "Serverless Inference takes --memory-mb from 1024 to 6144, in steps of 1024. "
                "For more, use --mode scale-to-zero."
            )
        if self.calls_at_once > 200:
            raise AwsError("Serverless Inference takes --concurrency up to 200.")

    def _check_instances(self) -> None:
        if self.mode == REALTIME and self.fewest_instances == 0:
            raise AwsError(f"A realtime endpoint cannot scale to zero. {_GPU_AT_ZERO}")
        if len(set(self.hosting.subnets)) == 1:
            raise AwsError(
                "An endpoint needs subnets in at least two availability zones, even for one "
                "instance. Give --subnet again."
            )
        if self.fewest_instances > self.most_instances:
            raise AwsError("--min-instances may not be above --max-instances.")
        if self.is_autoscaled and self.instance.is_burstable:
            raise AwsError(
                f"SageMaker cannot autoscale {self.instance.type}. Give --min-instances 1 "
                "--max-instances 1, or another type, such as ml.m5.large."
            )
        if self.memory_mb and self.mode != SCALE_TO_ZERO:
            raise AwsError(
                f"With --mode {self.mode} the model has all of the instance's memory, so there is "
                "no --memory-mb. Choose it with --instance-type."
            )

    def _check_settings(self) -> None:
        settings, limits = self.settings, LIMITS[self.mode]
        if settings.device == "cuda" and not self.gpus:
            raise AwsError(f"STOKER_DEVICE is cuda, but this endpoint has no GPU. {_GPU_AT_ZERO}")
        if settings.multi_model and self.mode != REALTIME:
            raise AwsError("Only --mode realtime has multi-model endpoints.")
        if settings.endpoint_name != self.name:
            raise AwsError("STOKER_ENDPOINT_NAME is set from --name: the alarms depend on it.")
        other = "a transform job" if self.mode == ASYNC else "--mode async"
        if settings.deadline_s > limits.call_s:
            raise AwsError(
                f"The deadline is {settings.deadline_s:g} s, but with --mode {self.mode} the host "
                f"gives up after {limits.call_s} s. Use {other}, or shorter calls."
            )
        if settings.max_payload_mb > limits.payload_mb:
            raise AwsError(
                f"The payload limit is {settings.max_payload_mb:g} MB, but with --mode {self.mode} "
                f"the host takes {limits.payload_mb} MB. Use {other}, or smaller payloads."
            )
