"""Running a transform job on SageMaker. Its role and model are a stack that lasts as long."""

import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from stoker_aws import _model_data as model_data
from stoker_aws import _names as names
from stoker_aws._account import Account, AwsError, explaining, ignoring_denial, ignoring_errors
from stoker_aws._cloudwatch import Failed, Source, last_lines
from stoker_aws._deploy import Removal
from stoker_aws._hosting import Hosting
from stoker_aws._images import pin_image
from stoker_aws._instances import DEFAULT_INSTANCE_TYPE, Instance
from stoker_aws._job import CSV, Job
from stoker_aws._model_data import ModelData, parse_s3
from stoker_aws._resources import Json, Place, given, is_archive, model, role, tag_list
from stoker_aws._stack import BUCKET_TAG, MODE_TAG, Stack, StackFailed
from stoker_handler._for_server import SPLIT_TYPE_VARIABLE, bare_type

_POLL_S = 15
_CheckFile = Callable[[str, bytes], None]
_FILES_CHECKED, _OPENING = 10, f"bytes=0-{2**20 - 1}"
_RUNNING = ("InProgress", "Stopping")


@dataclass(frozen=True)
class TransformJob:
    """A local job's options, with the machines to spread it over. No I/O."""

    job: Job
    hosting: Hosting
    instance_count: int

    def __post_init__(self) -> None:
        self.template("", Place("", ""))  # Whatever it refuses is refused before any call.

    @property
    def instance(self) -> Instance:
        return Instance.parse(self.hosting.instance_type or DEFAULT_INSTANCE_TYPE)

    def template(self, name: str, data: Place) -> Json:
        job, hosting = self.job, self.hosting
        settings = {
            "endpoint_name": "transform",  # Each job's own name would be a new set of metrics.
            "deadline_s": f"{job.deadline_s:g}",  # The host does not tell the container of it.
            "device": "cuda" if self.instance.gpus else "cpu",
        }
        variables = {SPLIT_TYPE_VARIABLE: job.split_type, **hosting.env}
        environment, _ = hosting.configure(settings, variables)
        reads, writes = [data, _in_s3(job.input)], [_in_s3(job.output)]
        return {
            "AWSTemplateFormatVersion": "2010-09-09",
            "Description": "The model of a transform job, served by Stoker.",
            "Resources": {
                **role(hosting, [names.TRANSFORM_LOG_GROUP], reads, writes),
                "Model": model(hosting, data, environment, name),
            },
        }

    def request(self, name: str) -> Json:
        job, hosting, instance = self.job, self.hosting, self.instance
        processing = {
            "InputFilter": job.input_filter,
            "JoinSource": job.join_source,
            "OutputFilter": job.output_filter,
        }
        return given(
            TransformJobName=name,
            ModelName=name,
            BatchStrategy=job.batch_strategy,
            MaxConcurrentTransforms=job.max_concurrent,
            MaxPayloadInMB=job.max_payload_mb,
            ModelClientConfig={
                "InvocationsTimeoutInSeconds": job.timeout_s,
                "InvocationsMaxRetries": job.max_retries,
            },
            TransformInput=given(
                DataSource={"S3DataSource": {"S3DataType": "S3Prefix", "S3Uri": job.input}},
                ContentType=job.content_type,
                CompressionType=job.compression_type,
                SplitType=job.split_type,
            ),
            TransformOutput=given(
                S3OutputPath=job.output,
                Accept=job.accept,
                AssembleWith=job.assemble_with,
                KmsKeyId=hosting.kms_key,
            ),
            TransformResources=given(
                InstanceType=instance.type,
                InstanceCount=self.instance_count,
                TransformAmiVersion=hosting.ami or instance.transform_ami,
                VolumeKmsKeyId=None if instance.has_local_disk else hosting.kms_key,
            ),
            DataProcessing=processing if job.processes_data else None,
            Tags=tag_list(hosting.tags),
        )


def run_transform_job(
    account: Account, transform: TransformJob, data: ModelData, check_csv: _CheckFile
) -> None:
    """Submit the job and follow it to its end. An interruption stops it.

    `check_csv` gets the name and opening of a few files that the host would parse, and may raise.
    """
    name = f"transform-{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(2)}"
    if not is_archive(data.place(name, "").key):
        raise AwsError("A transform job needs a .tar.gz. Give one, or a local model to pack.")
    hosting = replace(transform.hosting, image=pin_image(account, transform.hosting.image))
    _check_input(account, transform, check_csv)
    bucket = hosting.bucket or model_data.default_bucket(account)
    place, stack = data.place(name, bucket), Stack(account, name)
    if data.is_local and not hosting.bucket:
        model_data.provide_default_bucket(account)
    data.provide(account, place, hosting.kms_key)
    tags = {**hosting.tags, MODE_TAG: "transform", BUCKET_TAG: bucket}
    try:
        stack.create(replace(transform, hosting=hosting).template(name, place), tags)
        account.client("sagemaker").create_transform_job(**transform.request(name))
    except (StackFailed, account.client("sagemaker").exceptions.ClientError):
        if stack.find():
            Removal.of(account, name).carry_out()
        raise
    except BaseException:  # Ctrl-C or a lost connection, so the job may or may not have begun.
        account.say(f"\nUnless the job {name} has begun, tidy up with: stoker delete {name}")
        raise
    account.say(f"Submitted {name}. For its log: stoker logs --follow --transform-job {name}")
    ended = _follow(account, name)
    try:
        with explaining():
            Removal.of(account, name).carry_out()
    except AwsError as error:  # The job's own outcome matters more.
        account.say(f"Warning: {error} Tidy up with: stoker delete {name}")
    if ended["TransformJobStatus"] != "Completed":
        reason = " ".join(ended.get("FailureReason", "").split())
        message = f"The job {name} ended as {ended['TransformJobStatus']}. {reason}".strip()
        raise Failed(message, last_lines(account, Source.of_transform_job(name), 0))


def _check_input(account: Account, transform: TransformJob, check_csv: _CheckFile) -> None:
    """Instances take minutes to start, and are paid for even if they find nothing to do."""
    bucket, prefix = _in_s3(transform.job.input)
    count = transform.instance_count
    listing = account.client("s3").list_objects_v2(Bucket=bucket, Prefix=prefix)
    objects = [each for each in listing.get("Contents", ()) if not each["Key"].endswith("/")]
    if not (files := len(objects)):
        raise AwsError(f"There are no files at {transform.job.input}.")
    if transform.job.reads_input and bare_type(transform.job.content_type) == CSV:
        for key in [each["Key"] for each in objects if each["Size"]][:_FILES_CHECKED]:
            with ignoring_denial():
                found = account.client("s3").get_object(Bucket=bucket, Key=key, Range=_OPENING)
                check_csv(key, found["Body"].read())
    if files < count:
        account.say(
            f"Warning: SageMaker gives each file to one instance, so {count - files} of the "
            f"{count} will be idle. Split the input into more files."
        )


def _follow(account: Account, name: str) -> Json:
    try:
        return _await_end(account, name)
    except KeyboardInterrupt:
        account.say(f"\nStopping {name}. If this is cut short, tidy up with: stoker delete {name}")
        with ignoring_errors("ValidationException"):  # It has just ended.
            account.client("sagemaker").stop_transform_job(TransformJobName=name)
        return _await_end(account, name)
    except Exception:
        account.say(f"The job goes on. When it has ended, tidy up with: stoker delete {name}")
        raise


def _await_end(account: Account, name: str) -> Json:
    describe, status = account.client("sagemaker").describe_transform_job, None
    while True:
        job: Json = describe(TransformJobName=name)
        if status != (status := job["TransformJobStatus"]):
            account.say(f"  {time.strftime('%H:%M:%S', time.gmtime())}  {name} {status}")
        if status not in _RUNNING:
            return job
        account.sleep(_POLL_S)


def _in_s3(address: str) -> Place:
    if not (place := parse_s3(address)):
        raise AwsError(
            f"On SageMaker, INPUT and OUTPUT are s3:// prefixes, and {address} is not one. "
            "`aws s3 sync` copies a folder there and back."
        )
    return place
