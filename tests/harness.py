"""A real server in its own processes, and a plain client for it. Benchmarks use this too."""

import http.client
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).parent.parent
HANDLERS = ROOT / "tests" / "handlers"
PHOTO = ROOT / "samples" / "coffee.jpg"
STOKER = (sys.executable, "-m", "stoker")
# Far more than anything should take, so that a slow machine fails no test.
PATIENCE_S = 90


def wait_for(condition, what="the condition", limit_s=PATIENCE_S):
    give_up_at = time.monotonic() + limit_s
    while not (result := condition()):
        assert time.monotonic() < give_up_at, f"gave up waiting for {what}"
        time.sleep(0.005)
    return result


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def make_model(folder, handler):
    """A model folder whose inference.py is one of tests/handlers, or any other script."""
    (folder / "code").mkdir(parents=True, exist_ok=True)
    script = handler if isinstance(handler, Path) else HANDLERS / f"{handler}.py"
    shutil.copy(script, folder / "code" / "inference.py")
    shutil.copy(HANDLERS / "puppet.py", folder / "code")
    return folder


def copy_project(folder):
    """All that a wheel or an image is built from."""
    for name in ("container", "handler", "image", "infra"):
        clutter = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=clutter)
    files = ["Dockerfile", ".dockerignore", "build_and_push.sh", "constraints.txt"]
    for name in (*files, "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)


def clean_environ(**extra):
    """None of the developer's own settings, and no way to reach a real AWS account."""
    foreign = ("STOKER_", "SAGEMAKER_", "TS_", "MMS_", "AWS_", "OMP_NUM_THREADS", "PYTORCH_")
    return {name: value for name, value in os.environ.items() if not name.startswith(foreign)} | {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "DO_NOT_TRACK": "1",
        **extra,
    }


@contextmanager
def memory_cgroup(size_mb):
    """A new cgroup inside our own. Yields the words to put before a command to run it there."""
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    paths = dict(line.split(":", 2)[1:] for line in lines)
    is_v1 = "memory" in paths
    parent = f"/sys/fs/cgroup/memory{paths['memory']}" if is_v1 else f"/sys/fs/cgroup{paths['']}"
    group = Path(tempfile.mkdtemp(prefix="stoker-", dir=parent))
    try:
        (group / ("memory.limit_in_bytes" if is_v1 else "memory.max")).write_text(f"{size_mb}M")
        yield ("sh", "-c", 'echo $$ > "$0" && exec "$@"', group / "cgroup.procs")
    finally:
        wait_for(lambda: not (group / "cgroup.procs").read_text(), "the cgroup to empty")
        group.rmdir()


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def error(self):
        return self.json["error"]

    @property
    def request_id(self):
        return self.headers["X-Request-Id"]


class Call:
    """A request that has been sent. Its caller may wait for the reply, or leave."""

    def __init__(self, port, method, path, body=None, headers=None):
        self.connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE_S)
        self.connection.request(method, path, body, headers or {})

    def reply(self):
        with closing(self.connection):
            response = self.connection.getresponse()
            return Reply(response.status, response.headers, response.read())

    def leave(self):
        self.connection.close()


class Server:
    """`stoker serve` on a free port, with a model or a list of arguments. Keywords are settings."""

    def __init__(self, model, *, environ=None, command=STOKER, popen=None, **settings):
        self.model = model
        environ = environ or {}
        if "CUDA_VISIBLE_DEVICES" not in environ and "LD_LIBRARY_PATH" not in environ:
            settings = {"device": "cpu"} | settings
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
        flags = [flag.removesuffix("=True") for flag in flags]
        arguments = model if isinstance(model, list) else [str(model)]
        self._start([*command, "serve", *arguments, "--port=0", *flags], environ, popen)

    def _start(self, words, environ, popen):
        self.lines = []
        self._events = []
        self.is_reading_log = threading.Event()
        self.is_reading_log.set()
        self.process = subprocess.Popen(
            words,
            env=clean_environ(**environ),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            **(popen or {}),
        )
        self._log_reader = threading.Thread(target=self._read_log, daemon=True)
        self._log_reader.start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def close(self):
        self.is_reading_log.set()
        if self.process.poll() is None:
            self.process.send_signal(2)
        try:
            self.wait_exit()
        finally:
            self.process.kill()
        bugs = self.events("front_crashed") + self.events("connection_failed")
        assert not bugs, bugs[0]["traceback"]

    def _read_log(self):
        with self.process.stdout as output:
            for line in output:
                self.is_reading_log.wait()
                self.lines.append(line)
                with suppress(ValueError):
                    self._events.append(json.loads(line))

    # The log.

    @property
    def log(self):
        return b"".join(self.lines).decode(errors="replace")

    def events(self, event=None, **fields):
        wanted = (fields | {"event": event} if event else fields).items()
        return [each for each in self._events[:] if all(each.get(k) == v for k, v in wanted)]

    def event(self, event=None, **fields):
        """The first such event, once there is one."""

        def find():
            has_ended = not self._log_reader.is_alive()
            found = self.events(event, **fields)
            assert found or not has_ended, f"no {event} {fields} in:\n{self.log[-3000:]}"
            return found

        return wait_for(find, f"the event {event} {fields}")[0]

    # Its state.

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def port(self):
        if "_port" not in vars(self):
            self._port = int(self.event("server_started")["url"].rpartition(":")[2])
        return self._port

    def wait_ready(self):
        """Until every worker, and not just the first, has loaded."""
        self.event("health_changed", state="serving")
        wait_for(lambda: all(w["state"] in ("idle", "spare") for w in self.workers()), "workers")
        return self

    def wait_state(self, state):
        return wait_for(lambda: (s := self.status())["state"] == state and s, f"the state {state}")

    def wait_queue(self, length):
        wait_for(lambda: self.status()["queue"]["length"] == length, f"a queue of {length}")

    def wait_exit(self):
        status = self.process.wait(PATIENCE_S)
        self._log_reader.join(PATIENCE_S)
        return status

    def ping(self):
        return self.get("/ping").status

    def status(self):
        return self.get("/status").json

    def workers(self):
        return self.status()["workers"]

    def descendants(self):
        return [child.pid for child in psutil.Process(self.process.pid).children(recursive=True)]

    # Calling it.

    def get(self, path):
        return Call(self.port, "GET", path).reply()

    def load(self, name, url=None):
        """As SageMaker asks a multi-model container."""
        order = {"model_name": name, "url": str(url or self.model / name)}
        return self.post(json.dumps(order), "application/json", path="/models")

    def unload(self, name):
        return Call(self.port, "DELETE", f"/models/{name}").reply()

    def post(self, body, content_type=None, *, path="/invocations", headers=None):
        return self.send(body, content_type, path=path, headers=headers).reply()

    def send(self, body, content_type=None, *, path="/invocations", headers=None):
        headers = ({"Content-Type": content_type} if content_type else {}) | (headers or {})
        return Call(self.port, "POST", path, body, headers)

    def begin(self, do="identify", *, deadline_ms=None, model=None, **arguments):
        """Ask the puppet handler to do something, without waiting for it."""
        attributes = {"X-Amzn-SageMaker-Custom-Attributes": f"deadline_ms={deadline_ms}"}
        body = json.dumps({"do": do, **arguments}, default=str)
        path = f"/models/{model}/invoke" if model else "/invocations"
        return self.send(
            body, "application/json", path=path, headers=attributes if deadline_ms else None
        )

    def occupy(self, do="wait", **arguments):
        """Like `begin`, but returns only once the handler is at it."""
        with tempfile.TemporaryDirectory() as folder:
            started = Path(folder, "started")
            call = self.begin(do, started=started, **arguments)
            wait_for(started.exists, "the handler to start")
        return call

    def invoke(self, do="identify", **arguments):
        return self.begin(do, **arguments).reply()

    def worker_pid(self):
        reply = self.invoke()
        assert reply.status == 200, reply.body
        return reply.json["pid"]

    def upload_and_abandon_some(self, body, calls):
        """Every fifth caller leaves halfway through its upload."""
        head = b"POST /invocations HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n"
        for number in range(calls):
            if number % 5:
                assert self.post(body).status == 200
                continue
            with self.connect() as sock:
                sock.sendall(head % (2 * len(body)) + body)

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=PATIENCE_S)
