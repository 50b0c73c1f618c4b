"""Calling a SageMaker endpoint of any mode, and waiting as long as that mode needs."""

import re
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from stoker_aws._account import Account, AwsError, ignoring_denial, ignoring_errors
from stoker_aws._deployment import ASYNC, LIMITS, REALTIME, SCALE_TO_ZERO, SERVERLESS
from stoker_aws._model_data import encryption, parse_s3
from stoker_aws._resources import MB, Json, Place, given
from stoker_handler._for_server import shortened

_LONGEST_POLL_S = 10
_OUR_ERROR = re.compile(rb'\{"error":\s*\{"code":\s*"(\w+)".*"request_id":\s*"[^"]*"\}\}')


class ModelError(Exception):
    """The container answered with an error. An asynchronous call has only a `code`."""

    def __init__(self, status: int, body: bytes, code: str = "") -> None:
        self.status, self.body, self.code = status, body, code


class Reply(NamedTuple):
    body: bytes
    content_type: str | None
    new_session: str | None = None
    closed_session: str | None = None


@dataclass(frozen=True)
class Endpoint:
    account: Account
    name: str
    mode: str = REALTIME
    component: str | None = None
    async_output: Json | None = None

    @staticmethod
    def find(account: Account, name: str, component: str | None) -> "Endpoint":
        """Any endpoint will do, not only one from `stoker deploy`."""
        if component:
            return Endpoint(account, name, SCALE_TO_ZERO, component)
        sagemaker, config = account.client("sagemaker"), None
        # A caller that may only invoke can still call a plain endpoint.
        with ignoring_denial():
            with ignoring_errors("ValidationException", saying="Could not find endpoint"):
                config_name = sagemaker.describe_endpoint(EndpointName=name)["EndpointConfigName"]
                config = sagemaker.describe_endpoint_config(EndpointConfigName=config_name)
            if not config:
                raise AwsError(f"There is no endpoint {name} in {account.region}.")
        if not config:
            return Endpoint(account, name)
        variant = config["ProductionVariants"][0]
        if queue := config.get("AsyncInferenceConfig"):
            return Endpoint(account, name, ASYNC, async_output=queue["OutputConfig"])
        if "ModelName" in variant:
            return Endpoint(
                account, name, SERVERLESS if "ServerlessConfig" in variant else REALTIME
            )
        listed = sagemaker.list_inference_components(EndpointNameEquals=name)
        components = [each["InferenceComponentName"] for each in listed["InferenceComponents"]]
        if len(components) != 1:
            choices = ", ".join(components) or "none"
            raise AwsError(f"Choose one of {name}'s components with --component. It has {choices}.")
        return Endpoint(account, name, SCALE_TO_ZERO, components[0])

    def invoke(self, body: bytes, fields: dict[str, str], wait_s: float) -> Reply:
        """`fields` are those of the API: ContentType, Accept, CustomAttributes and so on."""
        limit_mb = LIMITS[self.mode].payload_mb
        if len(body) > limit_mb * MB:
            other = (
                "A transform job splits files" if self.async_output else "--mode async takes 1 GB"
            )
            raise AwsError(
                f"The payload is {len(body) / MB:.1f} MB, but a {self.mode} endpoint takes "
                f"{limit_mb} MB. {other}."
            )
        request = given(EndpointName=self.name, InferenceComponentName=self.component, **fields)
        if self.async_output and "SessionId" in fields:
            raise AwsError("An asynchronous endpoint has no sessions.")
        if self.async_output:
            return self._invoke_async(body, request, self.async_output, wait_s)
        waking = f"{self.name} has no instance ready. Waiting for one, which takes minutes..."
        for _ in self._tries(wait_s, waking):
            if reply := self._try_invoking(body, request):
                return reply
        raise AwsError(
            f"{self.name} has not woken in {wait_s:g} s. See --wait-s, and: stoker logs "
            f"--endpoint {self.name}"
        )

    def _try_invoking(self, body: bytes, request: Json) -> Reply | None:
        runtime = self.account.client("sagemaker-runtime")
        try:
            # At zero copies the refused call is itself what wakes the endpoint.
            with (
                ignoring_errors("ValidationError", saying="no capacity"),
                ignoring_errors("ModelNotReadyException"),
            ):
                reply = runtime.invoke_endpoint(Body=body, **request)
                about = map(reply.get, ("ContentType", "NewSessionId", "ClosedSessionId"))
                return Reply(reply["Body"].read(), *about)
        except runtime.exceptions.ModelError as error:
            if not (status := error.response.get("OriginalStatusCode")):
                raise AwsError(
                    f"The container gave no answer: {error.response['Error'].get('Message')}"
                ) from None
            raise ModelError(status, error.response.get("OriginalMessage", "").encode()) from None
        return None

    def _invoke_async(self, body: bytes, request: Json, output: Json, wait_s: float) -> Reply:
        s3 = self.account.client("s3")
        bucket, prefix = _place(output.get("S3OutputPath", ""))
        folder = prefix.rstrip("/").removesuffix("/outputs")
        payload = Place(bucket, f"{folder}/inputs/{uuid.uuid4()}".lstrip("/"))
        s3.put_object(
            Bucket=bucket, Key=payload.key, Body=body, **encryption(output.get("KmsKeyId"))
        )
        call = self.account.client("sagemaker-runtime").invoke_endpoint_async(
            InputLocation=payload.url,
            # The most that there is, so that the container's deadline is the one that counts.
            InvocationTimeoutSeconds=LIMITS[ASYNC].call_s,
            **request,
        )
        for _ in self._tries(wait_s, f"Waiting for the result at {call['OutputLocation']} ..."):
            reply = self._fetch(call["OutputLocation"])
            failure = None if reply else self._fetch(call.get("FailureLocation"))
            if reply or failure:
                with ignoring_denial():
                    s3.delete_object(Bucket=bucket, Key=payload.key)
            if reply:
                return reply
            if failure:
                raise _async_failure(failure.body)
        raise AwsError(
            f"No result has come in {wait_s:g} s. The call is still queued or running, and its "
            f"result will be at {call['OutputLocation']}"
        )

    def _fetch(self, url: str | None) -> Reply | None:
        if url:
            bucket, key = _place(url)
            with ignoring_errors("NoSuchKey"):
                found = self.account.client("s3").get_object(Bucket=bucket, Key=key)
                return Reply(found["Body"].read(), found.get("ContentType"))
        return None

    def _tries(self, wait_s: float, notice: str) -> Iterator[None]:
        """Yields at once, and then after ever longer pauses."""
        yield
        self.account.say(notice)
        pause_s = 0.5
        while wait_s > 0:
            self.account.sleep(min(pause_s, wait_s))
            wait_s, pause_s = wait_s - pause_s, min(2 * pause_s, _LONGEST_POLL_S)
            yield


def _place(url: str) -> Place:
    if not (place := parse_s3(url)):
        raise AwsError(f"The endpoint's results go to {url!r}, which is not an s3:// address.")
    return place


def _async_failure(text: bytes) -> Exception:
    """The host may wrap the container's reply in words of its own, and keeps no status."""
    if match := _OUR_ERROR.search(text):
        return ModelError(0, match[0], match[1].decode())
    words = " ".join(text.decode(errors="replace").split())
    return AwsError(f"The call failed: {shortened(words, 2048)}")
