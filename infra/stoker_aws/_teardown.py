"""Removing an endpoint in an order that leaves nothing running."""

from collections.abc import Callable

from stoker_aws._account import Account, AwsError, ignoring_denial, ignoring_errors

_POLL_S = 15
_LONGEST_WAIT_S = 3600
_CLEAN_UP_S = 300  # AWS says "a few minutes", and gives no sign of the end.
_CHANGING = ("Creating", "Updating", "SystemUpdating", "RollingBack", "Deleting")


class Teardown:
    def __init__(self, account: Account, name: str, *, has_component: bool) -> None:
        self._account, self._name, self._has_component = account, name, has_component
        self._client = account.client("sagemaker")

    def await_rest(self) -> None:
        """SageMaker refuses to delete what is changing, as an endpoint is while it wakes."""
        self._await(lambda: not {self._endpoint(), self._component()} & {*_CHANGING})

    def delete_ahead_of_role(self) -> None:
        if self._component():
            self._client.delete_inference_component(InferenceComponentName=self._name)
            self.await_rest()
        if self._endpoint():
            self._account.say(f"Deleting the endpoint {self._name}")
            self._client.delete_endpoint(EndpointName=self._name)
            self.await_rest()
            self._account.say(
                f"Waiting {_CLEAN_UP_S // 60} minutes, while SageMaker uses the role to release "
                "its key and network interfaces"
            )
            self._account.sleep(_CLEAN_UP_S)

    def check_it_has_gone(self) -> None:
        if (status := self._endpoint()) not in (None, "Deleting"):
            raise AwsError(
                f"The stack has gone, but an endpoint {self._name} is still {status}, and may be "
                f"billing. Run: aws sagemaker delete-endpoint --endpoint-name {self._name} "
                f"--region {self._account.region}"
            )

    def _await(self, condition: Callable[[], bool]) -> None:
        for waited_s in range(0, _LONGEST_WAIT_S, _POLL_S):
            if condition():
                return
            if not waited_s:
                self._account.say(f"{self._name} is changing. Waiting until it has finished...")
            self._account.sleep(_POLL_S)
        raise AwsError(f"{self._name} is still changing, and still billing. Try again later.")

    def _endpoint(self) -> str | None:
        with ignoring_denial(), ignoring_errors("ValidationException", saying="Could not find"):
            return str(self._client.describe_endpoint(EndpointName=self._name)["EndpointStatus"])
        return None

    def _component(self) -> str | None:
        with ignoring_denial(), ignoring_errors("ValidationException", saying="Could not find"):
            if self._has_component and self._endpoint():
                found = self._client.describe_inference_component(InferenceComponentName=self._name)
                return str(found["InferenceComponentStatus"])
        return None
