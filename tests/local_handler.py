"""Model folders, and a handler loaded from one in this process, as a worker would load it."""

import io
import json
import textwrap
import warnings
import zipfile

import numpy as np
import torch

from stoker_handler import Context
from stoker_handler._batching import Batcher
from stoker_handler._dialects import import_handler
from stoker_handler._errors import RequestError
from stoker_handler._protocol import HandlerRequest

JSON = "application/json"
JSON_LINES = "application/jsonlines"
CSV = "text/csv"
NPY = "application/x-npy"


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        is_text = isinstance(content, str)
        (folder / name).write_bytes(textwrap.dedent(content).encode() if is_text else content)
    return folder


def torchserve_files(source, config=None, **model):
    """What torch-model-archiver writes. `make compat` uses the archiver itself."""
    model = {"modelName": "demo", "modelVersion": "2.0", "handler": "handler.py"} | model
    files = {"handler.py": source}
    if config:
        files["model-config.yaml"], model["configFile"] = config, "model-config.yaml"
    return files | {"MAR-INF/MANIFEST.json": json.dumps({"runtime": "python", "model": model})}


def zip_of(files):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return stream.getvalue()


def torchscript(module):
    stream = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated.
        torch.jit.save(torch.jit.script(module), stream)
    return stream.getvalue()


def npy(array, **options):
    stream = io.BytesIO()
    np.save(stream, array, **options)
    return stream.getvalue()


def multipart(**fields):
    """Each field is bytes, or a pair of a file's bytes and its type."""
    body = b""
    for name, value in fields.items():
        head = f'--edge\r\nContent-Disposition: form-data; name="{name}"'
        if isinstance(value, tuple):
            head, value = f'{head}; filename="f"\r\nContent-Type: {value[1]}', value[0]
        body += head.encode() + b"\r\n\r\n" + value + b"\r\n"
    return body + b"--edge--\r\n", "multipart/form-data; boundary=edge"


def request(body, content_type=JSON, accept=None, headers=None):
    if not isinstance(body, str | bytes):
        body = json.dumps(body)
    headers = {"Content-Type": content_type, "Accept": accept, **(headers or {})}
    return HandlerRequest(
        "id",
        bytearray(body.encode() if isinstance(body, str) else body),
        {name.upper(): value for name, value in headers.items() if value},
    )


class Answer:
    def __init__(self, request, result):
        self.is_refusal = isinstance(result, RequestError)
        if isinstance(result, Exception) and not self.is_refusal:
            raise result
        self.status = result.status if self.is_refusal else request.status
        self.message = str(result) if self.is_refusal else None
        self.body = None if self.is_refusal else result
        self.content_type = request.reply_header("Content-Type")

    @property
    def json(self):
        assert not self.is_refusal, self.message
        return json.loads(self.body)


class Local:
    def __init__(self, folder, dialect="auto", batch_size=None, device="cpu"):
        self.context = Context(str(folder), device=device)
        self.handler = import_handler(self.context, dialect)
        self.batch_size = self.handler.batch_size(batch_size)
        self.context.system_properties["batch_size"] = self.batch_size
        if self.handler.can_preload:
            self.handler.preload(self.context)
        self.handler.load(self.context)
        self._batcher = Batcher(self.handler, self.context)

    def post(self, *arguments, **options):
        return self.batch(request(*arguments, **options))[0]

    def batch(self, *requests):
        try:
            results = self._batcher.answer(requests)
        except RequestError as refusal:
            results = [refusal] * len(requests)
        return [Answer(*pair) for pair in zip(requests, results, strict=True)]
