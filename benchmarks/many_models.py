"""50 small models in one server: the time and memory that each takes, beside TorchServe."""

import argparse
import json
import shutil
import time
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import torch

from benchmarks.common import heading, machine, ms_since, row, spread
from benchmarks.peers.servers import Peer, Work
from tests.harness import Call, Server
from tests.local_handler import JSON, torchscript, torchserve_files, write_files

HANDLER = """
    import json, torch
    class Handler:
        def initialize(self, context):
            self.model = torch.jit.load(context.system_properties["model_dir"] + "/model.pt")
        def handle(self, rows, context):
            return [self.model(torch.tensor(json.loads(rows[0]["body"]))).tolist()]
"""
BODY = json.dumps([1.0] * 64)
IDLE_S = 20


def write_models(store, count):
    for number in range(count):
        files = torchserve_files(HANDLER, modelName=f"m{number}")
        write_files(store / f"m{number}", files | {"model.pt": torchscript(torch.nn.Linear(64, 4))})


def measure(name, processes, load, port, count):
    def pss_mb():
        return sum(each.memory_full_info().pss for each in processes()) / 2**20

    def idle_percent():
        def cpu_s():  # In nanoseconds, unlike psutil's figure.
            tasks = (t for each in processes() for t in Path(f"/proc/{each.pid}/task").iterdir())
            return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9

        before_s = cpu_s()
        time.sleep(IDLE_S)
        return (cpu_s() - before_s) / IDLE_S * 100

    loads_ms = []
    for number in range(count):
        started_at = time.monotonic()
        assert (reply := load(f"m{number}")).status == 200, reply.body
        loads_ms.append(ms_since(started_at))
        answer = Call(
            port, "POST", f"/models/m{number}/invoke", BODY, {"Content-Type": JSON}
        ).reply()
        assert len(answer.json) == 4, answer.body
        if number == 0:
            first_mb, first_percent = pss_mb(), idle_percent()
    each_mb, percent = (pss_mb() - first_mb) / (count - 1), idle_percent()
    each_percent = (percent - first_percent) / (count - 1)
    row(name, spread(loads_ms[1:]), f"{each_mb:.1f} MB", f"{each_percent:.3f}%")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers-venv", help="Without it, only Stoker is measured.")
    parser.add_argument("--models", type=int, default=50)
    options = parser.parse_args()
    print(machine())
    heading("Server", "A load after the first", "PSS a model", "Of a core, an idle model")
    with TemporaryDirectory() as folder:
        write_models(store := Path(folder), options.models)
        with Server(store, multi_model=True) as server:
            root = psutil.Process(server.wait_ready().process.pid)
            measure(
                "Stoker",
                lambda: [root, *root.children(True)],
                server.load,
                server.port,
                options.models,
            )
        if not options.peers_venv:
            return
        with closing(
            Peer("TorchServe", Work("", "noop", b"1", 1), options.peers_venv, "cpu", 0)
        ) as peer:
            shutil.copytree(store, peer.folder / "store", dirs_exist_ok=True)

            def load(name):
                path = f"/models?url={name}&model_name={name}&initial_workers=1&synchronous=true"
                return Call(peer.management_port, "POST", path).reply()

            measure("TorchServe", peer.processes, load, peer.port, options.models)


if __name__ == "__main__":
    main()
