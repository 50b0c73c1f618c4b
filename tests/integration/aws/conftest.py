"""An AWS account that is moto on a loopback port, and botocore's Stubber where moto falls short."""

import json
import logging
import re
import urllib.request
from contextlib import ExitStack

import boto3
import pytest
from botocore.stub import Stubber
from click.testing import CliRunner

from stoker.cli._aws import say
from stoker.cli._main import main
from stoker_aws._account import Account
from tests.harness import ROOT, make_model
from tests.local_aws import local_aws

ACCOUNT_ID = "123456789012"
IMAGE = f"{ACCOUNT_ID}.dkr.ecr.us-east-1.amazonaws.com/stoker:latest"
BUCKET = f"stoker-us-east-1-{ACCOUNT_ID}"
DOCKER_MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"
_SESSION = boto3.Session("testing", "testing", region_name="us-east-1")
# Where IAM's name for a call is not the API's.
_ACTIONS = {
    "monitoring:DescribeAlarms": "cloudwatch:DescribeAlarms",
    "monitoring:GetMetricData": "cloudwatch:GetMetricData",
    "s3:HeadBucket": "s3:ListBucket",
    "s3:ListObjectsV2": "s3:ListBucket",
    "sts:GetCallerIdentity": None,
}


class Cloud:
    """Runs `stoker` commands in this process, against an account whose pauses take no time."""

    def __init__(self, stubs):
        self.pauses_s = []
        self.on_pause = lambda: None
        self.actions = []
        self.account = Account(None, None, say, self._pause)
        self.account.session.events.register("before-parameter-build", self._note_call)
        self._stubs = stubs

    def run(self, *arguments, status=0, **options):
        arguments = list(map(str, arguments))
        runner = CliRunner()
        result = runner.invoke(main, arguments, obj=self.account, catch_exceptions=False, **options)
        assert result.exit_code == status, result.output
        return result

    def refusal(self, *arguments, **options):
        """The one line that a failed command ends with."""
        last = self.run(*arguments, status=1, **options).stderr.splitlines()[-1]
        assert last.startswith("Error: "), last
        return last

    def stub(self, service):
        """From now on the commands' calls to this service get only what is queued, in order."""
        stubber = self._stubs.enter_context(Stubber(self.account.client(service)))
        self._stubs.callback(stubber.assert_no_pending_responses)
        return stubber

    def _pause(self, seconds):
        self.pauses_s.append(seconds)
        assert len(self.pauses_s) < 1000, "the command is waiting for ever"
        self.on_pause()

    def _note_call(self, model, **_):
        action = f"{model.service_model.signing_name}:{model.name}"
        self.actions.append(_ACTIONS.get(action, action))


@pytest.fixture(scope="session")
def moto_url():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    with local_aws() as url:
        yield url


@pytest.fixture(scope="session")
def documented_actions():
    page = (ROOT / "docs/reference/aws.md").read_text()
    policy = json.loads(re.search(r"```json\n(.*?)```", page, re.DOTALL)[1])
    return {action for statement in policy["Statement"] for action in statement["Action"]}


@pytest.fixture
def cloud(moto_url, documented_actions, monkeypatch, tmp_path):
    monkeypatch.setenv("AWS_ENDPOINT_URL", moto_url)
    for variable in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(variable, str(tmp_path / "absent"))
    tell_moto(moto_url, "reset", {})
    with ExitStack() as stubs:
        cloud = Cloud(stubs)
        # Reading the services' descriptions afresh would be most of each test's time.
        shared = _SESSION._session.get_component("data_loader")
        cloud.account.session._session.register_component("data_loader", shared)
        yield cloud
    assert set(filter(None, cloud.actions)) <= documented_actions, "see docs/reference/aws.md"


@pytest.fixture(scope="session")
def moto(moto_url):
    """Clients of the tests' own, to arrange and inspect the account. They are never stubbed."""

    class Clients:
        def __getattr__(self, service):
            name = service.replace("_", "-")
            setattr(self, service, _SESSION.client(name, endpoint_url=moto_url))
            return getattr(self, service)

    return Clients()


@pytest.fixture
def model(tmp_path):
    return make_model(tmp_path / "model", "puppet")


@pytest.fixture
def push_image(cloud, moto):
    """Puts IMAGE in ECR, and then again whenever it is called. Gives the address by digest."""
    moto.ecr.create_repository(repositoryName="stoker")

    def push(content="first", media_type=DOCKER_MANIFEST):
        layers = [{"digest": f"sha256:{content}", "size": 1}]
        manifest = json.dumps({"schemaVersion": 2, "mediaType": media_type, "layers": layers})
        pushed = moto.ecr.put_image(
            repositoryName="stoker", imageManifest=manifest, imageTag="latest"
        )
        push.address = IMAGE.replace(":latest", f"@{pushed['image']['imageId']['imageDigest']}")
        return push.address

    push()
    return push


def tell_moto(moto_url, path, body):
    request = urllib.request.Request(
        f"{moto_url}/moto-api/{path}",
        json.dumps(body).encode(),
        {"Content-Type": "application/json"},
    )
    urllib.request.urlopen(request).close()


def put_lines(moto, group, stream, lines, time_ms):
    if not moto.logs.describe_log_groups(logGroupNamePrefix=group)["logGroups"]:
        moto.logs.create_log_group(logGroupName=group)
    known = moto.logs.describe_log_streams(logGroupName=group)["logStreams"]
    if stream not in [each["logStreamName"] for each in known]:
        moto.logs.create_log_stream(logGroupName=group, logStreamName=stream)
    events = [{"timestamp": time_ms, "message": line} for line in lines]
    reply = moto.logs.put_log_events(logGroupName=group, logStreamName=stream, logEvents=events)
    assert not reply.get("rejectedLogEventsInfo")


def keys_in(moto, bucket):
    return [each["Key"] for each in moto.s3.list_objects_v2(Bucket=bucket).get("Contents", ())]
