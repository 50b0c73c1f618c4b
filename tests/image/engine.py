"""The real Dockerfile, built and run by podman with no image registry in reach."""

import json
import os
import subprocess
import tempfile
import uuid
from pathlib import Path

from tests.harness import PATIENCE_S, ROOT, wait_for

BASE_IMAGE = "localhost/stoker-test-base:bookworm"
BUILD_SCRIPT = ROOT / "build_and_push.sh"
# crun refuses hybrid cgroups, and podman's own limits can be above the machine's.
CONTAINERS_CONF = """
[containers]
default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]
[engine]
runtime = "runc"
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command}\n{done.stdout[-4000:]}\n{done.stderr[-4000:]}"
    return done.stdout.strip()


def podman(*arguments, **options):
    return run("podman", *arguments, **options)


def make_base_image():
    if subprocess.run(["podman", "image", "exists", BASE_IMAGE]).returncode == 0:
        return
    with tempfile.TemporaryDirectory() as folder:
        run("debootstrap", "--variant=minbase", "bookworm", f"{folder}/root")
        run("sh", "-c", 'rm "$0"/var/cache/apt/archives/*.deb', f"{folder}/root")
        run("tar", "-C", f"{folder}/root", "-cf", f"{folder}/root.tar", ".")
        podman(
            "import", "--change=ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin", f"{folder}/root.tar",
            BASE_IMAGE,
        )  # fmt: skip


def build_options(folder):
    """For the base above, and the torch that this machine's pip gives the other tests."""
    (torch,) = (
        pin for pin in (ROOT / "constraints.txt").read_text().split() if pin.startswith("torch==")
    )
    options = [
        "--network=host",
        "--pull=never",
        f"--build-arg=BASE_IMAGE={BASE_IMAGE}",
        f"--build-arg=TORCH_PACKAGES={os.environ.get('TORCH_PACKAGES', torch)}",
        f"--build-arg=TORCH_INDEX_URL={os.environ.get('TORCH_INDEX_URL', '')}",
    ]
    lines = ["[global]"]
    for name in ("cert", "find-links", "index-url"):
        if value := os.environ.get(f"PIP_{name.upper().replace('-', '_')}"):
            if Path(value).exists():
                options.append(f"--volume={value}:/run/pip/{name}:ro")
                value = f"/run/pip/{name}"
            lines.append(f"{name} = {value}")
    (folder / "pip.conf").write_text("\n".join(lines))
    return [*options, f"--volume={folder}/pip.conf:/etc/pip.conf:ro"]


class Container:
    """`podman run ARGUMENTS`, by default with no network. Calls come from inside."""

    def __init__(self, *arguments, folder):
        self.name = f"stoker-test-{uuid.uuid4().hex[:12]}"
        podman(
            *("run", "--detach", f"--name={self.name}", "--cap-drop=all"),
            *([] if "--network=host" in arguments else ["--network=none"]),
            *arguments,
            cwd=folder,  # After a kill for memory, podman's monitor leaves a file there.
        )

    @classmethod
    def locked_down(cls, image, model, *options, is_mounted=True):
        """`IMAGE serve`, as locked down as a host may make it."""
        return cls(
            *("--read-only", "--read-only-tmpfs=false", "--user=54321:54321", "--passwd=false"),
            *([f"--volume={model}:/opt/ml/model:ro"] if is_mounted else []),
            *(*options, image, "serve"),
            folder=model.parent,
        )

    def remove(self):
        print(self.log[-8000:])  # Shown if the test failed.
        podman("rm", "--force", "--time=0", self.name)

    @property
    def log(self):
        return podman("logs", self.name)

    @property
    def state(self):
        return json.loads(podman("inspect", "--format={{json .State}}", self.name))

    def events(self, event):
        return [each for each in map(json.loads, self.log.splitlines()) if each["event"] == event]

    def wait_ready(self):
        wait_for(lambda: self.events("worker_ready") or not self.state["Running"], "a worker")
        assert self.state["Running"], self.log
        return self

    def is_healthy(self):
        check = subprocess.run(["podman", "healthcheck", "run", self.name], capture_output=True)
        assert check.returncode in (0, 1), check.stderr
        return check.returncode == 0

    def exec(self, *command, **options):
        return podman("exec", "--interactive", self.name, *command, **({"input": ""} | options))

    def begin(self, do="identify", **arguments):
        """Ask the puppet handler to do something, without waiting for it."""
        script = 'printf %s "$0" | stoker invoke - --content-type application/json'
        order = json.dumps({"do": do, **arguments})
        command = ["podman", "exec", self.name, "sh", "-c", script, order]
        return subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )

    def invoke(self, do="identify", **arguments):
        return self.begin(do, **arguments).communicate(timeout=PATIENCE_S)[0]
