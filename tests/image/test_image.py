"""The image, run as a host runs it. Every container has a read-only root and model, an unknown
user and no network.
"""

import json
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from base64 import b64encode
from contextlib import contextmanager, suppress
from pathlib import Path

import boto3
import pytest

from tests.harness import PATIENCE_S, PHOTO, ROOT, clean_environ, copy_project, wait_for
from tests.image.engine import BUILD_SCRIPT, podman, run
from tests.local_aws import local_aws

pytestmark = pytest.mark.image

DOCKER_V2 = "application/vnd.docker.distribution.manifest.v2+json"
ECR_PASSWORD = "123456789012-auth-token"  # moto's.
ECR_PASSWORD_BCRYPT = "$2b$04$zPeJtm1pGYxPgHVRILfmdul1zDSlagEkVJr8SP.yGYLYohkdH9aZ2"
EXAMPLE = ROOT / "handler/stoker_handler/examples/segment/code/inference.py"
PROCESSES = """
import json, psutil
print(json.dumps([[p.pid, p.status(), *p.cmdline()] for p in psutil.process_iter()]))
"""


def value_of(container, expression):
    return json.loads(container.invoke("evaluate", expression=expression))["value"]


def test_it_serves_as_pid_1_although_everything_is_locked_down(start):
    container = start("--env=SAGEMAKER_BIND_TO_PORT=9123")
    assert container.events("server_started")[0]["url"] == "http://0.0.0.0:9123"
    assert value_of(container, "torch.ones(3).sum().item()") == 3
    assert json.loads(container.exec("python", "-c", PROCESSES))[0][-2:] == [
        "/opt/venv/bin/stoker",
        "serve",
    ]
    assert container.is_healthy()
    assert value_of(container, "os.getuid()") == 54321
    assert value_of(container, "os.listdir('/sys/class/net')") == ["lo"]
    for folder in ("/tmp", "/opt/ml/model"):
        assert "Read-only" in container.invoke("evaluate", expression=f"open('{folder}/x', 'w')")
    assert value_of(container, "os.access(Path.home(), os.W_OK)")
    assert value_of(container, "__import__('getpass').getuser()")


def test_the_bundled_example_segments_a_photo(start):
    container = start(f"--volume={PHOTO}:/photo.jpg:ro", handler=EXAMPLE)
    container.exec("stoker", "invoke", "/photo.jpg", "--output=/dev/shm/mask.png")
    script = "from PIL import Image; print(*(Image.open(p).size for p in sys.argv[1:]), sep='|')"
    sizes = container.exec(
        "python", "-c", f"import sys; {script}", "/photo.jpg", "/dev/shm/mask.png"
    )
    assert len(set(sizes.split("|"))) == 1


def test_other_arguments_run_as_a_command_with_what_migrating_users_import(image):
    modules = ["captum", "cv2", "h5py", "pandas", "scipy", "sklearn", "transformers", "yaml"]
    modules += ["google.cloud.storage", "grpc"]
    modules += ["mms.service", "sagemaker_inference.decoder", "ts.torch_handler.base_handler"]
    script = 'python -c "import $0" >&2 && find / -xdev -name "*.jar"'
    assert (
        podman("run", "--rm", "--network=none", image, "sh", "-c", script, ",".join(modules)) == ""
    )


def test_its_labels_claim_only_what_it_supports(image):
    (facts,) = json.loads(podman("image", "inspect", image))
    assert {name: value for name, value in facts["Labels"].items() if "sagemaker" in name} == {
        "com.amazonaws.sagemaker.capabilities.accept-bind-to-port": "true",
        "com.amazonaws.sagemaker.capabilities.multi-models": "true",
    }
    assert facts["Size"] < 10**10


def test_a_stop_finishes_one_request_answers_an_endless_one_and_takes_under_25_s(start, tmp_path):
    signs = tmp_path / "signs"
    signs.mkdir()
    signs.chmod(0o777)
    container = start(f"--volume={signs}:/signs", "--env=STOKER_WORKERS=2")
    calls = [
        container.begin("wait", started="/signs/first", until="/signs/go"),
        container.begin("spin", started="/signs/second"),
    ]
    wait_for(lambda: (signs / "first").exists() and (signs / "second").exists(), "both calls")
    stop = subprocess.Popen(["podman", "stop", "--time=25", container.name])  # Then SIGKILL.
    wait_for(lambda: "draining" in container.log, "the drain")
    (signs / "go").touch()
    assert "pid" in json.loads(calls[0].communicate(timeout=PATIENCE_S)[0])
    calls[1].communicate(timeout=PATIENCE_S)
    assert stop.wait(PATIENCE_S) == 0
    assert container.state["ExitCode"] == 0
    assert [event["status"] for event in container.events("request_failed")] == [503]


def test_orphans_and_crashes_leave_no_zombies(start):
    container = start()
    container.invoke("start_children", pids="/dev/shm/pids", then="exit_now")
    assert container.events("worker_died")
    container.invoke("evaluate", expression="os.system('(true &) ; (true &)')")
    container.exec("sh", "-c", "(true &) ; (true &)")  # These fall to PID 1.

    def leftovers():
        processes = json.loads(container.exec("python", "-c", PROCESSES))
        return [each for each in processes if each[1] == "zombie" or "3600" in each]

    wait_for(lambda: not leftovers(), "the orphans to be reaped", limit_s=30)


def test_a_leaking_handler_is_recycled_before_the_kernel_kills_it(start):
    container = start("--memory=700m", "--memory-swap=700m")
    pids = {json.loads(container.invoke("leak", size_mb=40))["pid"] for _ in range(40)}
    assert len(pids) > 2
    assert {event["reason"] for event in container.events("worker_recycled")} == {"host_growth"}
    oom_kills = "__import__('stoker.system._cgroup').system._cgroup.Cgroup().oom_kills()"
    assert value_of(container, oom_kills) == 0
    # The limit is real: the same amount at once is fatal.
    assert "507 out_of_memory" in container.invoke("leak", size_mb=1600)
    assert value_of(container, "1 + 1") == 2


def test_a_pool_that_dies_fails_the_health_check(start, tmp_path):
    (tmp_path / "breakable.py").write_text(
        "from puppet import *\n"
        "def model_fn(model_dir):\n"
        "    assert not Path('/dev/shm/broken').exists()\n"
    )
    container = start("--env=STOKER_PRELOAD=imports", handler=tmp_path / "breakable.py")
    assert container.is_healthy()
    container.invoke("exit_now", started="/dev/shm/broken")
    wait_for(lambda: not container.is_healthy(), "the health check to fail")
    assert container.state["Running"] and "503 unavailable" in container.invoke()
    container.exec("rm", "/dev/shm/broken")
    wait_for(container.is_healthy, "the health check to pass again")


def test_a_change_to_the_code_rebuilds_without_the_network(image, build_options, tmp_path):
    copy_project(tmp_path)
    (tmp_path / "container/stoker/_new.py").write_text("print('changed')")
    (tmp_path / "container/stoker/_new.py").chmod(0o600)
    options = [option.replace("--network=host", "--network=none") for option in build_options]
    script = (tmp_path / BUILD_SCRIPT.name, "--engine=podman", "--cpu", "--no-push")
    started_at = time.monotonic()
    changed = run(*script, "stoker-test-changed", "--", *options)
    print(f"The rebuild took {time.monotonic() - started_at:.1f} s.")
    try:
        command = ("python", "-m", "stoker._new")
        assert podman("run", "--rm", "--network=none", "--user=7", changed, *command) == "changed"
    finally:
        podman("rmi", changed)


@contextmanager
def local_registry(folder):
    """A registry that takes only the password that moto's ECR gives."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (folder / "htpasswd").write_text(f"AWS:{ECR_PASSWORD_BCRYPT}\n")
    config = {
        "version": "0.1",
        "log": {"level": "error", "accesslog": {"disabled": True}},
        "http": {"addr": f"127.0.0.1:{port}"},
        "storage": {"filesystem": {"rootdirectory": str(folder / "blobs")}},
        "auth": {"htpasswd": {"realm": "test", "path": str(folder / "htpasswd")}},
    }
    (folder / "registry.yml").write_text(json.dumps(config))

    def is_listening():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    with subprocess.Popen(["docker-registry", "serve", folder / "registry.yml"]) as process:
        try:
            wait_for(is_listening, "the registry")
            yield f"127.0.0.1:{port}"
        finally:
            process.kill()
            shutil.rmtree(folder / "blobs", ignore_errors=True)


def test_a_push_creates_the_repository_and_sends_a_docker_v2_manifest(build_options, tmp_path):
    with local_aws() as endpoint, local_registry(tmp_path) as registry:
        (tmp_path / "registries").write_text(f'[[registry]]\nlocation="{registry}"\ninsecure=true')
        environ = clean_environ(
            AWS_ENDPOINT_URL=endpoint,
            CONTAINERS_REGISTRIES_CONF=str(tmp_path / "registries"),
            REGISTRY_AUTH_FILE=str(tmp_path / "auth.json"),
        )
        environ["PATH"] = f"{Path(sys.executable).parent}:{environ['PATH']}"
        script = (BUILD_SCRIPT, "--engine=podman", "--cpu", f"--registry={registry}")
        address = run(*script, "team/model", "--", *build_options, env=environ)
        podman("untag", f"{registry}/team/model:cpu", f"{registry}/team/model:cpu")

        assert boto3.client("ecr", endpoint_url=endpoint).describe_repositories(
            repositoryNames=["team/model"]
        )
        headers = {
            "Authorization": "Basic " + b64encode(f"AWS:{ECR_PASSWORD}".encode()).decode(),
            "Accept": f"application/vnd.oci.image.manifest.v1+json, {DOCKER_V2}",
        }
        url = f"http://{registry}/v2/team/model/manifests/cpu"
        with urllib.request.urlopen(urllib.request.Request(url, headers=headers)) as reply:
            assert reply.headers["Content-Type"] == json.load(reply)["mediaType"] == DOCKER_V2
            assert address == f"{registry}/team/model@{reply.headers['Docker-Content-Digest']}"
