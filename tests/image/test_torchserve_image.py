"""The image that stands in for TorchServe's, started in the ways that its users start that one."""

import json
import subprocess
from contextlib import ExitStack

import pytest
import yaml

from tests.harness import PATIENCE_S, ROOT, wait_for
from tests.image.engine import BUILD_SCRIPT, Container, podman, run
from tests.image.programs import HANDLER, make_store

pytestmark = pytest.mark.image

HOME = "/home/model-server"
CALL = """
import sys, urllib3
url, body = sys.argv[1:]
headers = {"Content-Type": "application/json"}
reply = urllib3.request("POST" if body else "GET", url, body=body, headers=headers, timeout=90)
assert reply.status == 200, reply.data
print(reply.data.decode())
"""
GRPC_HEALTH = """
import grpc, sys
check = grpc.insecure_channel(sys.argv[1]).unary_unary("/grpc.health.v1.Health/Check")
print(check(b"", timeout=90, wait_for_ready=True).hex())
"""
SERVING = "0801"
# As people write them, with a flag and its value in one argument, and no --foreground.
USERS_DOCKERFILE = """
FROM {image}
RUN pip install --no-cache-dir shapely "six<1.17"
COPY sleeper.py .
RUN printf '\\nservice_envelope=json\\ninference_address=http://0.0.0.0:7080' >> config.properties
RUN torch-model-archiver --model-name sleeper --version 1.0 --handler sleeper.py \\
    --export-path /home/model-server/model-store
ENV NAME=mine
CMD ["torchserve", "--start", "--ts-config /home/model-server/config.properties", \\
     "--models", "$NAME=sleeper.mar", "--disable-token-auth"]
"""


@pytest.fixture(scope="module")
def image(build_options):
    script = (BUILD_SCRIPT, "--engine=podman", "--cpu", "--torchserve", "--no-push")
    return run(*script, "stoker-test", "--", *build_options)


@pytest.fixture
def start(tmp_path):
    with ExitStack() as stack:

        def start(*arguments):
            stack.callback((container := Container(*arguments, folder=tmp_path)).remove)
            return container

        yield start


@pytest.fixture
def models(tmp_path):
    """KServe's layout, with the settings of TorchServe's own samples."""
    snapshot = make_store(tmp_path / "models/model-store")
    (tmp_path / "models/config").mkdir()
    (tmp_path / "models/config/config.properties").write_text(
        "inference_address=http://0.0.0.0:8080\nmanagement_address=http://0.0.0.0:8081\n"
        "metrics_address=http://0.0.0.0:8082\nmetrics_mode=prometheus\nenable_envvars_config=true\n"
        f"number_of_netty_threads=32\njob_queue_size=10\nmodel_store={HOME}/model-store\n{snapshot}"
    )
    return tmp_path / "models"


def call(container, port_and_path, body=""):
    url = f"http://127.0.0.1:{port_and_path}"
    return container.exec("python", "-c", CALL, url, body and json.dumps(body))


def exit_status(container):
    return int(podman("wait", container.name, timeout=PATIENCE_S))


def test_a_store_and_its_config_are_served_on_every_port(image, start, models):
    container = start(
        f"--volume={models}/model-store:{HOME}/model-store:ro",
        f"--volume={models}/config/config.properties:{HOME}/config.properties:ro",
        image,
    ).wait_ready()
    assert "pid" in json.loads(call(container, "8080/predictions/sleeper", {"seconds": 0}))
    assert json.loads(call(container, "8080/ping"))["status"] == "Healthy"
    assert json.loads(call(container, "8081/models/sleeper"))[0]["minWorkers"] == 2
    metrics = call(container, "8082/metrics")
    assert "ts_inference_requests_total{" in metrics and "stoker_active_requests 0" in metrics
    assert container.exec("python", "-c", GRPC_HEALTH, "127.0.0.1:7070") == SERVING
    assert container.exec("sh", "-c", "echo $(id -u) $(id -un) $PWD") == f"1000 model-server {HOME}"
    # The container may end before this command does, and take it along.
    podman("exec", "--detach", container.name, "torchserve", "--stop")
    assert exit_status(container) == 0


def test_a_dockerfile_that_starts_from_it_builds_and_ends_with_its_server(
    image, start, build_options, tmp_path
):
    (tmp_path / "Dockerfile").write_text(USERS_DOCKERFILE.format(image=image))
    (tmp_path / "sleeper.py").write_text(f"import shapely\n{HANDLER}")
    podman("build", "--format=docker", "--tag=stoker-test:users", *build_options, tmp_path)
    try:
        container = start("stoker-test:users")
        wait_for(lambda: "worker_ready" in container.log, "a worker")
        reply = call(container, "7080/predictions/mine", {"instances": [{"seconds": 0}]})
        assert "pid" in json.loads(reply)["predictions"][0]
        container.exec("sh", "-c", 'kill -KILL "$(cat "$TEMP/.model_server.pid")"')
        assert exit_status(container) == 137

        podman("start", container.name)  # With the dead server's pid file still there.
        wait_for(lambda: container.log.count("Model server started") == 2, "the second start")
        podman("stop", "--time=60", container.name)
        assert exit_status(container) == 0
    finally:
        podman("untag", "stoker-test:users")


def test_kserves_runtime_serves_with_a_read_only_root_and_drains(image, start, models):
    runtime = yaml.safe_load((ROOT / "infra/kserve/standard/runtime.yaml").read_text())
    (spec,) = runtime["spec"]["containers"]
    config = models / "config/config.properties"
    config.write_text(config.read_text().replace(":8080", ":8085").replace(":8081", ":8085"))
    container = start(
        *("--read-only", "--read-only-tmpfs=false", "--tmpfs=/tmp:exec,mode=1777"),
        *(f"--env={each['name']}={each['value']}" for each in spec["env"]),
        *("--env=TS_SERVICE_ENVELOPE=kserve", "--env=PROTOCOL_VERSION=v1"),
        *(f"--volume={models}:/mnt/models:ro", image, *spec["args"]),
    ).wait_ready()
    python = ("podman", "exec", container.name, "python", "-c", CALL)
    for probe in ("startupProbe", "livenessProbe"):
        url = "http://127.0.0.1:{port}{path}".format(**spec[probe]["httpGet"])
        wait_for(lambda url=url: not subprocess.run([*python, url, ""]).returncode, probe)
    reply = call(container, "8080/v1/models/sleeper:predict", {"instances": [{"seconds": 0}]})
    assert "pid" in json.loads(reply)["predictions"][0]
    assert container.exec("python", "-c", GRPC_HEALTH, "127.0.0.1:8081") == SERVING
    podman("stop", "--time=60", container.name)
    assert exit_status(container) == 0 and "draining" in container.log


def test_a_start_that_fails_ends_the_container(image, start):
    assert exit_status(start(image, "torchserve --start --model-store missing && sleep 999")) > 0
