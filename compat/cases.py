"""Each case: a handler, what it is packed with, and the requests that both servers get."""

import base64
import json
import shutil
import subprocess
import tarfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from compat import models
from compat.handlers.network import Network
from compat.peer import BIN, multi_model_server, torchserve
from tests.harness import PHOTO
from tests.local_handler import CSV, JSON, NPY, multipart, npy

HANDLERS = Path(__file__).parent / "handlers"
ATTRIBUTES = "X-Amzn-SageMaker-Custom-Attributes"
JPEG = PHOTO.read_bytes()
ROWS = [[5.1, 3.5, 1.4, 0.2], [6.7, 3.0, 5.2, 2.3]]
TABLE = "5.1,3.5,1.4,0.2\n6.7,3.0,5.2,2.3"


class Probe:
    """`status` is what Stoker must answer. `differs`: a row of docs/reference/compatibility.md."""

    def __init__(
        self,
        body,
        kind=JSON,
        accept=None,
        *,
        status=200,
        differs="",
        path=None,
        headers=(),
        compares=(),
        after_leaving=None,
    ):
        body = body if isinstance(body, str | bytes) else json.dumps(body)
        self.body = body.encode() if isinstance(body, str) else body
        headers = {"Content-Type": kind, "Accept": accept, **dict(headers)}
        self.headers = {name: value for name, value in headers.items() if value}
        self.status, self.differs, self.path = status, differs, path
        self.compares = compares
        self.after_leaving = after_leaving  # A call whose caller leaves just before this one.


@dataclass
class Case:
    name: str
    probes: Sequence[Probe]
    files: Sequence[Callable] = ()
    environ: dict = field(default_factory=dict)
    peer = staticmethod(torchserve)

    def gather(self, scratch):
        folder = scratch / "files"
        folder.mkdir()
        for write in self.files:
            write(folder)
        return folder


@dataclass
class Archive(Case):
    """Made by torch-model-archiver: a .mar for TorchServe alone, or a tgz for AWS's image."""

    with_toolkit: bool = False
    handler: str = ""
    config: str = ""
    is_eager: bool = False

    def pack(self, scratch):
        files = sorted(self.gather(scratch).iterdir())
        command = [BIN / "torch-model-archiver", "--model-name=demo", "--version=1.0"]
        own = HANDLERS / f"{self.handler or self.name}.py"
        command += ["--handler", own if own.exists() else self.name, "--export-path", scratch]
        command += ["--archive-format", "tgz" if self.with_toolkit else "default"]
        for file in [file for file in files if file.stem == "model"]:
            command += ["--serialized-file", file]
            files.remove(file)
        command += ["--extra-files", ",".join(map(str, files))] if files else []
        command += ["--model-file", HANDLERS / "network.py"] if self.is_eager else []
        if self.config:
            (scratch / "model-config.yaml").write_text(self.config)
            command += ["--config-file", scratch / "model-config.yaml"]
        subprocess.run(command, check=True)
        return scratch / ("demo.tar.gz" if self.with_toolkit else "demo.mar")


@dataclass
class Script(Case):
    """A model.tar.gz, as the SageMaker SDK packs one."""

    with_toolkit = True

    def pack(self, scratch):
        folder = self.gather(scratch)
        if (script := HANDLERS / f"{self.name}.py").exists():
            (folder / "code").mkdir()
            shutil.copy(script, folder / "code" / "inference.py")
            shutil.copy(HANDLERS / "network.py", folder / "code")
        with tarfile.open(scratch / "model.tar.gz", "w:gz", compresslevel=1) as archive:
            archive.add(folder, ".")
        return scratch / "model.tar.gz"


@dataclass
class HuggingFace(Script):
    peer = staticmethod(multi_model_server)


def between_cancellations(make):
    """Each answer must be its own, although a helper was left with the one before."""
    slow = Probe(make({"n": -1, "sleep_s": 1}))
    return [Probe(make({"n": n}), after_leaving=slow if n % 2 else None) for n in range(5)]


TEXT = {"inputs": "A joy to watch."}
BODIES = [
    Probe({"a": [1, "é"]}),
    Probe("[1]", f"{JSON}; charset=utf-8"),
    Probe("{broken"),
    Probe("héllo", "text/plain"),
    Probe(b"\x00\xff", "application/octet-stream"),
    Probe("data=a+b%21&k=3", "application/x-www-form-urlencoded"),
    Probe(*multipart(data=(b"\xff\xd8", "image/jpeg"), options=(b'{"k": 3}', JSON), note=b"hi")),
    Probe("1", path="/invocations?top=5"),
]
PHOTOS = [
    Probe(JPEG, "image/jpeg"),
    Probe(*multipart(data=(JPEG, "image/jpeg"))),
    Probe(base64.b64encode(JPEG), "text/plain"),
]
TYPED = {"compares": ["Content-Type"]}

CASES = [
    Archive("function_echo", BODIES),
    Archive("function_echo_on_aws", BODIES, with_toolkit=True, handler="function_echo"),
    Archive(
        "tabular",
        [Probe(ROWS[0]), Probe(ROWS[1], path="/predictions/demo/1.0")],
        [models.scripted(Network), models.labels],
        config="batchSize: 4\nmaxBatchDelay: 10\n",
    ),
    Archive(
        "eager",
        [Probe({"rows": ROWS}), Probe({"rows": ROWS, "as_tensor": True})],
        [models.weights],
        config="handler:\n  temperature: 2\n  profile: true\n",
        is_eager=True,
    ),
    Archive(
        "plain_class",
        [
            Probe("a b", "text/plain", headers={"X-Tenant": "t"}, compares=["X-Words"]),
            Probe("a b", "text/plain", CSV, **TYPED),
            Probe(" ", "text/plain", status=422),
        ],
    ),
    Archive(
        "failing",
        [
            Probe({"refuse": 400}, status=400),
            Probe({"refuse": 413}, status=413, differs="`PredictionException` with 413"),
            Probe({}, status=500, differs="An exception in a TorchServe handler"),
            Probe({"count": 2}, status=500, differs="An exception in a TorchServe handler"),
        ],
    ),
    Archive("streaming", [Probe("one two three", "text/plain")]),
    Archive(
        "enveloped",
        [Probe({"instances": [[1, 2], [3, 4]]})],
        environ={"TS_SERVICE_ENVELOPE": "json"},
    ),
    Archive(
        "image_classifier",
        [*PHOTOS, Probe("x", "image/png", status=400, differs="A body that cannot be read")],
        [models.resnet],
    ),
    Archive("top_two", PHOTOS[:1], [models.resnet]),
    Archive("image_segmenter", PHOTOS[:1], [models.scripted(models.Segmenter)]),
    Archive("object_detector", PHOTOS[:1], [models.scripted(models.Detector), models.labels]),
    Archive("sentiment", [Probe("A joy to watch.", "text/plain")], [models.distilbert]),
    Script(
        "no_script",
        [
            Probe(ROWS, **TYPED),
            Probe(ROWS, JSON, CSV, **TYPED),
            Probe(TABLE, CSV),
            Probe(npy(np.float32(ROWS)), NPY, NPY, **TYPED),
            Probe(TABLE.split()[0], CSV, differs="CSV of one row or one column"),
            Probe("1,2.5,3,4\n5,6.5,7,8", CSV, differs="Bodies that the defaults refused"),
            Probe(npy(np.float64(ROWS)), NPY, differs="Bodies that the defaults refused"),
            Probe(ROWS, f"{JSON}; charset=utf-8", differs="Bodies that the defaults refused"),
            Probe("[1,", status=400, differs="A body that cannot be read"),
            Probe("x", "video/mp4", status=415, differs="An unsupported type"),
            Probe(ROWS, JSON, "video/mp4", status=406, differs="An unsupported type"),
        ],
        [models.scripted(Network)],
    ),
    Script("model_only", [Probe(ROWS), Probe(TABLE, CSV, CSV)], [models.weights]),
    Script(
        "four_functions",
        [
            Probe({"inputs": ROWS}, **TYPED),
            Probe({"inputs": ROWS}, JSON, "*/*", **TYPED),
            Probe("{", status=400, differs="A body that cannot be read"),
            Probe({"inputs": [[1]]}, status=500),
        ],
        [models.weights],
    ),
    Script(
        "transform",
        [
            *(
                Probe("1", kind, **TYPED)
                for kind in (JSON, CSV, "text/plain", f"{JSON}; v=1", None)
            ),
            Probe(*multipart(body=b"field")),
        ],
    ),
    Script("photo", PHOTOS[:1], [models.resnet]),
    Script(
        "with_context",
        [
            Probe("1", headers={ATTRIBUTES: "trace=7"}, compares=[ATTRIBUTES, "Content-Type"]),
            Probe("1", JSON, f"{JSON}, */*", differs="The reply's `Content-Type`", **TYPED),
        ],
    ),
    Script(
        "toolkit_imports",
        [
            Probe(TABLE, CSV, NPY, **TYPED),
            Probe(ROWS, JSON, CSV),
            Probe([[1]], status=422),
            Probe("x", "text/html", status=415, differs="An unsupported type"),
        ],
        [models.scripted(Network)],
    ),
    Archive("micro_batching", between_cancellations(dict)),
    Script("helper_thread", between_cancellations(dict)),
    HuggingFace("hf_helper_pool", between_cancellations(lambda inputs: {"inputs": inputs})),
    HuggingFace(
        "hf_no_script",
        [
            Probe(TEXT, **TYPED),
            Probe({"inputs": ["Dull.", "Fine."], "parameters": {"top_k": 2}}),
            Probe(TEXT, JSON, CSV, differs="Lines of CSV from the Hugging Face defaults"),
            Probe("{", status=400, differs="A body that cannot be read"),
            Probe("x", "video/mp4", status=415, differs="An unsupported type"),
        ],
        [models.distilbert],
    ),
    HuggingFace(
        "hf_describe",
        [
            Probe(TEXT),
            Probe(ROWS),
            Probe(JPEG, "image/jpeg"),
            Probe(b"RIFF", "audio/x-audio"),
            Probe("question,context\nq,c\n", CSV),
            Probe(npy(np.float32(ROWS)), NPY),
            Probe({"fail": 1}, status=500, differs="An exception in a Hugging Face script"),
        ],
        environ={"HF_TASK": "feature-extraction"},
    ),
    HuggingFace(
        "hf_toolkit_imports",
        [
            Probe(TEXT, headers={ATTRIBUTES: "trace=7"}, compares=[ATTRIBUTES, "Content-Type"]),
            Probe(
                {"inputs": ""}, status=422, differs="`PredictionException` in a Hugging Face script"
            ),
        ],
    ),
]
