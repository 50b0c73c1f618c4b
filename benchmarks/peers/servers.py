"""Starting each server on loopback with one worker, and keeping it still while others are timed."""

import json
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from array import array
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.harness import STOKER, Call, clean_environ, wait_for

HERE = Path(__file__).parent
# One type for all, so that no server parses the body before the workload does.
HEADERS = {"Content-Type": "application/octet-stream"}
QUIET_LOG4J = '<Configuration><Loggers><Root level="warn"/></Loggers></Configuration>'


@dataclass(frozen=True)
class Work:
    title: str
    workload: str
    body: bytes
    connections: int
    batch_size: int = 1
    seconds: int = 1  # Of a round.
    workers: int = 1  # Stoker's.
    busy_cores: int = 0  # Kept so by other processes.
    timeout_s: int = 3600  # Longer than any server is kept paused.
    model: str = ""


def free_ports(count):
    with ExitStack() as stack:
        socks = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [sock.getsockname()[1] for sock in socks]


def environ_for(work, device, delay_ms=0):
    return clean_environ(
        BENCH_WORKLOAD=work.workload,
        BENCH_BATCH_SIZE=str(work.batch_size),
        BENCH_BATCH_DELAY_MS=str(delay_ms),
        BENCH_DEVICE=device,
        BENCH_MODEL=work.model,
        BENCH_TIMEOUT_S=str(work.timeout_s),
        OMP_NUM_THREADS="1",
        MKL_NUM_THREADS="1",
        TOKENIZERS_PARALLELISM="false",
        OTEL_SDK_DISABLED="true",
        PYTHONPATH=str(HERE),
    )


def stoker(peer):
    shutil.copy(HERE / "for_stoker.py", peer.folder / "inference.py")
    settings = [f"--port={peer.port}", f"--device={peer.device}", f"--workers={peer.work.workers}"]
    settings += [f"--max-batch-size={peer.work.batch_size}", f"--deadline-s={peer.work.timeout_s}"]
    return [*STOKER, "serve", peer.folder, *settings]


def stoker_on_predictions(peer):
    peer.path = "/predictions/model"
    return stoker(peer)


def stoker_with_a_store(peer):
    command, model = stoker(peer), peer.folder / "store" / "model"
    model.mkdir(parents=True)
    (peer.folder / "inference.py").rename(model / "inference.py")
    peer.path = "/predictions/model"
    return [model.parent if each == peer.folder else each for each in command] + ["--multi-model"]


def checkout(folder):
    """Stoker as it is in another working tree."""

    def command(peer):
        roots = [Path(folder, root).absolute() for root in ("container", "handler", "infra")]
        return ["env", f"PYTHONPATH={':'.join(map(str, [*roots, HERE]))}", *stoker(peer)]

    return command


def flask(worker_class):
    def command(peer):
        options = ["-w1", "-k", worker_class, f"--timeout={peer.work.timeout_s}"]
        options += ["--no-control-socket"]
        if worker_class == "sync" and peer.device == "cpu":
            options += ["--preload"]
        return [peer.bin / "gunicorn", f"-b127.0.0.1:{peer.port}", *options, "for_flask:app"]

    return command


def mosec(peer):
    options = [
        "--address=127.0.0.1",
        f"--port={peer.port}",
        f"--timeout={peer.work.timeout_s * 1000}",
        "--log-level=warning",
    ]
    peer.health_path = "/"
    return [peer.bin / "python", HERE / "for_mosec.py", *options]


def litserve(peer):
    peer.health_path = "/health"
    return [peer.bin / "python", HERE / "for_litserve.py", str(peer.port)]


def torchserve(peer):
    model = peer.folder / "store" / "model"
    (model / "MAR-INF").mkdir(parents=True)
    for name in ("for_torchserve.py", "workloads.py"):
        shutil.copy(HERE / name, model)
    about = {"modelName": "model", "modelVersion": "1.0", "handler": "for_torchserve.py"}
    manifest = {"runtime": "python", "archiverVersion": "0.12.0", "model": about}
    (model / "MAR-INF" / "MANIFEST.json").write_text(json.dumps(manifest))
    workers = {"defaultVersion": True, "marName": "model", "minWorkers": 1, "maxWorkers": 1}
    workers["responseTimeout"] = peer.work.timeout_s
    batching = {"batchSize": peer.work.batch_size, "maxBatchDelay": peer.delay_ms}
    management, metrics, grpc, grpc_management, worker = free_ports(5)
    properties = {
        "inference_address": f"http://127.0.0.1:{peer.port}",
        "management_address": f"http://127.0.0.1:{management}",
        "metrics_address": f"http://127.0.0.1:{metrics}",
        "grpc_inference_address": "127.0.0.1",
        "grpc_management_address": "127.0.0.1",
        "grpc_inference_port": grpc,
        "grpc_management_port": grpc_management,
        "initial_worker_port": worker,
        "default_workers_per_model": 1,
        "enable_model_api": "true",
        "disable_system_metrics": "true",
        "enable_metrics_api": "false",
        "decode_input_request": "false",
        "models": json.dumps({"model": {"1.0": workers | batching}}),
    }
    (peer.folder / "config").write_text("".join(f"{k}={v}\n" for k, v in properties.items()))
    (peer.folder / "log4j2.xml").write_text(QUIET_LOG4J)
    peer.path, peer.management_port = "/predictions/model", management
    options = "--ts-config config --log-config log4j2.xml --model-store store --models model=model"
    flags = "--start --foreground --ncs --disable-token-auth"
    return [peer.bin / "torchserve", *flags.split(), *options.split()]


COMMANDS = {
    "Stoker": stoker,
    "TorchServe": torchserve,
    "mosec": mosec,
    "LitServe": litserve,
    "Flask gevent": flask("gevent"),
    "Flask sync": flask("sync"),
}

ROUTES = {"Stoker, /predictions": stoker_on_predictions, "Stoker, a store": stoker_with_a_store}


class Peer:
    """A running server. `start_s` is the time from its launch to its first answer."""

    def __init__(self, name, work, venv, device, delay_ms, launcher=()):
        self.name, self.work, self.device, self.delay_ms = name, work, device, delay_ms
        self.bin = Path(venv, "bin").absolute()
        self.folder = Path(tempfile.mkdtemp(prefix="bench-"))
        (self.port,), self.path, self.health_path = free_ports(1), "/invocations", "/ping"
        command = [*launcher, *(COMMANDS | ROUTES)[name](self)]
        environ = environ_for(work, device, delay_ms)
        environ |= dict.fromkeys(("TMPDIR", "TEMP", "BENCH_FOLDER"), str(self.folder))
        environ["PATH"] = f"{self.bin}:{environ['PATH']}"
        started_at = time.monotonic()
        with (self.folder / "log").open("w") as log:
            self._process = subprocess.Popen(
                command, cwd=self.folder, env=environ, stdout=log, stderr=log
            )
        self._seen = {psutil.Process(self._process.pid)}
        try:
            self.first_answer = wait_for(self._answer, f"{name} to answer")
        except BaseException:
            print((self.folder / "log").read_text()[-3000:], file=sys.stderr)
            self.close()
            raise
        self.start_s = time.monotonic() - started_at
        self.processes()

    @property
    def has_exited(self):
        return self._process.poll() is not None

    def _answer(self):
        assert not self.has_exited, f"{self.name} has exited"
        with suppress(OSError):
            reply = Call(self.port, "POST", self.path, self.work.body, HEADERS).reply()
            if reply.status == 200:
                return reply.body
        time.sleep(0.02)
        return None

    def processes(self):
        """Also those that were its descendants when last seen: some servers leave orphans."""
        for process in list(self._seen):
            with suppress(psutil.NoSuchProcess):
                self._seen.update(process.children(recursive=True))
        return sorted(self._seen, key=lambda process: process.pid)

    def totals(self):
        """CPU time and the workload's counters so far, and how many processes run the workload."""
        files = {int(path.name[9:]): path for path in self.folder.glob("counters-*")}
        totals = Counter()
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                totals["worker_cpu_s" if process.pid in files else "front_cpu_s"] += sum(
                    process.cpu_times()[:2]
                )
        for path in files.values():
            names = ("handler_s", "device_s", "batches", "items")
            totals.update(dict(zip(names, array("d", path.read_bytes()), strict=True)))
        return totals, len(files)

    def pause(self):
        self._each(psutil.Process.suspend)

    @contextmanager
    def running(self):
        self._each(psutil.Process.resume)
        yield self
        # Some servers go on with requests whose callers have left.
        wait_for(self._answer, f"{self.name} to catch up")
        self.pause()

    def close(self):
        self.pause()  # Or a parent could replace a child that has just been killed.
        self._each(psutil.Process.kill)
        self._process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _each(self, action):
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                action(process)
