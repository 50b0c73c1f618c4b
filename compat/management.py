"""Management calls, errors, tokens and metrics, on TorchServe and on `stoker torchserve`.

Both get the same command line, config.properties and store, and then the same requests in order.
"""

import json
import re
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from compat.peer import BIN, free_ports, running
from tests.harness import STOKER, Call, clean_environ, wait_for

HANDLER = Path(__file__).parent / "handlers" / "managed.py"
ARCHIVES = {
    "shop1": ("shop", "1.0", ""),
    "shop2": ("shop", "2.0", ""),
    "tuned": ("tuned", "1.0", "{minWorkers: 1, maxWorkers: 1, batchSize: 4, maxBatchDelay: 5}"),
    "broken": ("broken", "1.0", ""),
}
SNAPSHOT = {
    "name": "startup.cfg",
    "modelCount": 1,
    "models": {
        "pair": {
            version: {
                "defaultVersion": version == "2.0",
                "marName": f"shop{version[0]}.mar",
                "minWorkers": 1,
                "maxWorkers": 3,
                "batchSize": 2,
                "maxBatchDelay": 10,
                "responseTimeout": 30,
                "startupTimeout": 100,
            }
            for version in ("1.0", "2.0")
        }
    },
}
DESCRIBED = (
    *("modelName", "modelVersion", "modelUrl", "runtime", "minWorkers", "maxWorkers", "batchSize"),
    *("maxBatchDelay", "responseTimeout", "startupTimeout", "loadedAtStartup", "jobQueueStatus"),
    "customizedMetadata",
)
CORS = [f"Access-Control-Allow-{what}" for what in ("Origin", "Methods", "Headers")]
PORTS = ("inference", "management", "metrics")


class Step(NamedTuple):
    """`key` is a kind of token, and `differs` a row of docs/reference/compatibility.md."""

    port: str
    request: str
    body: object = None
    key: str = ""
    differs: str = ""


def call(request, body=(), **more):
    return Step("inference", request, body, **more)


def manage(request, body=None, **more):
    return Step("management", request, body, **more)


def counter(name):
    return Step("metrics", f"GET /metrics?name[]={name}")


OPEN = [
    call("GET /ping"),
    call("POST /predictions/shop"),
    call("POST /predictions/shop/1.0"),
    call("PUT /predictions/shop/1.0/v1/rank"),
    call("POST /explanations/shop"),
    call("POST /invocations"),
    call("POST /models/shop/invoke"),
    call("POST /shop/predict"),
    counter("ts_inference_requests_total"),
    counter("ts_inference_latency_microseconds"),
    counter("ts_queue_latency_microseconds"),
    counter("QueueTime"),
    counter("PredictionTime"),
    counter("MemoryUsed"),
    call("POST /v1/models/shop:predict"),
    call("POST /v1/models/shop:explain"),
    call("POST /v2/models/shop/explain"),
    call("POST /v1/models/none:predict"),
    call("POST /predictions/none"),
    call("POST /predictions/shop/9"),
    call("POST /predictions"),
    call("GET /nowhere"),
    call("GET /models", None),
    call("GET /models/shop", None),
    call("GET /metrics", None),
    call("POST /predictions/shop", {"do": "raise"}),
    call("POST /predictions/shop", {"do": "refuse", "status": 422}),
    call("POST /predictions/shop", {"do": "refuse", "status": 404}),
    call("POST /predictions/shop", {"do": "return nothing"}),
    counter("Requests4XX"),
    counter("Requests5XX"),
    Step("metrics", "GET /ping"),
    manage("GET /ping"),
    manage("POST /predictions/shop"),
    manage("GET /models"),
    manage("GET /models/shop"),
    manage("GET /models/shop/1.0"),
    manage("GET /models/shop?customized=true"),
    manage("GET /models/none"),
    manage("GET /models/shop/9"),
    manage("PUT /models"),
    manage("POST /models"),
    manage("POST /models?url=none.mar"),
    manage("POST /models?url=../shop2.mar"),
    manage("POST /models?url=http://127.0.0.1:9/other/a.mar"),
    manage("POST /models?url=http://127.0.0.1:9/allowed/a.mar"),
    manage("POST /models?url=shop2.mar&runtime=ruby"),
    manage("POST /models?url=shop1.mar"),
    manage("POST /models?url=broken.mar&initial_workers=1"),
    manage("GET /models/broken"),
    manage("POST /models?url=shop2.mar&initial_workers=0"),
    manage("GET /models/shop/all"),
    call("POST /predictions/shop/2.0"),
    manage("PUT /models/shop/2.0?min_worker=2&synchronous=true"),
    manage("GET /models/shop/2.0"),
    call("POST /predictions/shop/2.0"),
    call("POST /predictions/shop"),
    manage("PUT /models/shop/2.0/set-default"),
    call("POST /predictions/shop"),
    manage("PUT /models/shop/9/set-default"),
    manage("PUT /models/none/1.0/set-default"),
    manage("PUT /models/shop?min_worker=1&max_worker=4&synchronous=true"),
    manage("PUT /models/shop?min_worker=1&max_worker=4"),
    manage("PUT /models/shop?min_worker=3&max_worker=2"),
    manage("PUT /models/none"),
    manage("PUT /models/shop/9?synchronous=true"),
    manage("DELETE /models/shop/2.0"),
    manage("DELETE /models/shop"),
    manage("DELETE /models/shop/9"),
    manage("DELETE /models/none"),
    manage("DELETE /models/shop/1.0"),
    call("POST /predictions/shop/1.0"),
    manage("PUT /models/shop?min_worker=0&synchronous=true"),
    call("POST /predictions/shop"),
    call("GET /ping"),
    manage("POST /models?url=tuned.mar&initial_workers=2"),
    manage("GET /models/tuned"),
    call("POST /predictions/tuned"),
    manage(
        "POST /models",
        {"url": "shop1.mar", "model_name": "alias", "batch_size": 3, "initial_workers": 1}
        | {"max_batch_delay": 7, "response_timeout": 2, "synchronous": True},
    ),
    manage("GET /models/alias"),
    call("POST /invocations?model_name=alias"),
    manage("POST /models?url=shop1.mar&model_name=later&handler=managed:other&synchronous=false"),
    call("POST /predictions/later"),
    manage("GET /models?limit=2"),
    manage("GET /models?limit=3&next_page_token=2"),
    call("POST /predictions/tuned", {"do": "exit"}),
    call("POST /predictions/alias", {"do": "hang"}, differs="A timeout"),
    manage("GET /workflows", differs="Workflows and the OpenAPI description"),
    call("GET /api-description", differs="Workflows and the OpenAPI description"),
    manage("DELETE /models/shop"),
    call("POST /predictions/shop"),
]
GUARDED = [
    call("GET /ping"),
    call("GET /ping", key="inference"),
    call("POST /predictions/pair"),
    call("POST /predictions/pair", key="management"),
    call("POST /predictions/pair", key="inference"),
    call("POST /predictions/pair/1.0", key="inference"),
    call("POST /v1/models/pair:predict"),
    call("POST /v2/models/pair/infer"),
    manage("GET /models"),
    manage("GET /models", key="inference"),
    manage("GET /models", key="management"),
    manage("GET /models/pair/all", key="management", differs="`loadedAtStartup`"),
    manage("POST /models?url=tuned.mar", key="management"),
    manage("DELETE /models/pair/1.0", key="management"),
    manage("PUT /models/pair/1.0/set-default", key="management"),
    manage("GET /token?type=inference", key="API"),
    call("POST /predictions/pair", key="inference"),
    counter("ts_inference_requests_total"),
]
SESSIONS = [
    (
        ["--disable-token-auth", "--enable-model-api", "--models", "shop1.mar"],
        "allowed_urls=http://127.0.0.1:9/allowed/.*\ncors_allowed_origin=https://a.example\n"
        "cors_allowed_methods=GET, POST\ncors_allowed_headers=X-Custom",
        OPEN,
    ),
    (["--models", "tuned.mar"], f"model_snapshot={json.dumps(SNAPSHOT)}", GUARDED),
]


def pack(store):
    store.mkdir()
    for file, (name, version, config) in ARCHIVES.items():
        command = [BIN / "torch-model-archiver", f"--model-name={name}", f"--version={version}"]
        if config:
            (store.parent / "model-config.yaml").write_text(config)
            command += ["--config-file", store.parent / "model-config.yaml"]
        subprocess.run([*command, "--handler", HANDLER, "--export-path", store.parent], check=True)
        (store.parent / f"{name}.mar").rename(store / f"{file}.mar")


def play(command, store, flags, properties, steps):
    """Each step's status, CORS headers and body, without what must differ from run to run."""
    is_torchserve = command[0] == BIN / "torchserve"
    *numbers, grpc, grpc_management, worker = free_ports(6)
    ports = dict(zip(PORTS, numbers, strict=True))
    lines = [f"{role}_address=http://127.0.0.1:{port}" for role, port in ports.items()]
    lines += [f"grpc_inference_port={grpc}", f"grpc_management_port={grpc_management}"]
    lines += [f"initial_worker_port={worker}", "default_workers_per_model=1", "number_of_gpu=0"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copytree(store, folder / "store")
        lines += ["metrics_mode=prometheus", properties]
        (folder / "config.properties").write_text("\n".join(lines))
        environ = clean_environ(TMPDIR=name, TEMP=name)
        environ["PATH"] = f"{BIN}:{environ['PATH']}"
        command = [*command, "--start", "--foreground", "--ncs", "--model-store=store", *flags]
        with running(command, folder, environ, "Model server started"):
            return [_send(step, ports, folder, is_torchserve) for step in steps]


def _send(step, ports, folder, is_torchserve):
    headers = {} if step.body is None else {"Content-Type": "application/json"}
    if step.key:
        key = json.loads((folder / "key_file.json").read_text())[step.key]["key"]
        headers["Authorization"] = f"Bearer {key}"
    body = None if step.body is None else json.dumps(step.body)

    def settled_reply():
        """TorchServe ends a synchronous scaling once one of the new workers is ready."""
        reply = Call(ports[step.port], *step.request.split(), body, headers).reply()
        return not (is_torchserve and b'"UNLOADING"' in reply.body) and reply

    reply = wait_for(settled_reply, "every worker")
    return reply.status, [reply.headers[name] for name in CORS], _steady_part(step, reply)


def _steady_part(step, reply):
    text = reply.body.decode().strip()
    if step.port == "metrics" and reply.status == 200:
        has_counts = "_total" in step.request or "XX" in step.request
        samples = (line.rpartition(" ") for line in text.splitlines() if "# HELP" not in line)
        return sorted(
            f"{name} {value}" if has_counts or name[0] == "#" else name
            for name, _, value in samples
        )
    with suppress(ValueError):
        text = json.loads(text)
    if re.match("GET /models/", step.request) and reply.status == 200:
        return [
            {key: each.get(key) for key in DESCRIBED}
            | {"workers": [worker["status"] for worker in each["workers"]]}
            for each in text
        ]
    return text


def agrees(theirs, ours):
    """An error's message may go on, where TorchServe's ends, to give the cause."""
    if isinstance(theirs[2], dict) and isinstance(ours[2], dict) and "message" in theirs[2]:
        message = ours[2].get("message", "")[: len(theirs[2]["message"])]
        ours = (*ours[:2], ours[2] | {"message": message})
    return theirs == ours


def run(table):
    with tempfile.TemporaryDirectory() as scratch:
        pack(store := Path(scratch, "store"))
        for session in SESSIONS:
            expected = play([BIN / "torchserve"], store, *session)
            answers = play([*STOKER, "torchserve"], store, *session)
            for step, theirs, ours in zip(session[2], expected, answers, strict=True):
                if agrees(theirs, ours):
                    verdict = "WRONG: listed, but the same" if step.differs else "same"
                else:
                    is_listed = step.differs and f"| {step.differs} |" in table
                    verdict = "listed" if is_listed else "WRONG: not listed"
                print(f"{step.request[:60]:62}{theirs[0]} {ours[0]} {verdict:7}{step.differs}")
                if verdict.startswith("WRONG"):
                    print(f"  theirs {theirs}\n  ours   {ours}")
                yield verdict
