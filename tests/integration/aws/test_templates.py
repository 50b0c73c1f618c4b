"""What `stoker deploy --print` writes. moto skips autoscaling, alarms and components, so these
tests and cfn-lint are all that vouches for them."""

import json
import re
import subprocess
import sys
from fnmatch import fnmatchcase

import pytest

from stoker.cli._aws import configure
from stoker.common import resolve, warnings_about
from stoker.metrics._tally import METRICS
from stoker_aws._hosting import Hosting
from stoker_aws._job import Job
from stoker_aws._resources import Place
from stoker_aws._transform_job import TransformJob
from tests.integration.aws.conftest import ACCOUNT_ID, IMAGE

MODES = ["realtime", "scale-to-zero", "async", "serverless"]
KEY = f"arn:aws:kms:us-east-1:{ACCOUNT_ID}:key/1234abcd-12ab-34cd-56ef-1234567890ab"
ROLE = f"arn:aws:iam::{ACCOUNT_ID}:role/mine"
TOPIC = f"arn:aws:sns:us-east-1:{ACCOUNT_ID}:alarms"
SUBNETS = ["subnet-0a1b2c3d", "subnet-1a1b2c3d"]
VPC = [
    *(f"--subnet={each}" for each in SUBNETS),
    "--security-group=sg-0a1b2c3d",
    "--network-isolation",
]


@pytest.fixture
def template(cloud, model):
    def print_template(mode, *options, source=model):
        flags = ["--name=seg", f"--image={IMAGE}", f"--mode={mode}", "--print", *options]
        printed = json.loads(cloud.run("deploy", source, *flags).stdout)
        assert cloud.actions == []
        return printed

    return print_template


def parts(template):
    return {name: each["Properties"] for name, each in template["Resources"].items()}


def variant(template):
    return parts(template)["EndpointConfig"]["ProductionVariants"][0]


def environment(template):
    return parts(template)["Model"]["PrimaryContainer"]["Environment"]


def grants(template, effect="Allow"):
    """Each action of the role, with its resources."""

    def text(value):
        if isinstance(value, str):
            return value
        return (
            f"<{value['Ref'][5:]}>" if "Ref" in value else "".join(map(text, value["Fn::Join"][1]))
        )

    statements = parts(template)["Role"]["Policies"][0]["PolicyDocument"]["Statement"]
    statements = [each for each in statements if each["Effect"] == effect]
    return {action: list(map(text, s["Resource"])) for s in statements for action in s["Action"]}


def test_every_template_passes_cfn_lint(template, tmp_path):
    options = [f"--kms-key={KEY}", "--tag=team=ml", "--env=A=${b}", f"--alarm-topic={TOPIC}"]
    job = TransformJob(Job("s3://data/in/", "s3://data/out/"), Hosting(configure, IMAGE), 2)
    templates = [
        *(template(mode) for mode in MODES),
        *(template(mode, *options, *VPC, "--bucket=mine") for mode in MODES[:3]),
        template("realtime", "--min-instances=2"),
        template("serverless", *options, source="s3://mine/model.tar.gz"),
        template(
            "realtime", f"--role={ROLE}", "--instance-type=ml.m5.large", source="s3://mine/m/"
        ),
        job.template("job", Place("mine", "model.tar.gz")),
    ]
    # A last one with a fault, to show that the linter looks inside these resource types.
    templates.append(template("scale-to-zero"))
    parts(templates[-1])["ScalingTarget"]["ScalableDimension"] = "sagemaker:copies"
    parts(templates[-1])["Component"]["RuntimeConfig"] = {"Copies": 1}
    paths = [tmp_path / f"{index}.json" for index in range(len(templates))]
    for path, each in zip(paths, templates, strict=True):
        path.write_text(json.dumps(each, indent=1))

    lint = [sys.executable, "-c", "from cfnlint.runner import main; main()", "--format=json"]
    findings = json.loads(subprocess.run([*lint, "-t", *paths], capture_output=True).stdout)

    assert [each for each in findings if each["Filename"] != str(paths[-1])] == []
    assert {each["Location"]["Path"][1] for each in findings} == {"ScalingTarget", "Component"}


def test_the_manuals_policy_lets_cloudformation_read_what_it_has_made(template, documented_actions):
    from cfnlint.schema import PROVIDER_SCHEMA_MANAGER

    for kind in {each["Type"] for each in template("scale-to-zero")["Resources"].values()}:
        schema = PROVIDER_SCHEMA_MANAGER.get_resource_schema("us-east-1", kind).schema
        needed = schema["handlers"]["read"]["permissions"] + schema["tagging"].get(
            "permissions", []
        )
        if kind.startswith("AWS::ApplicationAutoScaling"):
            assert "application-autoscaling:*" in documented_actions
        else:
            assert set(needed) <= documented_actions


@pytest.mark.parametrize(
    ("mode", "deadline_s", "payload_mb", "overload", "device"),
    [
        ("realtime", 58, 25, "refuse", "cuda"),
        ("scale-to-zero", 58, 25, "refuse", "cuda"),
        ("async", 890, 1024, "queue", "cuda"),
        ("serverless", 58, 4, "refuse", "cpu"),
    ],
)
def test_the_container_is_set_for_its_mode(
    template, mode, deadline_s, payload_mb, overload, device
):
    variables = environment(template(mode))
    settings = resolve({}, variables)
    assert (settings.deadline_s, settings.max_payload_mb) == (deadline_s, payload_mb)
    assert (settings.overload, settings.device, settings.endpoint_name) == (overload, device, "seg")
    assert warnings_about(settings, variables) == []


@pytest.mark.parametrize("variable", ["STOKER_DEADLINE_S", "SAGEMAKER_MODEL_SERVER_TIMEOUT"])
def test_a_users_variable_beats_the_modes_default(template, variable):
    assert resolve({}, environment(template("async", f"--env={variable}=3000"))).deadline_s == 3000


@pytest.mark.parametrize("mode", MODES[:3])
def test_a_gpu_gets_a_recent_driver_and_time_to_load(template, mode):
    chosen = variant(template(mode, "--env=STOKER_LOAD_TIMEOUT_S=2000"))
    assert chosen["InstanceType"] == "ml.g5.xlarge"
    assert chosen["InferenceAmiVersion"] == "al2023-ami-sagemaker-inference-gpu-4-1"
    assert chosen["ContainerStartupHealthCheckTimeoutInSeconds"] == 2300
    assert "InferenceAmiVersion" not in variant(template(mode, "--instance-type=ml.c6i.xlarge"))


@pytest.mark.parametrize(
    ("mode", "scaled", "resource_id", "metric", "dimension"),
    [
        ("scale-to-zero", "Component", "inference-component/seg",
         "NoCapacityInvocationFailures", "InferenceComponentName"),
        ("async", "Endpoint", "endpoint/seg/variant/AllTraffic",
         "HasBacklogWithoutCapacity", "EndpointName"),
    ],
)  # fmt: skip
def test_it_scales_to_zero_and_a_call_wakes_it(
    template, mode, scaled, resource_id, metric, dimension
):
    whole = template(mode, "--max-instances=5")
    found = parts(whole)
    target, alarm = found["ScalingTarget"], found["WakeAlarm"]
    assert whole["Resources"]["ScalingTarget"]["DependsOn"] == [scaled]
    assert found[scaled][dimension] == "seg"
    assert (target["ResourceId"], target["MinCapacity"], target["MaxCapacity"]) == (
        resource_id,
        0,
        5,
    )
    assert found["LoadPolicy"]["PolicyType"] == "TargetTrackingScaling"
    assert (alarm["MetricName"], alarm["Threshold"]) == (metric, 1)
    assert alarm["Dimensions"] == [{"Name": dimension, "Value": "seg"}]
    policy = found[alarm["AlarmActions"][0]["Ref"]]
    assert policy["ScalingTargetId"] == {"Ref": "ScalingTarget"}
    assert policy["StepScalingPolicyConfiguration"]["StepAdjustments"] == [
        {"MetricIntervalLowerBound": 0, "ScalingAdjustment": 1}
    ]


def test_a_component_takes_every_gpu_and_its_instances_can_go(template):
    whole = template("scale-to-zero", "--instance-type=ml.g5.12xlarge")
    assert parts(whole)["Component"]["Specification"]["ComputeResourceRequirements"] == {
        "NumberOfAcceleratorDevicesRequired": 4,
        "MinMemoryRequiredInMb": 1024,
    }
    assert variant(whole)["ManagedInstanceScaling"]["MinInstanceCount"] == 0
    assert "ModelName" not in variant(whole)


def test_realtime_keeps_an_instance_and_scales_only_if_there_is_a_range(template):
    assert parts(template("realtime"))["ScalingTarget"]["MinCapacity"] == 1
    assert "WakeAlarm" not in parts(template("realtime"))
    fixed = template("realtime", "--min-instances=3")
    assert variant(fixed)["InitialInstanceCount"] == 3
    assert "ScalingTarget" not in parts(fixed)
    burstable = template("realtime", "--instance-type=ml.t2.large", "--max-instances=1")
    assert "ScalingTarget" not in parts(burstable)


@pytest.mark.parametrize(
    ("options", "calls"),
    [
        ([], 1),
        (["--instance-type=ml.g6.48xlarge"], 8),
        (["--instance-type=ml.g6.48xlarge", "--env=STOKER_GPUS_PER_WORKER=all"], 1),
        (["--env=STOKER_WORKERS=2", "--env=STOKER_MAX_BATCH_SIZE=8"], 16),
        (["--concurrency=7"], 7),
    ],
)
def test_async_sends_an_instance_only_what_its_workers_can_start(template, options, calls):
    config = parts(template("async", *options))["EndpointConfig"]["AsyncInferenceConfig"]
    assert config["ClientConfig"] == {"MaxConcurrentInvocationsPerInstance": calls}


def test_the_role_reaches_only_this_deployments_things(template):
    allowed = grants(template("async", "--bucket=mine"))
    own = "arn:<Partition>:s3:::mine/stoker/seg"
    assert allowed["s3:GetObject"] == [f"{own}/models/*", f"{own}/async/inputs/*"]
    assert allowed["ecr:BatchGetImage"] == [
        f"arn:<Partition>:ecr:us-east-1:{ACCOUNT_ID}:repository/stoker"
    ]
    assert allowed["logs:PutLogEvents"][0].endswith(":log-group:/aws/sagemaker/Endpoints/seg:*")
    anywhere = {action for action, resources in allowed.items() if "*" in resources}
    assert anywhere == {"ecr:GetAuthorizationToken", "cloudwatch:PutMetricData"}
    assert "s3:PutObject" not in grants(template("realtime"))


def test_a_models_address_stays_text_in_the_role(template):
    allowed = grants(template("realtime", source="s3://mine/a*${b}"))
    assert allowed["s3:GetObject"] == ["arn:<Partition>:s3:::mine/a${*}${$}{b}/*"]


def test_a_users_role_replaces_ours(template):
    found = parts(template("scale-to-zero", f"--role={ROLE}"))
    assert "Role" not in found
    assert found["Model"]["ExecutionRoleArn"] == found["EndpointConfig"]["ExecutionRoleArn"] == ROLE


def test_network_key_tags_and_topic_reach_their_resources(template):
    options = [*VPC, f"--kms-key={KEY}", "--tag=team=ml", f"--alarm-topic={TOPIC}"]
    whole = template("async", *options, "--log-retention-days=7")
    found = parts(whole)
    assert found["Model"]["VpcConfig"]["Subnets"] == SUBNETS
    assert found["Model"]["EnableNetworkIsolation"] is True
    assert found["Endpoint"]["Tags"] == [{"Key": "team", "Value": "ml"}]
    assert found["ErrorsAlarm"]["AlarmActions"] == [TOPIC]
    assert (found["EndpointLogs"]["RetentionInDays"], found["EndpointLogs"]["KmsKeyId"]) == (7, KEY)
    assert found["EndpointConfig"]["AsyncInferenceConfig"]["OutputConfig"]["KmsKeyId"] == KEY
    assert grants(whole)["kms:Decrypt"] == [KEY]
    assert "ec2:CreateNetworkInterface" in grants(whole)
    # SageMaker refuses a key for an instance's own disk.
    assert "KmsKeyId" not in found["EndpointConfig"]
    on_ebs = template("async", *options, "--instance-type=ml.m5.large")
    assert parts(on_ebs)["EndpointConfig"]["KmsKeyId"] == KEY


def test_the_log_outlives_a_rollback_and_is_there_before_the_endpoint(template):
    resources = template("scale-to-zero")["Resources"]
    assert resources["Endpoint"]["DependsOn"] == ["EndpointLogs", "ComponentLogs"]
    assert resources["ComponentLogs"]["DeletionPolicy"] == "Retain"


def test_the_dashboard_draws_metrics_that_the_server_has(template):
    body = parts(template("realtime"))["Dashboard"]["DashboardBody"]["Fn::Sub"]
    rows = [row for chart in json.loads(body)["widgets"] for row in chart["properties"]["metrics"]]
    ours = [row for row in rows if row[0] == "Stoker"]
    assert {tuple(row[2:4]) for row in ours} == {("endpoint", "seg")}
    drawn = {row[1] for row in ours} | set(re.findall(r'MetricName=\\"(\w+)', body))
    assert drawn == {metric.name for metric in METRICS} - {"queue_length"}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (
            "--mode=serverless --instance-type=ml.g5.xlarge",
            "no GPUs.*scale-to-zero or --mode async",
        ),
        ("--mode=serverless --env=STOKER_DEVICE=cuda", "no GPU.*scale-to-zero"),
        ("--mode=serverless --instance-type=ml.m5.large", "no instances.*--memory-mb"),
        ("--mode=serverless --network-isolation", "Use --mode scale-to-zero"),
        ("--mode=serverless --memory-mb=8192", "6144.*scale-to-zero"),
        ("--mode=serverless --concurrency=201", "up to 200"),
        ("--min-instances=0", "cannot scale to zero.*scale-to-zero"),
        ("--min-instances=3 --max-instances=2", "may not be above"),
        ("--memory-mb=2048", "--instance-type"),
        ("--env=STOKER_DEADLINE_S=120", "after 60 s. Use --mode async"),
        ("--env=STOKER_MAX_PAYLOAD_MB=100", "25 MB. Use --mode async"),
        ("--env=STOKER_DEADLINE=5", "Did you mean STOKER_DEADLINE_S"),
        ("--env=A={{resolve:ssm:secret}}", "CloudFormation would replace"),
        ("--env=1A=b", "a variable's name"),
        ("--instance-type=g5.xlarge", "like ml.g5.xlarge"),
        ("--instance-type=ml.inf2.xlarge", "NVIDIA GPU"),
        ("--instance-type=ml.c7g.xlarge", "Arm processor.*ml.c6i.xlarge"),
        ("--instance-type=ml.p6e-gb200.36xlarge", "Arm processor"),
        ("--instance-type=ml.t2.large", "cannot autoscale.*--max-instances 1"),
        ("--image=pytorch/pytorch:latest", "ECR. `stoker build --push`"),
        ("--subnet=subnet-0a --security-group=sg-0a", "at least two availability zones"),
        ("--subnet=subnet-0a", "both --subnet and --security-group"),
        ("--name=my_model", "letters, digits and inner hyphens"),
        ("--role=mine", "a role's ARN"),
        ("--tag=stoker:mode=x", "not start with"),
        ("--log-retention-days=10", "one of 1, 3, 5, 7, 14"),
    ],
)
def test_an_impossible_choice_is_refused_with_the_alternative(cloud, model, options, words):
    line = cloud.refusal("deploy", model, "--name=seg", f"--image={IMAGE}", *options.split())
    assert re.search(words, line)
    assert cloud.actions == []


def test_an_async_role_may_write_to_the_whole_bucket_but_over_no_model(template):
    whole = template("async", "--bucket=mine", source="s3://mine/weights/")

    def may_write(key):
        allowed, denied = (
            any(fnmatchcase(f"arn:<Partition>:s3:::mine/{key}", each) for each in patterns)
            for patterns in (grants(whole, effect)["s3:PutObject"] for effect in ("Allow", "Deny"))
        )
        return allowed and not denied

    assert may_write("*") and may_write("stoker/seg/async/outputs/1.out")
    for key in ("weights/model.pt", "stoker/other/models/1", "a/model.tar.gz"):
        assert not may_write(key)


def test_an_async_endpoints_alarms_cover_calls_that_fail_or_expire(template):
    watched = {each.get("MetricName") for each in parts(template("async")).values()}
    assert {"InvocationFailures", "ExpiredRequests"} <= watched


def test_a_component_on_a_gpu_has_a_spare_instance_for_its_update(template):
    whole = template("scale-to-zero", "--max-instances=1")
    assert variant(whole)["ManagedInstanceScaling"]["MaxInstanceCount"] == 2
    assert parts(whole)["ScalingTarget"]["MaxCapacity"] == 1


@pytest.mark.parametrize(("fewest", "kind"), [(1, "ALL_AT_ONCE"), (2, "CANARY")])
def test_a_realtime_update_rolls_back_on_the_new_fleets_alarms_alone(template, fewest, kind):
    whole = template("realtime", f"--min-instances={fewest}")
    found = parts(whole)
    config = found["Endpoint"]["DeploymentConfig"]
    policy = config["BlueGreenUpdatePolicy"]
    routing = policy["TrafficRoutingConfiguration"]
    assert (routing["Type"], "CanarySize" in routing) == (kind, fewest > 1)
    alarms = [
        found[each["AlarmName"]["Ref"]] for each in config["AutoRollbackConfiguration"]["Alarms"]
    ]
    assert [(each["MetricName"], each["Statistic"], each["Threshold"]) for each in alarms] == [
        ("Invocation5XXErrors", "Average", 0.01),
        ("ModelLatency", "Average", 46_400_000),
    ]
    name = found["EndpointConfig"]["EndpointConfigName"]
    for alarm in alarms:
        assert {"Name": "EndpointConfigName", "Value": name} in alarm["Dimensions"]
        assert alarm["AlarmName"].endswith(name.removeprefix("seg"))
        assert alarm["Period"] < routing["WaitIntervalInSeconds"]
        assert alarm["Period"] < policy["TerminationWaitInSeconds"]
    assert "cloudwatch:DescribeAlarms" in grants(whole)
    assert "DeploymentConfig" not in parts(template("realtime", "--all-at-once"))["Endpoint"]


def test_whatever_changes_an_endpoint_or_its_model_replaces_its_config(template):
    changes = [(), ("--max-instances=1",), ("--all-at-once",), ("--workers=2",), ("--tag=a=b",)]
    configs = [parts(template("realtime", *each))["EndpointConfig"] for each in [*changes, ()]]
    assert len({each["EndpointConfigName"] for each in configs}) == len(changes)


def test_settings_are_flags(template):
    found = environment(template("realtime", "--recycle-peak-mb=2000", "--deadline-s=30"))
    assert (found["STOKER_RECYCLE_PEAK_MB"], found["STOKER_DEADLINE_S"]) == ("2000", "30")
