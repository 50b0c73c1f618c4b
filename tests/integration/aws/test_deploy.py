"""`stoker deploy` and `stoker delete`. moto makes the role, model, endpoint, log groups and
dashboard. It never fails, takes time or hosts a component: for those, CloudFormation is stubbed."""

import io
import json
import os
import re
import subprocess
import tarfile
from datetime import UTC, datetime
from pathlib import Path

import pytest
from botocore.stub import ANY

from stoker_aws._cloudwatch import Source, last_lines, now_ms
from tests.harness import STOKER, clean_environ, make_model
from tests.integration.aws.conftest import ACCOUNT_ID, BUCKET, IMAGE, keys_in, put_lines
from tests.integration.stand_ins import DIGEST, DOCKER_STAND_IN, DOCKER_V2, Script

pytestmark = pytest.mark.filterwarnings("ignore:Tried to parse AWS")

GROUP = "/aws/sagemaker/Endpoints/seg"
STACK_ID = f"arn:aws:cloudformation:us-east-1:{ACCOUNT_ID}:stack/stoker-seg/1"
TAGS = [
    {"Key": "stoker:mode", "Value": "realtime"},
    {"Key": "stoker:bucket", "Value": BUCKET},
    {"Key": "stoker:autoscaled-instance-type", "Value": "ml.g4dn.xlarge"},
]


@pytest.fixture
def deploy(cloud, model, push_image):
    def run(*options, mode="realtime", source=model, name="seg", how=cloud.run, **expected):
        # moto knows of no newer GPU.
        machine = [] if mode == "serverless" else ["--instance-type=ml.g4dn.xlarge"]
        flags = [f"--name={name}", f"--image={IMAGE}", f"--mode={mode}", *machine, *options]
        return how("deploy", source, *flags, **expected)

    return run


def container(moto):
    [model] = moto.sagemaker.list_models()["Models"]
    return moto.sagemaker.describe_model(ModelName=model["ModelName"])["PrimaryContainer"]


def deployed(moto):
    return moto.cloudformation.get_template(StackName="stoker-seg")["TemplateBody"]["Resources"]


def unpacked(moto, url):
    bucket, _, key = url.removeprefix("s3://").partition("/")
    data = moto.s3.get_object(Bucket=bucket, Key=key)["Body"].read()
    with tarfile.open(fileobj=io.BytesIO(data), mode="r:gz") as tar:
        assert all(member.isfile() and member.mode & 0o004 for member in tar)
        return {member.name: tar.extractfile(member).read() for member in tar}


def inventory(moto):
    return {
        "endpoints": len(moto.sagemaker.list_endpoints()["Endpoints"]),
        "models": len(moto.sagemaker.list_models()["Models"]),
        "roles": len(moto.iam.list_roles()["Roles"]),
        "dashboards": len(moto.cloudwatch.list_dashboards()["DashboardEntries"]),
        "buckets": len(moto.s3.list_buckets()["Buckets"]),
        "log groups": len(moto.logs.describe_log_groups()["logGroups"]),
    }


@pytest.mark.parametrize("mode", ["realtime", "async", "serverless"])
def test_a_deployment_comes_and_goes_whole(cloud, moto, deploy, model, push_image, mode):
    result = deploy(mode=mode)

    assert "CREATE_COMPLETE" in result.stderr
    assert "stoker invoke FILE --endpoint seg" in result.stdout
    assert inventory(moto) == dict.fromkeys(inventory(moto), 1)
    assert moto.logs.describe_log_groups()["logGroups"][0]["retentionInDays"] == 30
    assert container(moto)["Image"] == push_image.address
    files = unpacked(moto, container(moto)["ModelDataUrl"])
    assert files["code/inference.py"] == (model / "code" / "inference.py").read_bytes()

    cloud.run("delete", "seg", input="y\n")
    assert inventory(moto) == dict.fromkeys(inventory(moto), 0)


def test_deploying_again_updates_the_model_and_the_image(moto, deploy, model, push_image):
    deploy()
    assert "Uploading" not in deploy().stderr
    (model / "weights.bin").write_bytes(b"new")
    second_image = push_image("second")

    assert "UPDATE_COMPLETE" in deploy("--env=STOKER_WORKERS=2").stderr

    assert unpacked(moto, container(moto)["ModelDataUrl"])["weights.bin"] == b"new"
    assert container(moto)["Image"] == second_image
    assert container(moto)["Environment"]["STOKER_WORKERS"] == "2"
    assert len(moto.cloudformation.describe_stacks()["Stacks"]) == 1


def test_what_cannot_change_in_place_is_refused(cloud, deploy):
    deploy()
    assert "--mode realtime, which cannot" in deploy(mode="async", how=cloud.refusal)
    for most in (1, 2):
        larger = ["--instance-type=ml.g4dn.2xlarge", f"--max-instances={most}"]
        assert "--instance-type ml.g4dn.xlarge, which cannot" in deploy(*larger, how=cloud.refusal)
    assert "cloudformation:UpdateStack" not in cloud.actions


def test_packing_follows_links_and_leaves_out_clutter(moto, deploy, model, tmp_path):
    (tmp_path / "blob").write_bytes(b"weights")
    (tmp_path / "blob").chmod(0o600)
    (model / "model.safetensors").symlink_to(tmp_path / "blob")
    (model / ".git").mkdir()
    (model / ".git" / "config").touch()
    (model / ".env").write_text("KEY=made-up")
    assert "Left out, as secrets: .env." in deploy().stderr
    files = unpacked(moto, container(moto)["ModelDataUrl"])
    assert set(files) == {"code/inference.py", "code/puppet.py", "model.safetensors"}
    assert files["model.safetensors"] == b"weights"


def test_an_archive_is_uploaded_as_it_is(moto, deploy, model, tmp_path):
    with tarfile.open(tmp_path / "model.tar.gz", "w:gz") as tar:
        tar.add(model / "code", "code")
    deploy(source=tmp_path / "model.tar.gz")
    [key] = keys_in(moto, BUCKET)
    uploaded = moto.s3.get_object(Bucket=BUCKET, Key=key)["Body"].read()
    assert uploaded == (tmp_path / "model.tar.gz").read_bytes()


def test_an_archive_that_the_host_could_not_open_is_refused(cloud, deploy, model, tmp_path):
    def pack(mode):
        with tarfile.open(archive, mode) as tar:
            tar.add(model, ".")

    archive = tmp_path / "model.tar.gz"
    (model / "weights").write_bytes(os.urandom(100_000))
    pack("w")
    assert "not a gzipped tar" in deploy(source=archive, how=cloud.refusal)
    pack("w:gz")
    os.truncate(archive, 50_000)
    assert "cut short" in deploy(source=archive, how=cloud.refusal)
    (model / "latest").symlink_to("weights")
    pack("w:gz")
    assert re.search("latest, in .* is a link", deploy(source=archive, how=cloud.refusal))
    assert cloud.actions == []


def test_a_model_that_cannot_be_packed_is_named(cloud, deploy, model, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "fake.tar.gz").write_text("text")
    (model / "weights").symlink_to(tmp_path / "gone")
    assert "is empty" in deploy(source=tmp_path / "empty", how=cloud.refusal)
    assert "not a gzipped tar" in deploy(source=tmp_path / "fake.tar.gz", how=cloud.refusal)
    assert "not a folder" in deploy(source=tmp_path / "absent", how=cloud.refusal)
    assert "weights is a link to nothing" in deploy(how=cloud.refusal)
    (tmp_path / "gone").symlink_to(model)
    assert "a folder that holds it" in deploy(how=cloud.refusal)
    assert "needs a .tar.gz" in deploy(mode="serverless", source="s3://mine/m/", how=cloud.refusal)
    assert cloud.actions == []


def test_a_missing_image_or_model_is_found_before_anything_is_made(cloud, moto, deploy):
    moto.s3.create_bucket(Bucket="mine")
    moto.s3.put_object(Bucket="mine", Key="model.tar.gz.old", Body=b"")
    assert "no image" in deploy(f"--image={IMAGE}-2", how=cloud.refusal)
    elsewhere = IMAGE.replace("us-east-1", "eu-west-1")
    assert "--region eu-west-1" in deploy(f"--image={elsewhere}", how=cloud.refusal)
    assert "no model at" in deploy(source="s3://mine/model.tar.gz", how=cloud.refusal)
    assert inventory(moto) == dict.fromkeys(inventory(moto), 0) | {"buckets": 1}


def test_delete_asks_first(cloud, moto, deploy):
    deploy()
    before = inventory(moto)
    for answer in ("n\n", "\n", ""):
        asked = cloud.run("delete", "seg", input=answer, status=1).stderr
    assert GROUP in asked
    assert keys_in(moto, BUCKET)[0] in asked
    assert f"the bucket {BUCKET}" in asked
    assert inventory(moto) == before


def test_delete_leaves_all_that_deploy_did_not_make(cloud, moto, deploy):
    deploy(name="seg-2")
    others = ["stoker/seg/async/outputs/result.out", "stoker/seg/models/mine.tar.gz"]
    for key in others:
        moto.s3.put_object(Bucket=BUCKET, Key=key, Body=b"")
    before, keys = inventory(moto), keys_in(moto, BUCKET)
    deploy()
    cloud.run("delete", "--name=seg", "--yes")
    assert (inventory(moto), keys_in(moto, BUCKET)) == (before, keys)

    deploy(source=f"s3://{BUCKET}/{others[1]}")
    cloud.run("delete", "seg", "--yes")
    assert keys_in(moto, BUCKET) == keys


def test_the_bucket_stays_for_an_async_endpoint_that_has_put_nothing_in_it(cloud, moto, deploy):
    moto.s3.create_bucket(Bucket="mine")
    moto.s3.put_object(Bucket="mine", Key="model.tar.gz", Body=b"")
    deploy(name="queue", mode="async", source="s3://mine/model.tar.gz")
    deploy()
    cloud.run("delete", "seg", "--yes")
    assert inventory(moto)["buckets"] == 2
    cloud.run("delete", "queue", "--yes")
    assert inventory(moto)["buckets"] == 1


def test_a_users_bucket_stays_even_when_it_is_empty(cloud, moto, deploy):
    moto.s3.create_bucket(Bucket=BUCKET)
    deploy()
    cloud.run("delete", "seg", "--yes")
    assert keys_in(moto, BUCKET) == []


def test_anothers_stack_or_log_is_left_alone(cloud, moto, deploy):
    assert "Nothing called seg" in cloud.refusal("delete", "seg", "--yes")
    moto.logs.create_log_group(logGroupName=GROUP)
    assert "aws logs delete-log-group" in deploy(how=cloud.refusal)
    topic = {"Resources": {"Topic": {"Type": "AWS::SNS::Topic", "Properties": {"TopicName": "t"}}}}
    moto.cloudformation.create_stack(StackName="stoker-seg", TemplateBody=json.dumps(topic))
    assert "left alone" in cloud.refusal("delete", "seg", "--yes")
    assert "left alone" in deploy(how=cloud.refusal)
    assert moto.cloudformation.describe_stacks()["Stacks"][0]["StackStatus"] == "CREATE_COMPLETE"


def test_an_update_shows_its_changes_and_asks_on_a_terminal_before_it_removes_one(
    cloud, moto, deploy, model, moto_url
):
    deploy("--recycle-peak-mb=2000", "--deadline-s=30", "--workers=1", "--max-instances=8")
    flags = ["--name=seg", f"--image={IMAGE}", "--instance-type=ml.g4dn.xlarge", "--workers=2"]
    ours, theirs = os.openpty()
    os.write(ours, b"n\n")
    asked = subprocess.run(
        [*STOKER, "deploy", model, *flags],
        env=clean_environ(AWS_ENDPOINT_URL=moto_url),
        stdin=theirs,
        capture_output=True,
        text=True,
    )
    os.close(ours), os.close(theirs)
    for line in ("RECYCLE_PEAK_MB: 2000 -> not set", "DEADLINE_S: 30 -> 58", "WORKERS: 1 -> 2"):
        assert line in asked.stderr
    removed = re.search(r"It removes (.*)\. Go on\?", asked.stderr)[1]
    assert set(removed.split(", ")) == {
        "STOKER_RECYCLE_PEAK_MB",
        "STOKER_DEADLINE_S",
        "--max-instances",
    }
    assert container(moto)["Environment"]["STOKER_RECYCLE_PEAK_MB"] == "2000"

    assert "Warning: it removes" in deploy().stderr
    assert "STOKER_RECYCLE_PEAK_MB" not in container(moto)["Environment"]


def test_the_old_fleet_keeps_its_model_while_an_update_runs(moto, deploy):
    def readable_after(name):
        moto.s3.put_object(Bucket="mine", Key=f"{name}.tar.gz", Body=b"")
        deploy(source=f"s3://mine/{name}.tar.gz")
        body = moto.cloudformation.get_template(StackName="stoker-seg")["TemplateBody"]
        return set(re.findall(r"/(\w+)\.tar\.gz\*", json.dumps(body["Resources"]["Role"])))

    moto.s3.create_bucket(Bucket="mine")
    assert [readable_after(name) for name in "abbc"] == [{"a"}, {*"ab"}, {*"ab"}, {*"bc"}]


def test_a_prefix_with_a_folder_marker_is_refused(cloud, moto, deploy):
    moto.s3.create_bucket(Bucket="mine")
    for key in ("m/a.pt", "m/my code/", "m/my code/inference.py"):
        moto.s3.put_object(Bucket="mine", Key=key, Body=b"")
    assert deploy(source="s3://mine/m", how=cloud.refusal).endswith("--key 'm/my code/'")
    moto.s3.delete_object(Bucket="mine", Key="m/my code/")
    deploy(source="s3://mine/m")


def test_a_store_is_uploaded_model_by_model_and_deleted_whole(cloud, moto, deploy, tmp_path):
    for name in "ab":
        make_model(tmp_path / "store" / name, "puppet")
    assert "may not admit" in deploy("--multi-model", source=tmp_path / "store").stderr
    assert container(moto)["Mode"] == "MultiModel"
    assert "code/puppet.py" in unpacked(moto, container(moto)["ModelDataUrl"] + "b.tar.gz")
    cloud.run("delete", "seg", "--yes")
    assert inventory(moto) == dict.fromkeys(inventory(moto), 0)


def test_a_stores_shared_script_is_not_left_behind(cloud, deploy, tmp_path):
    make_model(make_model(tmp_path / "store", "puppet") / "a", "puppet")
    said = deploy("--multi-model", source=tmp_path / "store", how=cloud.refusal)
    assert "none would get" in said


def test_without_an_image_one_is_built_and_pushed(cloud, moto, model, monkeypatch, tmp_path):
    (tmp_path / "bin").mkdir()
    script = Script(tmp_path / "bin")
    script.add("aws", f"#!/bin/sh\necho {IMAGE}")
    monkeypatch.setenv("PATH", str(script.folder))
    monkeypatch.setenv("MEDIA_TYPE", DOCKER_V2)
    flags = ["--name=seg", "--instance-type=ml.m5.large"]
    assert "give --image" in cloud.refusal("deploy", model, *flags)
    script.add("docker", DOCKER_STAND_IN)
    assert "give --image" in cloud.refusal("deploy", model, *flags, "--engine=podman")
    cloud.run("deploy", model, *flags, "--engine-option=--pull")
    base, own = script.calls("buildx build")
    assert "--pull" in base and "--pull" in own
    assert "--tag stoker:cpu" in base and "/stoker:seg" in own
    assert container(moto)["Image"] == IMAGE.replace(":latest", f"@{DIGEST}")


def raise_alarm(moto):
    alarm = "stoker-seg-ErrorsAlarm-x1"
    moto.cloudwatch.put_metric_alarm(
        AlarmName=alarm,
        AlarmDescription="seg: calls are failing. See: stoker logs",
        EvaluationPeriods=1,
        ComparisonOperator="GreaterThanThreshold",
    )
    moto.cloudwatch.set_alarm_state(AlarmName=alarm, StateValue="ALARM", StateReason="")


def test_a_failing_endpoint_can_be_updated(moto, deploy):
    deploy()
    raise_alarm(moto)
    assert "UPDATE_COMPLETE" in deploy("--workers=3").stderr


def test_an_update_has_a_canary_only_once_there_are_two_instances(moto, deploy):
    def routing_after(*options):
        deploy(*options)
        endpoint = deployed(moto)["Endpoint"]["Properties"]
        return endpoint["DeploymentConfig"]["BlueGreenUpdatePolicy"]["TrafficRoutingConfiguration"]

    two = ("--min-instances=2", "--max-instances=4")
    kinds = [routing_after(*options)["Type"] for options in ((), two, (*two, "--workers=2"))]
    assert kinds == ["ALL_AT_ONCE", "ALL_AT_ONCE", "CANARY"]


def test_an_update_shows_no_secret_and_drops_no_protection_unasked(cloud, deploy):
    deploy("--network-isolation", "--env=HF_TOKEN=first")
    assert "would remove --network-isolation" in deploy(how=cloud.refusal)
    said = deploy("--yes", "--env=HF_TOKEN=second").stderr
    assert "HF_TOKEN: **** -> ****" in said and "UPDATE_COMPLETE" in said


@pytest.mark.parametrize("release", ["76126b2", "acdf4f2"])
@pytest.mark.parametrize("is_updated", [False, True])
def test_an_earlier_releases_stack_updates_and_deletes(cloud, moto, deploy, release, is_updated):
    stack = json.loads((Path(__file__).parent / "stacks" / f"{release}.json").read_text())
    moto.s3.create_bucket(Bucket=BUCKET)
    moto.s3.put_bucket_tagging(Bucket=BUCKET, Tagging={"TagSet": stack["bucket_tags"]})
    moto.s3.put_object(Bucket=BUCKET, Key=stack["upload"], Body=b"")
    moto.cloudformation.create_stack(
        StackName="stoker-seg",
        TemplateBody=json.dumps(stack["template"]),
        Tags=stack["tags"],
        Capabilities=["CAPABILITY_IAM"],
    )
    if is_updated:
        assert "UPDATE_COMPLETE" in deploy("--workers=2").stderr
        assert container(moto)["Environment"]["STOKER_WORKERS"] == "2"
        # CloudFormation cannot change a resource's type, and would replace one that is renamed.
        now = deployed(moto)
        for name, resource in stack["template"]["Resources"].items():
            assert now[name]["Type"] == resource["Type"]
    cloud.run("delete", "seg", "--yes")
    assert inventory(moto) == dict.fromkeys(inventory(moto), 0)


def test_status_shows_an_endpoints_instances_alarms_and_metrics(cloud, moto, deploy):
    assert "no endpoint seg" in cloud.refusal("status", "--endpoint=seg")
    deploy()
    [config] = moto.sagemaker.list_endpoint_configs()["EndpointConfigs"]
    # moto gives a stack's endpoint a name of its own.
    moto.sagemaker.create_endpoint(
        EndpointName="seg", EndpointConfigName=config["EndpointConfigName"]
    )
    assert "Its metrics were not found" in cloud.run("status", "--endpoint=seg").stdout
    raise_alarm(moto)
    about = {"MetricName": "requests", "Dimensions": [{"Name": "endpoint", "Value": "seg"}]}
    moto.cloudwatch.put_metric_data(Namespace="Stoker", MetricData=[about | {"Value": 1200}] * 2)
    shown = " ".join(cloud.run("status", "--endpoint=seg", status=1).stdout.split())
    for words in ("InService", "g4dn.xlarge 1 1", "ALARM calls are failing", "requests Sum 2,400"):
        assert words in shown


# Against the Stubber.


def add_state(stub, status, tags=TAGS):
    stack = {"StackId": STACK_ID, "StackName": "stoker-seg", "StackStatus": status, "Tags": tags}
    stub.add_response("describe_stacks", {"Stacks": [stack | {"CreationTime": datetime.now(UTC)}]})


def add_template(stub, **resources):
    body = {"Resources": {name: {"Properties": each} for name, each in resources.items()}}
    stub.add_response("get_template", {"TemplateBody": json.dumps(body)})


def add_events(stub, *events, token=None, more=None):
    """Each is a resource, a status and a reason, the newest first."""
    listed = [
        {
            "StackId": STACK_ID,
            "StackName": "stoker-seg",
            "EventId": f"{what} {status}",
            "Timestamp": datetime.now(UTC),
            "LogicalResourceId": what,
            "ResourceStatus": status,
            "ResourceStatusReason": reason,
        }
        for what, status, reason in events
    ]
    stub.add_response(
        "describe_stack_events",
        {"StackEvents": listed} | ({"NextToken": more} if more else {}),
        {"StackName": STACK_ID} | ({"NextToken": token} if token else {}),
    )


def test_a_scale_to_zero_deployment_comes_and_goes(cloud, moto, deploy):
    tags = [{"Key": "stoker:mode", "Value": "scale-to-zero"}, *TAGS[1:]]
    stub, sent = cloud.stub("cloudformation"), []
    stub.client.meta.events.register(
        "provide-client-params.*.CreateStack", lambda params, **_: sent.append(params)
    )
    stub.add_client_error("describe_stacks", "ValidationError", "Stack stoker-seg does not exist")
    stub.add_response("create_stack", {"StackId": STACK_ID})
    add_state(stub, "CREATE_COMPLETE", tags)
    add_events(stub, ("Component", "CREATE_COMPLETE", ""))
    deploy(mode="scale-to-zero")
    resources = json.loads(sent[0]["TemplateBody"])["Resources"]
    assert {"Component", "WakeAlarm"} <= resources.keys()
    assert sent[0]["Tags"] == tags
    assert unpacked(moto, resources["Model"]["Properties"]["PrimaryContainer"]["ModelDataUrl"])

    for name in ("EndpointLogs", "ComponentLogs"):
        moto.logs.create_log_group(logGroupName=resources[name]["Properties"]["LogGroupName"])
    add_state(stub, "CREATE_COMPLETE", tags)
    add_template(stub)
    add_events(stub)
    stub.add_response("delete_stack", {}, {"StackName": STACK_ID})
    add_state(stub, "DELETE_COMPLETE", tags)
    add_events(stub)
    cloud.run("delete", "seg", "--yes")
    assert inventory(moto) == dict.fromkeys(inventory(moto), 0)


def test_a_failed_deployment_shows_the_reason_and_the_containers_last_events(cloud, moto, deploy):
    stub = cloud.stub("cloudformation")
    stub.add_client_error("describe_stacks", "ValidationError", "Stack stoker-seg does not exist")
    request = {"StackName": "stoker-seg", "Capabilities": ["CAPABILITY_IAM"], "Tags": TAGS}
    stub.add_response("create_stack", {"StackId": STACK_ID}, request | {"TemplateBody": ANY})
    begun = ("Endpoint", "CREATE_IN_PROGRESS", "")
    add_state(stub, "CREATE_IN_PROGRESS")
    add_events(stub, begun)
    add_state(stub, "ROLLBACK_COMPLETE")
    cancelled = ("Dashboard", "CREATE_FAILED", "Resource creation cancelled")
    add_events(stub, ("stoker-seg", "ROLLBACK_COMPLETE", ""), cancelled, more="2")
    add_events(stub, ("Endpoint", "CREATE_FAILED", "No ping \x1b[2J"), begun, token="2", more="3")
    event = {"time": "2026-03-01T12:00:00.000Z", "level": "error", "event": "start_failed"}
    event |= {"message": "No weights.", "traceback": "Traceback:\n  model_fn\nFileNotFoundError"}
    lines = [*(f"line {number}" for number in range(100)), json.dumps(event)]
    cloud.on_pause = lambda: put_lines(moto, GROUP, "AllTraffic/i-1", lines, now_ms())

    told = deploy(status=1).stderr

    assert told.count("CREATE_IN_PROGRESS") == 1
    assert (
        "start_failed  No weights.\n    Traceback:\n      model_fn\n    FileNotFoundError\n" in told
    )
    assert "line 99" in told
    assert "line 50" not in told
    assert told.endswith("ended as ROLLBACK_COMPLETE.\nEndpoint: No ping \\x1b[2J\n")


def test_a_failed_creation_is_cleared_away_by_the_next_deploy(cloud, moto, deploy):
    moto.logs.create_log_group(logGroupName=GROUP)
    old_failure = ("Endpoint", "CREATE_FAILED", "Old news")
    stub = cloud.stub("cloudformation")
    add_state(stub, "ROLLBACK_COMPLETE")
    add_state(stub, "ROLLBACK_COMPLETE")
    add_events(stub, old_failure)
    stub.add_response("delete_stack", {}, {"StackName": STACK_ID})
    add_state(stub, "DELETE_COMPLETE")
    add_events(stub, ("stoker-seg", "DELETE_COMPLETE", ""), old_failure)
    stub.add_response("create_stack", {"StackId": STACK_ID})
    add_state(stub, "CREATE_COMPLETE")
    add_events(stub, ("stoker-seg", "CREATE_COMPLETE", ""))
    assert "CREATE_FAILED" not in deploy().stderr
    assert inventory(moto)["log groups"] == 0


def test_an_update_may_be_needless_untimely_or_rolled_back(cloud, deploy):
    stub = cloud.stub("cloudformation")
    add_state(stub, "CREATE_COMPLETE")
    stub.add_client_error("get_template", "AccessDenied", http_status_code=403)
    add_events(stub)
    stub.add_client_error("update_stack", "ValidationError", "No updates are to be performed.")
    assert "Nothing has changed" in deploy().stderr

    add_state(stub, "UPDATE_IN_PROGRESS")
    assert "Try again when" in deploy(how=cloud.refusal)

    add_state(stub, "CREATE_COMPLETE")
    add_template(stub)
    add_events(stub)
    stub.add_response("update_stack", {"StackId": STACK_ID})
    add_state(stub, "UPDATE_ROLLBACK_COMPLETE")
    add_events(stub, ("Endpoint", "UPDATE_FAILED", "The quota is 0 instances"))
    assert deploy(status=1).stderr.endswith("Endpoint: The quota is 0 instances\n")


@pytest.mark.parametrize(
    ("status", "remedy"),
    [
        ("DELETE_FAILED", "--retain-resources"),
        ("UPDATE_ROLLBACK_FAILED", "continue-update-rollback"),
    ],
)
def test_a_stuck_stack_gets_its_remedy(cloud, deploy, status, remedy):
    stub = cloud.stub("cloudformation")
    add_state(stub, status)
    assert remedy in deploy(how=cloud.refusal)


def test_an_older_stacks_component_cannot_change_its_instance_type(cloud, deploy):
    stub = cloud.stub("cloudformation")
    add_state(stub, "CREATE_COMPLETE", [{"Key": "stoker:mode", "Value": "scale-to-zero"}, TAGS[1]])
    add_template(stub, EndpointConfig={"ProductionVariants": [{"InstanceType": "ml.g5.xlarge"}]})
    fixed = ["--min-instances=1", "--max-instances=1"]
    assert "ml.g5.xlarge, which cannot" in deploy(*fixed, mode="scale-to-zero", how=cloud.refusal)


def test_an_early_validation_failure_is_explained(cloud, deploy):
    stub = cloud.stub("cloudformation")
    stub.add_client_error("describe_stacks", "ValidationError", "Stack stoker-seg does not exist")
    stub.add_response("create_stack", {"StackId": STACK_ID})
    add_state(stub, "CREATE_FAILED")
    add_events(stub, ("stoker-seg", "CREATE_FAILED", "Validation failed with 1 error(s)."))
    failure = {"LogicalResourceId": "Dashboard", "ValidationStatusReason": "It already exists."}
    stub.add_response("describe_events", {"OperationEvents": [failure]})
    assert deploy(status=1).stderr.endswith("Dashboard: It already exists.\n")


def test_a_failed_starts_log_is_found_behind_empty_pages(cloud):
    stub = cloud.stub("logs")
    streams = [{"logStreamName": "i-1", "creationTime": now_ms()}]
    stub.add_response("describe_log_streams", {"logStreams": streams})
    for token, texts in [("1", []), ("2", ["last"]), ("3", []), ("4", ["first"]), ("4", [])]:
        events = [{"timestamp": 1, "message": text} for text in texts]
        stub.add_response("get_log_events", {"events": events, "nextBackwardToken": token})
    assert [line.text for line in last_lines(cloud.account, Source(GROUP), 0)] == ["first", "last"]


def add_endpoint(stub, *statuses):
    for status in statuses:
        if not status:
            stub.add_client_error("describe_endpoint", "ValidationException", "Could not find it")
            continue
        arn = f"arn:aws:sagemaker:us-east-1:{ACCOUNT_ID}:endpoint/seg"
        times = dict.fromkeys(("CreationTime", "LastModifiedTime"), datetime.now(UTC))
        about = {"EndpointName": "seg", "EndpointArn": arn, "EndpointStatus": status}
        stub.add_response("describe_endpoint", about | times)


def add_deletion(stub, **resources):
    add_state(stub, "CREATE_COMPLETE")
    add_template(stub, **resources)
    add_events(stub)
    stub.add_response("delete_stack", {})
    add_state(stub, "DELETE_COMPLETE")
    add_events(stub)


def test_delete_waits_for_a_wake_and_keeps_the_role_until_the_clean_up_is_over(cloud):
    add_deletion(cloud.stub("cloudformation"), Model={"VpcConfig": {"Subnets": ["a", "b"]}})
    sagemaker, before_pauses = cloud.stub("sagemaker"), []
    add_endpoint(sagemaker, "Updating", "InService", "InService")
    sagemaker.add_response("delete_endpoint", {}, {"EndpointName": "seg"})
    add_endpoint(sagemaker, "Deleting", None, None)
    cloud.on_pause = lambda: before_pauses.extend(cloud.actions)
    cloud.run("delete", "seg", "--yes")
    assert cloud.pauses_s[-1] >= 300 and "cloudformation:DeleteStack" not in before_pauses


def test_delete_says_so_if_the_endpoint_outlives_its_stack(cloud):
    add_deletion(cloud.stub("cloudformation"))
    add_endpoint(cloud.stub("sagemaker"), "InService", "Updating")
    assert "may be billing" in cloud.refusal("delete", "seg", "--yes")


# What is missing on the user's side.


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("AccessDenied", "AWS denied DescribeStacks: Not you. docs/reference/aws.md lists"),
        ("ExpiredToken", "AWS refused the credentials: Not you. Renew"),
    ],
)
def test_a_refusal_by_aws_is_one_line(cloud, code, words):
    cloud.stub("cloudformation").add_client_error("describe_stacks", code, "Not\nyou.", 403)
    [line] = cloud.run("delete", "seg", status=1).stderr.splitlines()
    assert words in line


def test_a_denied_upload_is_one_line(cloud, deploy):
    stub = cloud.stub("s3")
    stub.add_response("list_objects_v2", {})
    stub.add_client_error("put_object", "AccessDenied", "Access Denied", 403)
    assert "AWS denied PutObject" in deploy("--bucket=mine", how=cloud.refusal)


@pytest.mark.parametrize(
    ("command", "lacking", "words"),
    [
        (f"deploy --example=segment --name=seg --image={IMAGE}", "AWS_.*KEY", "No AWS credentials"),
        ("logs --endpoint=seg", "AWS_DEFAULT_REGION", "No AWS region is set. Give --region"),
        ("invoke - --endpoint=seg", "AWS_.*KEY", "No AWS credentials"),
        ("delete seg --profile=absent", "nothing", "profile (absent) could not be found"),
    ],
)
def test_missing_credentials_or_region_are_one_line(command, lacking, words, tmp_path, moto_url):
    environ = clean_environ(AWS_ENDPOINT_URL=moto_url, HOME=str(tmp_path), BOTO_CONFIG=os.devnull)
    environ = {name: value for name, value in environ.items() if not re.match(lacking, name)}
    result = subprocess.run(
        [*STOKER, *command.split()], env=environ, input="", capture_output=True, text=True
    )
    [line] = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (1, "")
    assert words in line
