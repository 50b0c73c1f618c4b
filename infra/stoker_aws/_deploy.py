"""Deploying an endpoint, and removing all that a deployment made."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from stoker_aws import _model_data as model_data
from stoker_aws import _names as names
from stoker_aws._account import Account, AwsError, ignoring_errors
from stoker_aws._cloudwatch import Failed, Source, has_group, last_lines, now_ms
from stoker_aws._deployed import Change, Deployed
from stoker_aws._deployment import ASYNC, LIMITS, SCALE_TO_ZERO, Deployment
from stoker_aws._hosting import check_name
from stoker_aws._images import pin_image
from stoker_aws._model_data import ModelData
from stoker_aws._resources import Json
from stoker_aws._stack import BUCKET_TAG, MODE_TAG, Stack, StackFailed, State
from stoker_aws._stack_template import endpoint_stack_template, log_groups
from stoker_aws._teardown import Teardown

_SCALED_TYPE_TAG = "stoker:autoscaled-instance-type"
# What SageMaker cannot change in place, and the bucket, which `delete` must be able to find.
_FIXED_TAGS = {MODE_TAG: "--mode", _SCALED_TYPE_TAG: "--instance-type", BUCKET_TAG: "--bucket"}


def template_without_aws(deployment: Deployment, model: ModelData) -> Json:
    bucket = deployment.hosting.bucket or names.default_bucket()
    return endpoint_stack_template(deployment, model.place(deployment.name, bucket), bucket)


def deploy_endpoint(
    account: Account,
    deployment: Deployment,
    model: ModelData,
    build_image: Callable[[], str] | None,
    review: Callable[[list[Change]], None],
) -> None:
    """`build_image` gives the image to use instead. `review` may raise, to stop an update."""
    name, hosting = deployment.name, deployment.hosting
    template_without_aws(deployment, model)  # Whatever it refuses is refused before any call.
    image = None if build_image else pin_image(account, hosting.image)
    bucket = hosting.bucket or model_data.default_bucket(account)
    place = model.place(name, bucket)
    tags = {**hosting.tags, MODE_TAG: deployment.mode, BUCKET_TAG: bucket}
    if deployment.has_fixed_instance_type:
        tags[_SCALED_TYPE_TAG] = deployment.instance.type
    groups = list(log_groups(name, deployment.mode).values())

    stack = Stack(account, name)
    state = stack.find()
    if state and state.was_never_created:
        account.say(f"The last attempt to create {name} failed. Clearing it away.")
        keep_uploads = state.tags[BUCKET_TAG] == bucket
        Removal.of(account, name, keep_uploads=keep_uploads).carry_out()
        state = None
    before = _check_update(account, stack, state, deployment, tags) if state else None
    if not state:
        _check_logs_are_free(account, groups)

    if build_image:
        image = build_image()
    pinned = replace(deployment, hosting=replace(hosting, image=str(image)))
    template = endpoint_stack_template(pinned, place, bucket, before)
    if before:
        review(before.changes_to(template))
    if not hosting.bucket and (model.is_local or deployment.mode == ASYNC):
        model_data.provide_default_bucket(account)
    model.provide(account, place, hosting.kms_key)
    if not hosting.bucket and not model.is_local and deployment.mode == ASYNC:
        model_data.claim_default_bucket(account, name)
    started_at_ms = now_ms()
    try:
        if state:
            stack.update(state, template, tags)
        else:
            stack.create(template, tags)
    except StackFailed as error:
        raise Failed(str(error), last_lines(account, Source(groups[-1]), started_at_ms)) from None


def _check_update(
    account: Account, stack: Stack, state: State, deployment: Deployment, tags: dict[str, str]
) -> Deployed | None:
    """Refuse an update that is sure to fail. Gives what is deployed now, if that can be read."""
    name = deployment.name
    if state.status.endswith("IN_PROGRESS"):
        raise AwsError(f"The stack of {name} is {state.status}. Try again when that has ended.")
    if remedy := stack.remedy(state.status):
        raise AwsError(f"The stack of {name} is {state.status}. {remedy}")
    had, before = dict(state.tags), stack.deployed(state)
    if not before:
        account.say("Warning: without cloudformation:GetTemplate, the changes cannot be shown.")
    elif had[MODE_TAG] == SCALE_TO_ZERO:  # Older stacks lack the tag unless they are autoscaled.
        had.setdefault(_SCALED_TYPE_TAG, before.options.get("--instance-type", ""))
    for tag, flag in _FIXED_TAGS.items():
        if had.get(tag) and had[tag] != tags.get(tag, deployment.instance.type):
            raise AwsError(
                f"{name} was deployed with {flag} {had[tag]}, which cannot be changed in place. "
                f"Deploy under another --name, or run `stoker delete {name}` first."
            )
    return before


def _check_logs_are_free(account: Account, groups: list[str]) -> None:
    for group in groups:
        if has_group(account, group):
            raise AwsError(
                f"The log group {group} is there already, from another endpoint. Choose another "
                f"--name, or run: aws logs delete-log-group --log-group-name {group}"
            )


@dataclass(frozen=True)
class Removal:
    """All that `stoker deploy` made under one name. Nothing goes until `carry_out`."""

    account: Account
    stack: Stack
    state: State
    log_groups: list[str]
    uploads: list[str] | None  # None leaves the bucket alone.

    @staticmethod
    def of(account: Account, name: str, *, keep_uploads: bool = False) -> "Removal":
        check_name(name)
        stack = Stack(account, name)
        if not (state := stack.find()):
            raise AwsError(f"Nothing called {name} is deployed in {account.region}.")
        mode, bucket = state.tags[MODE_TAG], state.tags[BUCKET_TAG]
        # A transform job's stack has none: all jobs share one group.
        groups = list(log_groups(name, mode).values()) if mode in LIMITS else []
        uploads = None if keep_uploads else model_data.uploads(account, name, bucket)
        return Removal(account, stack, state, groups, uploads)

    def describe(self) -> list[str]:
        mode, bucket = self.state.tags[MODE_TAG], self.state.tags[BUCKET_TAG]
        holding = f"its {mode} endpoint" if mode in LIMITS else "a transform job's model"
        things = [
            f"the stack {self.stack.name}, with {holding}",
            *(f"the log group {group}" for group in self.log_groups),
            *(f"s3://{bucket}/{key}" for key in self.uploads or ()),
        ]
        if bucket == model_data.default_bucket(self.account):
            things.append(f"the bucket {bucket}, if Stoker made it and it is then empty")
        return things

    def carry_out(self) -> None:
        mode, name = self.state.tags[MODE_TAG], self.stack.endpoint_name
        teardown = Teardown(self.account, name, has_component=mode == SCALE_TO_ZERO)
        # A creation may have failed because the name was taken, and that endpoint is not ours.
        if may_be_ours := mode in LIMITS and not self.state.was_never_created:
            teardown.await_rest()
            deployed = self.stack.deployed(self.state) if self.state.is_whole else None
            if deployed and deployed.needs_role_for_clean_up:
                teardown.delete_ahead_of_role()
        self.stack.delete(self.state)
        for group in self.log_groups:
            with ignoring_errors("ResourceNotFoundException"):
                self.account.client("logs").delete_log_group(logGroupName=group)
        if self.uploads is not None:
            model_data.remove_uploads(self.account, self.state.tags[BUCKET_TAG], self.uploads)
        if may_be_ours:
            teardown.check_it_has_gone()
