"""The way to an AWS account: its clients, waiting for it, and its errors in one line each."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

_DENIED = ("AccessDenied", "AccessDeniedException", "UnauthorizedOperation", "403")
_BAD_CREDENTIALS = re.compile(
    "ExpiredToken|InvalidClientTokenId|InvalidAccessKeyId|InvalidSignature|InvalidToken"
    "|SignatureDoesNotMatch|UnrecognizedClient"
)
# Polled and paged reads can be throttled for minutes. A dead network need not be tried so long.
_ATTEMPTS, _ATTEMPTS_IF_UNREACHABLE = 12, 3


class AwsError(Exception):
    """Something cannot be done on AWS. The text names the cause and the remedy."""


class Account:
    """`say` tells the user of progress. Nothing here calls AWS until a client is used."""

    def __init__(
        self,
        region: str | None,
        profile: str | None,
        say: Callable[[str], None],
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        import boto3

        self.say = say
        self.sleep = sleep
        self.session = boto3.Session(region_name=region, profile_name=profile)
        self._clients: dict[str, Any] = {}

    @property
    def region(self) -> str:
        if not self.session.region_name:
            raise AwsError("No AWS region is set. Give --region, or set AWS_DEFAULT_REGION.")
        return str(self.session.region_name)

    @cached_property
    def id(self) -> str:
        return str(self.client("sts").get_caller_identity()["Account"])

    def client(self, service: str) -> Any:
        from botocore.config import Config

        if service not in self._clients:
            config = Config(
                retries={"mode": "standard", "total_max_attempts": _ATTEMPTS}, connect_timeout=10
            )
            if service == "sagemaker-runtime":
                # Outlast the host's 60 s, and never have the model do the same work twice.
                config = config.merge(Config(retries={"total_max_attempts": 1}, read_timeout=70))
            self._clients[service] = self.session.client(service, self.region, config=config)
            self._clients[service].meta.events.register("needs-retry", _give_up_if_unreachable)
        return self._clients[service]


def _give_up_if_unreachable(attempts: int, caught_exception: Exception | None, **_: Any) -> None:
    if caught_exception and attempts >= _ATTEMPTS_IF_UNREACHABLE:
        raise caught_exception


def code_of(error: BaseException) -> str | None:
    """The code of an error that AWS sent."""
    code = (getattr(error, "response", None) or {}).get("Error", {}).get("Code")
    return code and str(code)


@contextmanager
def ignoring_errors(*codes: str, saying: str = "") -> Iterator[None]:
    """Leave the block quietly if AWS answers with one of these codes, and these words."""
    try:
        yield
    except Exception as error:
        if code_of(error) not in codes or saying not in str(error):
            raise


def ignoring_denial() -> Any:
    return ignoring_errors(*_DENIED)


@contextmanager
def explaining() -> Iterator[None]:
    """Turn whatever boto3 raises into an AwsError."""
    from boto3.exceptions import Boto3Error
    from botocore import exceptions

    try:
        yield
    except (exceptions.NoCredentialsError, exceptions.PartialCredentialsError):
        raise AwsError(
            "No AWS credentials were found. Run `aws configure` or `aws sso login`, or give "
            "--profile."
        ) from None
    except exceptions.ClientError as error:
        raise AwsError(_explain_refusal(error)) from None
    except (exceptions.BotoCoreError, Boto3Error) as error:
        # An upload's error wraps the one that AWS sent.
        if isinstance(error.__context__, exceptions.ClientError):
            raise AwsError(_explain_refusal(error.__context__)) from None
        raise AwsError(" ".join(str(error).split())) from None


def _explain_refusal(error: Any) -> str:
    code, operation = code_of(error) or "", error.operation_name
    message = " ".join(str(error.response.get("Error", {}).get("Message")).split()).rstrip(".")
    if code in _DENIED:
        return f"AWS denied {operation}: {message}. docs/reference/aws.md lists the permissions."
    if _BAD_CREDENTIALS.match(code):
        return f"AWS refused the credentials: {message}. Renew them, or give --profile."
    return f"{operation} failed with {code}: {message}."
