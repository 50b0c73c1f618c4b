"""Unchanged boto3 and AWS CLI calls, pointed at a local server."""

import json
import subprocess
import sys

import boto3
import pytest
from botocore.config import Config
from botocore.exceptions import EventStreamError, ReadTimeoutError

from tests.harness import clean_environ, wait_for


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module()


@pytest.fixture(scope="module")
def runtime(server):
    return boto3.client("sagemaker-runtime", endpoint_url=server.url)


def order(do, **arguments):
    body = json.dumps({"do": do, **arguments}, default=str)
    return {"EndpointName": "any-name", "ContentType": "application/json", "Body": body}


def evaluate(expression):
    return order("evaluate", expression=expression)


ANSWER_ATTRIBUTES = "setattr(context, 'custom_attributes', context.custom_attributes + ';seen')"


def test_bytes_pass_unchanged_both_ways(runtime):
    body = bytes(range(256)) * 8192
    reply = runtime.invoke_endpoint(EndpointName="e", ContentType="image/png", Body=body)
    assert reply["Body"].read() == body
    assert reply["ContentType"] == "application/octet-stream"


def test_the_sdks_request_id_is_the_one_in_the_log(server, runtime):
    reply = runtime.invoke_endpoint(**order("identify"))
    assert server.event("request", request_id=reply["ResponseMetadata"]["RequestId"])


def test_custom_attributes_travel_both_ways(runtime):
    call = evaluate(ANSWER_ATTRIBUTES) | {"CustomAttributes": "trace=7"}
    assert runtime.invoke_endpoint(**call)["CustomAttributes"] == "trace=7;seen"
    streamed = runtime.invoke_endpoint_with_response_stream(**call)
    assert streamed["CustomAttributes"] == "trace=7;seen"


def test_headers_that_the_host_would_drop_are_dropped(runtime):
    reply = runtime.invoke_endpoint(**evaluate("context.set_response_header(0, 'X-Mine', '1')"))
    assert "x-mine" not in reply["ResponseMetadata"]["HTTPHeaders"]


@pytest.mark.parametrize("method", ["invoke_endpoint", "invoke_endpoint_with_response_stream"])
@pytest.mark.parametrize(
    ("call", "status", "code"),
    [
        (order("fail"), 500, "handler_error"),
        (order("identify") | {"Body": "{"}, 400, "bad_input"),
        (order("sleep") | {"CustomAttributes": "deadline_ms=50"}, 504, "deadline_exceeded"),
    ],
)
def test_a_failure_is_a_model_error_and_is_not_retried(runtime, method, call, status, code):
    runtime.invoke_endpoint(**order("identify"))  # So that the worker is free.
    with pytest.raises(runtime.exceptions.ModelError) as raised:
        getattr(runtime, method)(**call)
    error = raised.value.response
    assert error["OriginalStatusCode"] == status
    assert json.loads(error["OriginalMessage"])["error"]["code"] == code
    assert f"({status})" in str(raised.value)
    assert error["ResponseMetadata"]["HTTPStatusCode"] == 424
    assert error["ResponseMetadata"]["RetryAttempts"] == 0


def test_a_status_that_the_handler_sets_is_a_model_error_cut_to_2048_characters(runtime):
    with pytest.raises(runtime.exceptions.ModelError) as raised:
        runtime.invoke_endpoint(**evaluate("context.set_response_status(429) or 'x' * 9000"))
    assert raised.value.response["OriginalStatusCode"] == 429
    assert raised.value.response["OriginalMessage"] == ('{"value": "' + "x" * 9000)[:2048]


def test_copies_that_the_sdk_abandons_at_its_read_timeout_stop(server, runtime, tmp_path):
    config = Config(read_timeout=0.3, retries={"mode": "standard", "total_max_attempts": 3})
    impatient = boto3.client("sagemaker-runtime", endpoint_url=server.url, config=config)
    before = len(server.events("request_cancelled"))
    release, finished = tmp_path / "release", tmp_path / "finished"
    with pytest.raises(ReadTimeoutError):
        impatient.invoke_endpoint(**order("spin", until=release, finished=finished))
    wait_for(lambda: len(server.events("request_cancelled")) == before + 3, "three cancellations")
    # The only worker is free, although nothing has let any copy finish.
    assert json.load(runtime.invoke_endpoint(**order("identify"))["Body"])["pid"]
    assert not finished.exists()


def test_a_stream_arrives_chunk_by_chunk(runtime, tmp_path):
    call = order("stream", until=tmp_path / "go") | {"Accept": "application/jsonlines"}
    reply = runtime.invoke_endpoint_with_response_stream(**call)
    events = iter(reply["Body"])
    assert reply["ContentType"] == "application/jsonlines"
    assert next(events) == {"PayloadPart": {"Bytes": b'{"index": 0}\n'}}
    (tmp_path / "go").touch()
    assert [json.loads(event["PayloadPart"]["Bytes"])["index"] for event in events] == [1, 2]


def test_a_chunk_larger_than_an_event_may_be_is_split(runtime):
    reply = runtime.invoke_endpoint_with_response_stream(**order("stream", chunks=1, size=2**25))
    assert sum(len(event["PayloadPart"]["Bytes"]) for event in reply["Body"]) == 2**25


def test_either_call_takes_either_kind_of_handler(runtime):
    streamed = runtime.invoke_endpoint_with_response_stream(**order("say", text="hi"))["Body"]
    assert list(streamed) == [{"PayloadPart": {"Bytes": b'{"text": "hi"}'}}]
    assert runtime.invoke_endpoint(**order("stream", size=2))["Body"].read() == b"xxxxxx"


def test_a_failure_in_mid_stream_is_a_model_stream_error(runtime):
    events = iter(
        runtime.invoke_endpoint_with_response_stream(**order("stream", fail_at=1))["Body"]
    )
    assert "PayloadPart" in next(events)
    with pytest.raises(EventStreamError, match=r"ModelStreamError.*the stream broke"):
        next(events)


def test_a_stream_that_stalls_says_that_its_time_was_exceeded(server, tmp_path):
    server.worker_pid()
    reply = server.post(
        order("stream", until=tmp_path / "never")["Body"],
        "application/json",
        path="/endpoints/e/invocations-response-stream",
        headers={"X-Amzn-SageMaker-Custom-Attributes": "deadline_ms=1500"},
    )
    assert b'"ErrorCode":"ModelInvocationTimeExceeded"' in reply.body  # boto3 hides this field.


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (order("stream", fail_at=1), "the stream broke"),
        (order("stream", chunks=10**9, size=2**20), "InvokeEndpointWithResponseStream"),
    ],
)
def test_a_broken_or_endless_stream_is_never_taken_for_a_whole_reply(runtime, call, text):
    with pytest.raises(runtime.exceptions.ModelError, match=text):
        runtime.invoke_endpoint(**call)


def test_closing_a_stream_stops_its_generator(runtime, tmp_path):
    call = order("stream", until=tmp_path / "never", closed=tmp_path / "closed")
    body = runtime.invoke_endpoint_with_response_stream(**call)["Body"]
    next(iter(body))
    assert not (tmp_path / "closed").exists()
    body.close()
    wait_for((tmp_path / "closed").exists, "the generator to close", limit_s=30)  # < deadline_s


def test_the_aws_cli_finds_the_server_through_the_environment(server, tmp_path):
    (tmp_path / "in").write_text(evaluate(f"{ANSWER_ATTRIBUTES} or 6 * 7")["Body"])
    printed = subprocess.check_output(
        [
            *(sys.executable, "-m", "awscli", "sagemaker-runtime", "invoke-endpoint"),
            *("--endpoint-name=e", "--content-type=application/json", "--custom-attributes=a"),
            *(f"--body=fileb://{tmp_path}/in", "--output=json", tmp_path / "out"),
        ],
        env=clean_environ(AWS_ENDPOINT_URL_SAGEMAKER_RUNTIME=server.url),
    )
    assert json.loads(printed)["CustomAttributes"] == "a;seen"
    assert json.loads((tmp_path / "out").read_text())["value"] == 42


@pytest.mark.parametrize("header", ["Session-Id", "New-Session-Id"])
def test_a_new_sessions_id_reaches_the_caller(runtime, header):
    session = "a1; Expires=2030-01-01T00:00:00Z"
    call = evaluate(f"context.set_response_header(0, 'X-Amzn-SageMaker-{header}', {session!r})")
    assert runtime.invoke_endpoint(**call, SessionId="NEW_SESSION")["NewSessionId"] == session
