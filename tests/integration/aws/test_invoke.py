"""`stoker invoke --endpoint`. moto has only canned successes, and no components."""

import io
import json
from datetime import UTC, datetime

import pytest
from botocore.response import StreamingBody
from botocore.stub import ANY

from stoker.common._errors import Failure
from tests.integration.aws.conftest import ACCOUNT_ID, keys_in, tell_moto

ERROR_BODY = Failure("deadline_exceeded", 'Too "slow" \x1b[2J').body("abc-01").decode()
ERROR_LINE = 'Error: 504 deadline_exceeded: Too "slow" \\x1b[2J (request abc-01)'
NO_CAPACITY = "Inference Component has no capacity to process this request."
ASYNC = {"AsyncInferenceConfig": {"OutputConfig": {"S3OutputPath": "s3://mine/seg/outputs"}}}


@pytest.fixture
def payload(tmp_path):
    (tmp_path / "order.json").write_text("[1]")
    return tmp_path / "order.json"


@pytest.fixture
def create_endpoint(cloud, moto):
    def create(variant=None, **config):
        moto.s3.create_bucket(Bucket="mine")
        role = f"arn:aws:iam::{ACCOUNT_ID}:role/r"
        moto.sagemaker.create_model(ModelName="m", ExecutionRoleArn=role)
        variant = variant or {"InstanceType": "ml.g4dn.xlarge", "InitialInstanceCount": 1}
        variants = [{"VariantName": "AllTraffic", "ModelName": "m", **variant}]
        moto.sagemaker.create_endpoint_config(
            EndpointConfigName="c", ProductionVariants=variants, **config
        )
        moto.sagemaker.create_endpoint(EndpointName="seg", EndpointConfigName="c")

    return create


def add_reply(stub, **request):
    reply = {"Body": StreamingBody(io.BytesIO(b"[2]"), 3), "ContentType": "application/json"}
    fixed = {"EndpointName": "seg", "Body": b"[1]", "ContentType": "application/json"}
    stub.add_response("invoke_endpoint", reply, fixed | {"Accept": "*/*"} | request)


def stub_components(cloud, *names):
    arn, now = f"arn:aws:sagemaker:us-east-1:{ACCOUNT_ID}:thing/seg", datetime.now(UTC)
    endpoint = {"EndpointName": "seg", "EndpointArn": arn, "CreationTime": now}
    config = {"EndpointConfigName": "c", "EndpointConfigArn": arn, "CreationTime": now}
    stub = cloud.stub("sagemaker")
    state = {"EndpointConfigName": "c", "EndpointStatus": "InService", "LastModifiedTime": now}
    stub.add_response("describe_endpoint", endpoint | state)
    stub.add_response(
        "describe_endpoint_config", config | {"ProductionVariants": [{"VariantName": "v"}]}
    )
    component = endpoint | {
        "InferenceComponentArn": arn,
        "VariantName": "v",
        "LastModifiedTime": now,
    }
    listed = {"InferenceComponents": [component | {"InferenceComponentName": n} for n in names]}
    stub.add_response("list_inference_components", listed, {"EndpointNameEquals": "seg"})


def test_a_realtime_reply_is_printed(cloud, create_endpoint, payload, moto_url):
    create_endpoint()
    reply = {"Body": "[2]", "ContentType": "application/json"}
    reply |= {"InvokedProductionVariant": "v", "CustomAttributes": "a"}
    tell_moto(moto_url, "static/sagemaker/endpoint-results", {"results": [reply]})
    assert cloud.run("invoke", payload, "--endpoint=seg").stdout == "[2]"


def test_the_options_of_a_local_call_reach_the_endpoint(cloud, create_endpoint, payload, tmp_path):
    create_endpoint()
    stub = cloud.stub("sagemaker-runtime")
    add_reply(stub, Accept="text/csv", CustomAttributes="a=b;deadline_ms=500")
    options = ["--custom-attributes=a=b", "--deadline-ms=500", "-o", tmp_path / "out.csv"]
    cloud.run("invoke", payload, "--endpoint=seg", *options)
    assert (tmp_path / "out.csv").read_text() == "[2]"


@pytest.mark.parametrize(
    ("status", "line"),
    [(504, ERROR_LINE), (0, "Error: The container gave no answer: Timed out")],
    ids=["ours", "silence"],
)
def test_a_model_error_is_shown_as_our_own(cloud, create_endpoint, payload, status, line):
    create_endpoint()
    fields = {"OriginalStatusCode": status, "OriginalMessage": ERROR_BODY}
    cloud.stub("sagemaker-runtime").add_client_error(
        "invoke_endpoint", "ModelError", "Timed out", 424, modeled_fields=fields
    )
    assert cloud.refusal("invoke", payload, "--endpoint=seg") == line


def test_a_call_waits_for_a_component_to_wake(cloud, payload):
    stub_components(cloud, "only")
    stub = cloud.stub("sagemaker-runtime")
    for _ in range(3):
        stub.add_client_error("invoke_endpoint", "ValidationError", NO_CAPACITY)
    add_reply(stub, InferenceComponentName="only")
    result = cloud.run("invoke", payload, "--endpoint=seg")
    assert result.stdout == "[2]"
    assert result.stderr.count("Waiting") == 1
    assert cloud.pauses_s == [0.5, 1, 2]


def test_waiting_ends_and_other_refusals_are_not_waited_for(cloud, payload):
    stub = cloud.stub("sagemaker-runtime")
    call = ["invoke", payload, "--endpoint=seg", "--component=c", "--wait-s=1"]
    for _ in range(3):
        stub.add_client_error("invoke_endpoint", "ValidationError", NO_CAPACITY)
    assert "has not woken in 1 s" in cloud.refusal(*call)
    stub.add_client_error("invoke_endpoint", "ValidationError", "No such component")
    assert "No such component" in cloud.refusal(*call)
    assert sum(cloud.pauses_s) == 1


def test_several_components_need_a_choice(cloud, payload):
    stub_components(cloud, "a", "b")
    assert "--component. It has a, b." in cloud.refusal("invoke", payload, "--endpoint=seg")


def test_serverless_is_waited_for_and_its_payload_limit_is_named(cloud, create_endpoint, payload):
    create_endpoint({"ServerlessConfig": {"MemorySizeInMB": 2048, "MaxConcurrency": 1}})
    stub = cloud.stub("sagemaker-runtime")
    stub.add_client_error("invoke_endpoint", "ModelNotReadyException", http_status_code=429)
    add_reply(stub)
    assert cloud.run("invoke", payload, "--endpoint=seg").stdout == "[2]"
    payload.write_bytes(bytes(5 * 2**20))
    assert "takes 4 MB. --mode async" in cloud.refusal("invoke", payload, "--endpoint=seg")


def test_permission_to_invoke_is_enough_for_a_plain_endpoint(cloud, payload):
    cloud.stub("sagemaker").add_client_error("describe_endpoint", "AccessDeniedException")
    add_reply(cloud.stub("sagemaker-runtime"))
    assert cloud.run("invoke", payload, "--endpoint=seg").stdout == "[2]"


def test_an_unknown_endpoint_is_named(cloud, payload):
    line = cloud.refusal("invoke", payload, "--endpoint=seg")
    assert line == "Error: There is no endpoint seg in us-east-1."


def test_an_async_result_is_waited_for(cloud, moto, create_endpoint, payload):
    create_endpoint(**ASYNC)
    request = {"EndpointName": "seg", "ContentType": "application/json", "Accept": "*/*"}
    request |= {"InputLocation": ANY, "InvocationTimeoutSeconds": 3600}
    places = {"OutputLocation": "s3://mine/1.out", "FailureLocation": "s3://mine/1.error"}
    stub = cloud.stub("sagemaker-runtime")
    stub.add_response("invoke_endpoint_async", places, request)

    def answer_in_the_end():
        [key] = keys_in(moto, "mine")
        assert key.startswith("seg/inputs/")
        if len(cloud.pauses_s) == 3:
            sent = moto.s3.get_object(Bucket="mine", Key=key)["Body"].read()
            moto.s3.put_object(Bucket="mine", Key="1.out", Body=b"got " + sent)

    cloud.on_pause = answer_in_the_end
    assert cloud.run("invoke", payload, "--endpoint=seg").stdout == "got [1]"
    assert keys_in(moto, "mine") == ["1.out"]

    stub.add_response("invoke_endpoint_async", {"OutputLocation": "s3://mine/2.out"})
    line = cloud.refusal("invoke", payload, "--endpoint=seg", "--wait-s=0")
    assert line.endswith("will be at s3://mine/2.out")
    assert len(keys_in(moto, "mine")) == 2  # The queued call still needs its input.


@pytest.mark.parametrize(
    ("saved", "line"),
    [
        (ERROR_BODY, ERROR_LINE),
        (f'Received server error (504) with message "{ERROR_BODY}". See the log.', ERROR_LINE),
        (json.dumps("It\nexpired"), r'Error: The call failed: "It\nexpired"'),
    ],
    ids=["ours", "wrapped", "the host's"],
)
def test_an_async_failure_is_shown(cloud, create_endpoint, payload, moto_url, saved, line):
    create_endpoint(**ASYNC)
    results = {"results": [{"is_failure": True, "data": saved}]}
    tell_moto(moto_url, "static/sagemaker/async-endpoint-results", results)
    assert cloud.refusal("invoke", payload, "--endpoint=seg") == line
