"""One CloudFormation stack: making it match a template, removing it, and following either."""

import json
from collections.abc import Iterator, Mapping
from itertools import takewhile
from typing import NamedTuple

from stoker_aws import _names as names
from stoker_aws._account import Account, AwsError, ignoring_denial, ignoring_errors
from stoker_aws._deployed import Deployed
from stoker_aws._resources import Json, tag_list

# Every stack of ours has these. Unlike outputs, tags are still there after a failed creation.
MODE_TAG, BUCKET_TAG = "stoker:mode", "stoker:bucket"
_POLL_S = 5
_SUCCESSES = ("CREATE_COMPLETE", "UPDATE_COMPLETE", "DELETE_COMPLETE")


class StackFailed(AwsError):
    """The text has a line for each resource that failed."""


class State(NamedTuple):
    id: str
    status: str
    tags: dict[str, str]

    @property
    def is_whole(self) -> bool:
        """Every resource was made, so whatever has one of their names is the stack's own."""
        return self.status.startswith(("CREATE_COMPLETE", "UPDATE_"))

    @property
    def was_never_created(self) -> bool:
        """Such a stack cannot be updated, only deleted."""
        return self.status in ("ROLLBACK_COMPLETE", "ROLLBACK_FAILED", "CREATE_FAILED")


class Stack:
    def __init__(self, account: Account, name: str) -> None:
        self.name, self.endpoint_name = names.stack(name), name
        self._account = account
        self._client = account.client("cloudformation")
        self._last_event_id: str | None = None

    def find(self) -> State | None:
        with ignoring_errors("ValidationError", saying="does not exist"):
            state = self._state(self.name)
            if not {MODE_TAG, BUCKET_TAG} <= state.tags.keys():
                raise AwsError(
                    f"The stack {self.name} is not from `stoker deploy`. It is left alone."
                )
            return state
        return None

    def deployed(self, state: State) -> Deployed | None:
        """None if we may not read its template."""
        with ignoring_denial():
            body = self._client.get_template(StackName=state.id)["TemplateBody"]
            return Deployed(json.loads(body) if isinstance(body, str) else body)
        return None

    def remedy(self, status: str) -> str | None:
        """For a stack that is stuck."""
        where = f"--stack-name {self.name} --region {self._account.region}"
        return {
            "DELETE_FAILED": f"Its endpoint may still be billing. Mend the cause and run `stoker "
            f"delete {self.endpoint_name}` again. To leave a resource behind: aws cloudformation "
            f"delete-stack {where} --retain-resources NAME",
            "UPDATE_ROLLBACK_FAILED": "Mend the cause, and finish the rollback: aws cloudformation "
            f"continue-update-rollback {where}. If a resource cannot go back, add "
            f"--resources-to-skip NAME, or run `stoker delete {self.endpoint_name}`.",
        }.get(status)

    def create(self, template: Json, tags: Mapping[str, str]) -> None:
        self._account.say(f"Creating the stack {self.name}")
        self._follow(self._client.create_stack(**self._request(template, tags))["StackId"])

    def update(self, state: State, template: Json, tags: Mapping[str, str]) -> None:
        self._skip_past_events(state)
        with ignoring_errors("ValidationError", saying="No updates are to be performed"):
            self._client.update_stack(**self._request(template, tags))
            self._account.say(f"Updating the stack {self.name}")
            self._follow(state.id)
            return
        self._account.say("Nothing has changed.")

    def delete(self, state: State) -> None:
        self._skip_past_events(state)
        self._account.say(f"Deleting the stack {self.name}")
        self._client.delete_stack(StackName=state.id)
        self._follow(state.id)

    def _request(self, template: Json, tags: Mapping[str, str]) -> Json:
        return {
            "StackName": self.name,
            "TemplateBody": json.dumps(template),
            "Capabilities": ["CAPABILITY_IAM"],
            "Tags": tag_list(tags),
        }

    def _state(self, name_or_id: str) -> State:
        reply = self._client.describe_stacks(StackName=name_or_id)
        stack = reply["Stacks"][0]
        tags = {tag["Key"]: tag["Value"] for tag in stack.get("Tags", ())}
        return State(stack["StackId"], stack["StackStatus"], tags)

    def _follow(self, stack_id: str) -> None:
        failures: list[str] = []
        while True:
            status = self._state(stack_id).status  # First, so that no event can come after it.
            for event in self._new_events(stack_id):
                what, step = event["LogicalResourceId"], event["ResourceStatus"]
                reason = event.get("ResourceStatusReason", "")
                self._account.say(f"  {event['Timestamp']:%H:%M:%S}  {what:<16} {step}")
                # Some refusals are told only as the reason for a rollback.
                is_failure = step.endswith("FAILED") or ("ROLLBACK" in step and not failures)
                if is_failure and reason and not reason.endswith("cancelled"):
                    failures.append(f"{what}: {reason}")
            if not status.endswith("IN_PROGRESS"):
                break
            self._account.sleep(_POLL_S)
        if status not in _SUCCESSES:
            if any("validation" in each.lower() for each in failures):
                failures += self._validation_failures(stack_id)
            lines = [f"The stack {self.name} ended as {status}.", *failures, self.remedy(status)]
            raise StackFailed("\n".join(filter(None, lines)))

    def _validation_failures(self, stack_id: str) -> Iterator[str]:
        """The stack's own events say only that a check failed before any resource was made."""
        with ignoring_denial():
            found = self._client.describe_events(StackName=stack_id, Filters={"FailedEvents": True})
            for event in found["OperationEvents"]:
                if reason := event.get("ValidationStatusReason"):
                    yield f"{event.get('LogicalResourceId', self.name)}: {reason}"

    def _skip_past_events(self, state: State) -> None:
        self._last_event_id = next((each["EventId"] for each in self._events(state.id)), None)

    def _new_events(self, stack_id: str) -> list[Json]:
        """Oldest first."""
        events = list(
            takewhile(lambda e: e["EventId"] != self._last_event_id, self._events(stack_id))
        )
        if events:
            self._last_event_id = events[0]["EventId"]
        return events[::-1]

    def _events(self, stack_id: str) -> Iterator[Json]:
        """Newest first."""
        for page in self._client.get_paginator("describe_stack_events").paginate(
            StackName=stack_id
        ):
            yield from page["StackEvents"]
