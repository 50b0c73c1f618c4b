"""`stoker torchserve` on free ports, and archives for its store."""

import json

from tests.harness import STOKER, Call, Server, wait_for
from tests.local_handler import torchserve_files, zip_of

FREE_PORTS = """
inference_address=http://127.0.0.1:0
management_address=http://127.0.0.1:0
metrics_address=http://127.0.0.1:0
grpc_inference_port=0
grpc_management_port=0
default_workers_per_model=1
"""
HANDLER = """
import os, pathlib, time

def handle(rows, context):
    about = context.manifest["model"]
    if rows is None:
        print("loading", flush=True)
        while pathlib.Path(about.get("held_by", "/nowhere")).exists():
            time.sleep(0.01)
        assert not pathlib.Path(about.get("broken_by", "/nowhere")).exists(), "it is broken"
        return None
    if rows[0].get("body") == {"do": "raise"}:
        raise KeyError("a secret")
    return [
        {
            "name": context.model_name,
            "version": about["modelVersion"],
            "pid": os.getpid(),
            "row": repr(row),
            "rest": context.get_request_header(0, "url_path"),
            "explain": context.get_request_header(0, "explain"),
        }
        for row in rows
    ]
"""


def write_mar(path, name, version="1.0", config=None, source=HANDLER, **about):
    path.parent.mkdir(parents=True, exist_ok=True)
    about = {key: str(value) for key, value in about.items()}
    files = torchserve_files(source, config, modelName=name, modelVersion=version, **about)
    path.write_bytes(zip_of(files))
    return path


class TorchServe(Server):
    """It runs in `folder`, whose `store` has the models."""

    def __init__(self, folder, *flags, properties="", environ=None):
        self.folder = folder
        (folder / "store").mkdir(exist_ok=True)
        (folder / "config.properties").write_text(FREE_PORTS + properties)
        words = [*STOKER, "torchserve", "--start", "--foreground", "--model-store=store", *flags]
        environ = {"TMPDIR": str(folder), "STOKER_DEVICE": "cpu", **(environ or {})}
        self._start(words, environ, {"cwd": folder})

    def port_of(self, role):
        url = self.event("server_started")["url" if role == "inference" else f"{role}_url"]
        return int(url.rpartition(":")[2])

    def ask(self, role, request, body=None, key=None, **headers):
        headers |= {"Authorization": f"Bearer {key}"} if key else {}
        if body is not None:
            body, headers["Content-Type"] = json.dumps(body), "application/json"
        return Call(self.port_of(role), *request.split(), body, headers).reply()

    def manage(self, request, body=None, **more):
        return self.ask("management", request, body, **more)

    def predict(self, model, body=(), **more):
        return self.ask("inference", f"POST /predictions/{model}", body, **more)

    def wait_ready(self):
        wait_for(lambda: self.get("/v2/health/ready").status == 200, "readiness")
        return self

    def status(self):
        return self.manage("GET /status").json
