"""`stoker transform --on-sagemaker`. moto's jobs are complete at once, and move no data."""

import re
from datetime import UTC, datetime

import pytest
from botocore.exceptions import ClientError
from botocore.stub import ANY

from stoker_aws._cloudwatch import now_ms
from tests.integration.aws.conftest import ACCOUNT_ID, IMAGE, keys_in, put_lines

ARN = f"arn:aws:sagemaker:us-east-1:{ACCOUNT_ID}:transform-job/job"
SOURCE = {"S3DataSource": {"S3DataType": "S3Prefix", "S3Uri": "s3://data/in/"}}


@pytest.fixture
def command(moto, model, push_image):
    moto.s3.create_bucket(Bucket="data")
    for name in ("a.csv", "b.csv"):
        moto.s3.put_object(Bucket="data", Key=f"in/{name}", Body=b"1,2\n")
    there = ["--on-sagemaker", f"--model={model}", f"--image={IMAGE}"]
    return ["transform", "s3://data/in/", "s3://data/out/", *there]


def add_status(stub, status, **fields):
    job = {
        "TransformJobName": "job",
        "TransformJobArn": ARN,
        "TransformJobStatus": status,
        "ModelName": "m",
        "TransformInput": {"DataSource": SOURCE},
        "TransformResources": {"InstanceType": "ml.g5.xlarge", "InstanceCount": 1},
        "CreationTime": datetime.now(UTC),
    }
    stub.add_response("describe_transform_job", job | fields)


def assert_nothing_is_left(moto):
    assert moto.sagemaker.list_models()["Models"] == moto.iam.list_roles()["Roles"] == []
    assert [bucket["Name"] for bucket in moto.s3.list_buckets()["Buckets"]] == ["data"]
    assert keys_in(moto, "data") == ["in/a.csv", "in/b.csv"]


def test_a_job_is_submitted_and_tidied_up_after(cloud, moto, command):
    result = cloud.run(*command, "--instance-count=3")
    [job] = moto.sagemaker.list_transform_jobs()["TransformJobSummaries"]
    found = moto.sagemaker.describe_transform_job(TransformJobName=job["TransformJobName"])
    assert found["TransformResources"]["InstanceCount"] == 3
    assert "1 of the 3 will be idle" in result.stderr
    assert "s3://data/out/" in result.stdout
    assert_nothing_is_left(moto)


def test_a_join_that_sagemaker_would_misread_is_not_submitted(cloud, moto, command):
    moto.s3.put_object(Bucket="data", Key="in/b.csv", Body=b"7;1,5;2\n")
    options = "--content-type=text/csv --split-type=Line --assemble-with=Line --input-filter=$[1:]"
    assert "in/b.csv has ';' between" in cloud.refusal(*command, *options.split())
    assert_nothing_is_left(moto)


def test_every_option_of_a_local_run_reaches_the_job(cloud, moto, command, push_image):
    request = {
        "TransformJobName": ANY,
        "ModelName": ANY,
        "BatchStrategy": "SingleRecord",
        "MaxConcurrentTransforms": 4,
        "MaxPayloadInMB": 0,
        "ModelClientConfig": {"InvocationsTimeoutInSeconds": 1200, "InvocationsMaxRetries": 0},
        "TransformInput": {
            "DataSource": SOURCE,
            "ContentType": "text/csv",
            "CompressionType": "Gzip",
            "SplitType": "Line",
        },
        "TransformOutput": {
            "S3OutputPath": "s3://data/out/",
            "Accept": "text/csv",
            "AssembleWith": "Line",
        },
        "TransformResources": {
            "InstanceType": "ml.g5.xlarge",
            "InstanceCount": 2,
            "TransformAmiVersion": "al2-ami-sagemaker-batch-gpu-580",
        },
        "DataProcessing": {
            "InputFilter": "$[1:]",
            "JoinSource": "Input",
            "OutputFilter": "$[0,-1]",
        },
        "Tags": [{"Key": "team", "Value": "ml"}],
    }
    stub = cloud.stub("sagemaker")
    stub.add_response("create_transform_job", {"TransformJobArn": ARN}, request)
    for status in ("InProgress", "InProgress", "Completed"):
        add_status(stub, status)
    named, models = [], []
    cloud.account.client("sagemaker").meta.events.register(
        "provide-client-params.*.CreateTransformJob", lambda params, **_: named.append(params)
    )

    def read_model():  # From the template, since moto ignores a model's name.
        stack = f"stoker-{named[0]['TransformJobName']}"
        template = moto.cloudformation.get_template(StackName=stack)["TemplateBody"]
        models.append(template["Resources"]["Model"]["Properties"])

    cloud.on_pause = read_model
    options = """--instance-count=2 --batch-strategy=SingleRecord --max-concurrent=4 --tag=team=ml
        --max-payload-mb=0 --timeout-s=1200 --max-retries=0 --content-type=text/csv --workers=2
        --accept=text/csv --compression-type=Gzip --split-type=Line --assemble-with=Line
        --input-filter=$[1:] --join-source=Input --output-filter=$[0,-1]"""

    assert cloud.run(*command, *options.split()).stderr.count("InProgress") == 1

    assert models[0]["ModelName"] == named[0]["ModelName"]
    assert models[0]["PrimaryContainer"]["Image"] == push_image.address
    variables = models[0]["PrimaryContainer"]["Environment"]
    assert variables["TRANSFORM_SPLIT_TYPE"] == "Line"
    assert (variables["STOKER_DEADLINE_S"], variables["STOKER_WORKERS"]) == ("1190", "2")


def test_a_failed_job_shows_the_reason_and_its_own_last_events(cloud, moto, command):
    stub = cloud.stub("sagemaker")
    stub.add_response("create_transform_job", {"TransformJobArn": ARN})
    add_status(stub, "InProgress")
    add_status(stub, "Failed", FailureReason="AlgorithmError: See job logs")

    def write_logs():
        [stack] = moto.cloudformation.describe_stacks()["Stacks"]
        name = stack["StackName"].removeprefix("stoker-")
        for job, line in ((name, "in/b.csv: Bad HTTP status"), (f"{name}-2", "another job")):
            put_lines(moto, "/aws/sagemaker/TransformJobs", f"{job}/i-1/data-log", [line], now_ms())

    cloud.on_pause = write_logs
    told = cloud.run(*command, status=1).stderr
    assert told.endswith("ended as Failed. AlgorithmError: See job logs\n")
    assert "in/b.csv: Bad HTTP status" in told
    assert "another job" not in told
    assert_nothing_is_left(moto)
    assert len(moto.logs.describe_log_groups()["logGroups"]) == 1


def test_an_interruption_stops_the_job(cloud, moto, command):
    stub = cloud.stub("sagemaker")
    stub.add_response("create_transform_job", {"TransformJobArn": ARN})
    add_status(stub, "InProgress")
    stub.add_response("stop_transform_job", {}, {"TransformJobName": ANY})
    add_status(stub, "Stopped")

    def interrupt():
        raise KeyboardInterrupt

    cloud.on_pause = interrupt
    assert "ended as Stopped" in cloud.refusal(*command)
    assert_nothing_is_left(moto)


def test_an_interruption_before_the_job_says_what_is_left(cloud, moto, command):
    def interrupt(**_):
        raise KeyboardInterrupt

    events = cloud.account.client("sagemaker").meta.events
    events.register("provide-client-params.*.CreateTransformJob", interrupt)
    name = re.search(r"stoker delete (\S+)", cloud.run(*command, status=1).stderr)[1]
    cloud.run("delete", name, "--yes")
    assert_nothing_is_left(moto)


def test_a_failure_to_tidy_up_does_not_hide_that_the_job_succeeded(cloud, command):
    def deny(**_):
        raise ClientError({"Error": {"Code": "AccessDenied", "Message": "No"}}, "DeleteStack")

    events = cloud.account.client("cloudformation").meta.events
    events.register("provide-client-params.*.DeleteStack", deny)
    result = cloud.run(*command)
    assert re.search("Warning: AWS denied DeleteStack.*stoker delete transform-", result.stderr)
    assert "s3://data/out/" in result.stdout


def test_a_job_that_is_refused_leaves_nothing(cloud, moto, command):
    stub = cloud.stub("sagemaker")
    stub.add_client_error("create_transform_job", "ResourceLimitExceeded", "The quota is 0")
    assert "The quota is 0" in cloud.refusal(*command)
    assert_nothing_is_left(moto)


def test_mistakes_are_refused_before_anything_is_made(cloud, command):
    _, source, target, *there = command
    assert "aws s3 sync" in cloud.refusal("transform", "folder", target, *there)
    assert "no files at" in cloud.refusal("transform", f"{source}x", target, *there)
    assert "needs a .tar.gz" in cloud.refusal(*command, "--model=s3://data/model/")
    assert "--skip-finished is not for" in cloud.run(*command, "--skip-finished", status=2).stderr
    here = ["transform", source, target, "--model=m", "--instance-count=2"]
    assert "--instance-count needs --on-sagemaker" in cloud.run(*here, status=2).stderr
    assert not [action for action in cloud.actions if "Create" in str(action)]
