"""Every name that a program may be written against, found by asking the product itself.

At a release, with a CUDA build of torch: python -m tests.interface > tests/released_names.txt
"""

import inspect
import json
import re
import subprocess
import tempfile
from pathlib import Path

import click

import stoker_handler
from stoker.cli._main import main
from stoker.common._settings import DECLARATIONS, variable_of
from tests.gpu.simulated import SimulatedGpus, build_runtime
from tests.harness import PATIENCE_S, ROOT, STOKER, Call, Server, make_model, wait_for
from tests.manual import whole_text

_ROUTES = (
    "GET /ping",
    "POST /ping",
    "GET /status",
    "GET /metrics",
    "GET /execution-parameters",
    "POST /invocations",
    "POST /endpoints/any/invocations",
    "POST /endpoints/any/invocations-response-stream",
    *(
        f"{method} /{kind}/model{version}"
        for method in ("GET", "POST", "PUT")
        for kind in ("predictions", "explanations")
        for version in ("", "/1.0")
    ),
    "GET /models/model",
    "GET /models/model/1.0",
)


def commands(folder):
    context = click.Context(main)
    for name in main.list_commands(context):
        for parameter in main.get_command(context, name).params:
            for flag in (*parameter.opts, *parameter.secondary_opts):
                yield f"{name} {flag}"
                yield from (f"{name} {flag}={c}" for c in getattr(parameter.type, "choices", ()))


def settings(folder):
    for name, declaration in DECLARATIONS.items():
        yield variable_of(name)
        yield from (f"{variable_of(name)}={word}" for word in declaration.kind.words)
        yield from (f"{variable_of(name)} from {other}" for other in declaration.inherits)


def handler_names(folder):
    context = stoker_handler.Context()
    owners = {"stoker_handler": stoker_handler, "context": context, "metrics": context.metrics}
    for label, owner in owners.items():
        for name in (name for name in dir(owner) if not name.startswith("_")):
            if inspect.ismodule(member := getattr(owner, name)):
                continue
            yield f"{label}.{name}"
            if inspect.isroutine(member) or member is stoker_handler.Context:
                parameters = enumerate(inspect.signature(member).parameters)
                yield from (f"{label}.{name}({index}: {each})" for index, each in parameters)


def stack_resources(folder):
    """CloudFormation replaces a resource whose id changes."""
    image = "123456789012.dkr.ecr.us-east-1.amazonaws.com/stoker:latest"
    for mode in ("realtime", "scale-to-zero", "async", "serverless"):
        flags = ["--name=a", f"--image={image}", f"--mode={mode}", "--print"]
        command = [*STOKER, "deploy", "s3://bucket/model.tar.gz", *flags]
        template = json.loads(subprocess.check_output(command, timeout=PATIENCE_S))
        yield from (f"{mode} {name} {r['Type']}" for name, r in template["Resources"].items())
        yield from (f"{mode} output {name}" for name in template.get("Outputs", ()))


def documented_events(folder):
    """Those of rare faults too, which `served_names` does not bring about."""
    page = (ROOT / "docs/reference/log-events.md").read_text()
    section = page.partition("\n## Events\n")[2].partition("\n#")[0]
    for name, fields in re.findall(r"(?m)^\| `(\w+)` \|.*\|(.*)\|$", section):
        fields = ["message", *re.findall(r"`(\w+)`", fields)]  # Any event may have a message.
        yield from [name, *(f"{name}.{field}" for field in fields)]


def served_names(folder):
    """Routes, /status keys, metrics and log fields, from a server that is put through faults."""
    model = make_model(folder / "model", "puppet")
    return _served(model, None, {"do": "run_out_of_memory"}, "leak")


def served_gpu_names(folder):
    environ = SimulatedGpus(build_runtime(folder), folder / "gpus").environ
    model = make_model(folder / "model", "gpu_puppet")
    environ["STOKER_PRELOAD"] = "weights"  # So that `preloaded` has a reason.
    return _served(model, environ, {"do": "overfill", "hold_mb": 1, "size_mb": 99_000}, "leak_gpu")


def _served(model, environ, overfill, leak):
    with Server(model, environ=environ, max_growth_mb=200) as server:
        server.wait_ready()
        for route in _ROUTES:
            headers = {"Content-Type": "application/json"}
            reply = Call(server.port, *route.split(), '{"do": "identify"}', headers).reply()
            yield from [f"route {route}"] if reply.status == 200 else []
        yield from _paths("error", server.invoke("fail").json)
        server.invoke("chatter")
        yield from _paths("error", server.invoke(**overfill).json)
        server.occupy().leave()
        server.worker_pid()
        server.invoke("sleep", deadline_ms=500)
        server.worker_pid()
        server.occupy("hold_gil").leave()
        server.event("worker_killed")
        for fault in ("segfault", "exit_now"):
            server.worker_pid()
            server.invoke(fault)
        server.worker_pid()
        server.invoke(leak, size_mb=300)
        server.event("worker_recycled")
        server.worker_pid()
        wait_for(lambda: all(worker["memory"] for worker in server.workers()))
        for route in ("ping", "status", "execution-parameters", "models/model"):
            yield from _paths(f"/{route}", server.get(f"/{route}").json)
        text = server.get("/metrics").body.decode()
        yield from (f"metric {each}" for each in re.findall(r"(?m)^# TYPE (.*)", text))
    for event in server.events():
        yield from _paths(f"log {event['event']}", event)


def _paths(path, value):
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _paths(f"{path}.{key}", item)
    elif isinstance(value, list):
        for item in value:
            yield from _paths(path, item)
    yield path


_KINDS = (
    commands,
    settings,
    handler_names,
    stack_resources,
    documented_events,
    served_names,
    served_gpu_names,
)
KINDS = {kind.__name__: kind for kind in _KINDS}


def _is_promised(name, manual):
    """The server says more than its manual does, and the rest is free to change."""
    return (
        not name.startswith(("/status.", "log ")) or name.rpartition(".")[2].split()[-1] in manual
    )


if __name__ == "__main__":
    manual = whole_text()
    for label, kind in KINDS.items():
        with tempfile.TemporaryDirectory() as scratch:
            names = {name for name in kind(Path(scratch)) if _is_promised(name, manual)}
        print(*sorted(f"{label}: {name}" for name in names), sep="\n")
