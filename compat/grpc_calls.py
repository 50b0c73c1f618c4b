"""gRPC calls, on TorchServe and on `stoker torchserve`, which get the same command line."""

import json
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import grpc

from compat.peer import BIN, free_ports, running
from tests.grpc_clients import Client, prediction_request
from tests.harness import PATIENCE_S, PHOTO, STOKER, clean_environ, wait_for

HANDLER = Path(__file__).parent / "handlers" / "over_grpc.py"
MODELS = {"demo": "{}", "talk": "{sequenceBatching: true, sequenceMaxIdleMSec: 60000}"}
_SEQUENCE_ID = {"header": b"ts_request_sequence_id"}


def predict(inputs, model="demo", **fields):
    request = prediction_request(model, inputs, **fields)
    return lambda client, **options: [client.unary(request, **options).prediction]


def stream(inputs):
    request = prediction_request("demo", inputs)
    return lambda client, **options: [x.prediction for x in client.stream(request, **options)]


def converse(*turns):
    """Each request is sent once the one before has been answered."""

    def call(client, **options):
        answers = []

        def requests():
            for count, (sequence_id, inputs) in enumerate(turns, 1):
                yield prediction_request("talk", inputs, sequence_id=sequence_id)
                wait_for(lambda count=count: len(answers) >= count)

        for reply in client.sequence(requests(), **options):
            answers.append(reply.prediction or b"failed")
        return answers

    return call


def ping(client, **options):
    return [client.ping(**options).encode()]


def manage(client, **options):
    method = "/org.pytorch.serve.grpc.management.ManagementAPIsService/ListModels"
    return [client.call(method, **options)]


# A title, a call, and for one that differs its row in docs/reference/compatibility.md.
OPEN = [
    ("one input", predict({"data": b"\x00\xff"}), ""),
    ("ping", ping, ""),
    ("an input called body", predict({"body": b'{"a": 1}'}), ""),
    ("an empty input", predict({"data": b""}), ""),
    ("several inputs", predict({"data": b"1", "k": b"\r\n", "a b/é": b"--"}), ""),
    ("no input", predict({}), ""),
    ("a photo", predict({"bytes": PHOTO.read_bytes()}), ""),
    ("5 MB", predict({"bytes": bytes(5_000_000)}), ""),
    ("too large", predict({"data": bytes(7_000_000)}), "A message over `max_request_size`"),
    ("text", predict({"text": "héllo".encode()}), ""),
    ("a version", predict({"data": b"1"}, model_version="1.0"), ""),
    ("an unknown version", predict({}, model_version="9"), ""),
    ("an unknown model", predict({}, "other"), ""),
    ("no model", predict({}, ""), "No `model_name`"),
    *((f"refused, {n}", predict({"refuse": b"%d" % n}), "") for n in (400, 404, 409, 422, 507)),
    ("a handler's bug", predict({"raise": b""}), ""),
    ("a stream", stream({"words": b"one two three", "text": b"end"}), ""),
    (
        "a stream of one",
        stream({"text": b"end"}),
        "`StreamPredictions`, if the handler does not stream",
    ),
    ("a refused stream", stream({"refuse": b"400"}), ""),
    ("a sequence", converse(("s1", _SEQUENCE_ID), ("s1", {"text": b"more"})), ""),
    ("a sequence with no id", converse(("", {"text": b"a"})), ""),
    ("management, on this port", manage, ""),
]
# With a kind of token in place of the row.
GUARDED = [
    (f"{title}, {kind or 'no'} token", call, kind)
    for title, call in (("predict", predict({"data": b"1"})), ("ping", ping))
    for kind in ("inference", "management", "")
]


def play(command, folder, calls, has_tokens):
    *ports, inference, management, worker = free_ports(6)
    roles = zip(("inference", "management", "metrics"), ports, strict=True)
    lines = [f"{role}_address=http://127.0.0.1:{port}" for role, port in roles]
    lines += [f"grpc_inference_port={inference}", f"grpc_management_port={management}"]
    lines += [f"initial_worker_port={worker}", "default_workers_per_model=1", "number_of_gpu=0"]
    (folder / "config.properties").write_text("\n".join(lines))
    environ = clean_environ(TMPDIR=str(folder), TEMP=str(folder))
    environ["PATH"] = f"{BIN}:{environ['PATH']}"
    command = [*command, "--start", "--foreground", "--ncs", "--model-store=store", "--models=all"]
    command += [] if has_tokens else ["--disable-token-auth"]
    with (
        running(command, folder, environ, "Model server started"),
        Client(f"127.0.0.1:{inference}") as client,
    ):
        keys = json.loads((folder / "key_file.json").read_text()) if has_tokens else {}
        results = []
        for _, call, kind in calls:
            metadata = [("authorization", f"Bearer {keys[kind]['key']}")] if kind in keys else []
            try:
                bodies = call(client, timeout=PATIENCE_S, metadata=metadata, wait_for_ready=True)
                results.append(("OK", list(map(decode, bodies))))
            except grpc.RpcError as error:
                results.append((error.code().name, None))
    (folder / ".model_server.pid").unlink(missing_ok=True)
    return results


def decode(body):
    with suppress(ValueError):
        return json.loads(body)
    return body


def pack(folder):
    (folder / "store").mkdir()
    for name, config in MODELS.items():
        (folder / "model-config.yaml").write_text(config)
        command = [BIN / "torch-model-archiver", f"--model-name={name}", "--version=1.0"]
        command += ["--handler", HANDLER, "--config-file=model-config.yaml", "--export-path=store"]
        subprocess.run(command, cwd=folder, check=True)


def run(table):
    for calls, has_tokens in ((OPEN, False), (GUARDED, True)):
        with tempfile.TemporaryDirectory() as scratch:
            pack(folder := Path(scratch))
            expected = play([BIN / "torchserve"], folder, calls, has_tokens)
            answers = play([*STOKER, "torchserve"], folder, calls, has_tokens)
        for (title, _, row), theirs, ours in zip(calls, expected, answers, strict=True):
            row = "" if has_tokens else row
            if theirs == ours:
                verdict = "WRONG: listed, but the same" if row else "same"
            else:
                verdict = "listed" if row and f"| {row} |" in table else "WRONG: not listed"
            print(f"{title:30}{theirs[0]:20}{ours[0]:20}{verdict:7}{row}", flush=True)
            if verdict.startswith("WRONG"):
                print(f"  theirs {str(theirs)[:400]}\n  ours   {str(ours)[:400]}")
            yield verdict
