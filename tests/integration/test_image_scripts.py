"""The entry point and build_and_push.sh, with no engine. tests/image runs them with a real one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import boto3
import pytest

from tests.harness import ROOT, clean_environ
from tests.integration.stand_ins import DIGEST, DOCKER_STAND_IN, Script
from tests.local_aws import local_aws

CLOSED_DRIVER = "NVRM version: NVIDIA UNIX x86_64 Kernel Module  {}  Thu May  2 14:37:44 UTC 2024"
OPEN_DRIVER = "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  {}  Release Build"


def enter(*arguments, **environ):
    command = ["sh", ROOT / "image/entrypoint.sh", *arguments]
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environ = clean_environ(**{"PATH": path, "CUDA_COMPAT_DIR": ""} | environ)
    return subprocess.run(command, env=environ, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("version_text", "is_used"),
    [
        (CLOSED_DRIVER.format("470.256.02"), True),
        (OPEN_DRIVER.format("550.163.01"), True),
        (CLOSED_DRIVER.format("560.9"), True),
        (CLOSED_DRIVER.format("560.35.05"), False),
        (OPEN_DRIVER.format("580.95.05"), False),
        (OPEN_DRIVER.format("1000.1"), False),
        ("unreadable", False),
        (None, False),
    ],
)
def test_cuda_compat_is_used_only_on_an_older_driver(tmp_path, version_text, is_used):
    (tmp_path / "libcuda.so.560.35.05").touch()
    (tmp_path / "libcuda.so.1").symlink_to("libcuda.so.560.35.05")
    if version_text:
        (tmp_path / "version").write_text(f"{version_text}\nGCC version:  gcc version 7.3.1\n")
    done = enter(
        *("printenv", "LD_LIBRARY_PATH"),
        LD_LIBRARY_PATH="/lib64",
        CUDA_COMPAT_DIR=str(tmp_path),
        NVIDIA_DRIVER_VERSION_FILE=str(tmp_path / "version"),
    )
    assert done.stdout == (f"{tmp_path}:/lib64\n" if is_used else "/lib64\n")
    events = [json.loads(line)["event"] for line in done.stderr.splitlines()]
    assert events == ["cuda_compat_used"] * is_used


def test_serve_is_stoker_and_anything_else_is_a_command():
    assert "Serve MODEL" in enter("serve", "--help").stdout
    assert enter("printf", "%s|", "a b", "$HOME").stdout == "a b|$HOME|"
    assert enter("sh", "-c", "exit 7").returncode == 7


def test_a_missing_home_moves_to_the_temporary_folder(tmp_path):
    done = enter("printenv", "HOME", HOME=str(tmp_path / "missing"), TMPDIR=str(tmp_path))
    assert done.stdout == f"{tmp_path}\n"


@pytest.fixture
def script(tmp_path):
    return Script(tmp_path)


def test_help_needs_no_prerequisite(script):
    assert "--no-push" in script.run("--help").stdout


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (["--gpu"], "no option --gpu"),
        (["--tag"], "--tag needs a value"),
        (["--tag=a b"], "not a tag"),
        (["My Model"], "not a repository's name"),
        (["a", "b"], "Give one repository"),
        (["--engine", "rkt"], "docker or podman"),
    ],
)
def test_a_bad_argument_is_named(script, arguments, text):
    assert text in script.refusal(*arguments)


def test_each_missing_prerequisite_is_named_before_the_build(script):
    assert "docker is not installed. podman is not installed." in script.refusal()
    script.add("docker", DOCKER_STAND_IN)
    assert "Is it running" in script.refusal(FAIL_AT="info")
    assert "buildx plugin" in script.refusal(FAIL_AT="buildx version")
    assert "AWS CLI is not installed" in script.refusal()
    script.add_aws()
    assert "No AWS region" in script.refusal(AWS_DEFAULT_REGION="")
    assert "no working credentials" in script.refusal(AWS_ACCESS_KEY_ID="")
    assert not script.calls("buildx build")


def test_no_push_builds_the_cpu_image_without_aws(script):
    script.add("docker", DOCKER_STAND_IN)
    assert script.run("--cpu", "--no-push", "--", "--no-cache").stdout == "stoker:cpu\n"
    (build,) = script.calls("buildx build")
    for word in (
        "--provenance=false",
        "oci-mediatypes=false",
        "linux/amd64",
        "ubuntu:24.04",
        "--no-cache",
    ):
        assert word in build
    assert "The build failed" in script.refusal("--no-push", FAIL_AT="buildx build")


def test_the_torchserve_image_has_a_tag_that_kserve_leaves_alone(script):
    script.add("docker", DOCKER_STAND_IN)
    assert script.run("--torchserve", "--no-push").stdout == "stoker:torchserve-gpu\n"
    assert "--target torchserve" in script.calls("buildx build")[0]


def test_docker_builds_in_its_daemon_unless_the_user_names_a_builder(script):
    script.add("docker", DOCKER_STAND_IN)
    script.run("--no-push", BUILDX_BUILDER="")
    script.run("--no-push", BUILDX_BUILDER="mine")
    assert script.calls("builder") == ["builder desktop-linux", "builder mine"]


def test_a_push_creates_the_repository_and_logs_in_without_showing_the_password(script):
    script.add("docker", DOCKER_STAND_IN)
    script.add_aws()
    with local_aws() as endpoint:
        # moto's own repository addresses look like real ones, so they are never used.
        arguments = ("team/model", "--region=cn-north-1", "--tag=v1", "--registry=127.0.0.1:9")
        done = script.run(*arguments, AWS_ENDPOINT_URL=endpoint)
        ecr = boto3.client("ecr", region_name="cn-north-1", endpoint_url=endpoint)
        assert ecr.describe_repositories()["repositories"][0]["repositoryName"] == "team/model"
    assert done.stdout == f"127.0.0.1:9/team/model@{DIGEST}\n"
    assert script.calls("push") == ["push 127.0.0.1:9/team/model:v1"]
    assert "auth-token" in (script.folder / "password").read_text()
    assert "auth-token" not in done.stderr + "".join(script.calls(""))


def test_the_registry_is_the_one_that_ecr_names_and_an_oci_manifest_is_caught(script):
    script.add("docker", DOCKER_STAND_IN)
    script.add("aws", "#!/bin/sh\necho 127.0.0.1:9/stoker")
    assert script.run().stdout == f"127.0.0.1:9/stoker@{DIGEST}\n"
    assert "OCI" in script.refusal(MEDIA_TYPE="application/vnd.oci.image.index.v1+json")
    assert "Cannot log in" in script.refusal(FAIL_AT="login")
    assert "Cannot push" in script.refusal(FAIL_AT="push")
