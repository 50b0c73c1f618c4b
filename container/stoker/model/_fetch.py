"""A short-lived process that fetches a model, or the address of a package index.

It prints progress and then its result, each as a line of JSON.
"""

import json
import os
import re
import sys
import threading
import time
import urllib.request
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from stoker.common import MB, StartError, shown_url, to_mb
from stoker.model._store import is_allowed
from stoker.model._unpack import ARCHIVE_SUFFIXES, place_in, require_disk_space
from stoker_aws import split_s3
from stoker_handler._for_server import LoadError

_REPORT_INTERVAL_S = 5.0
_SILENCE_LIMIT_S = 60.0
_REPOSITORY_ARN = re.compile(r"arn:[^:]+:codeartifact:([^:]+):([^:]+):repository/([^/]+)/(.+)")
# Weights for other frameworks, which a repository often has beside PyTorch's.
_OTHER_WEIGHTS = ["*.h5", "*.msgpack", "*.ot", "*.onnx*", "*.gguf", "*.tflite", "coreml/*"]
_PICKLED_WEIGHTS = ["pytorch_model*.bin", "pytorch_model.bin.index.json", "*.pth", "*.ckpt"]


class _Progress:
    def __init__(self, total_bytes: int) -> None:
        self._total_bytes = total_bytes
        self._done_bytes = 0
        self._lock = threading.Lock()
        self.report()

    def advance(self, size_bytes: int) -> None:
        with self._lock:
            self._done_bytes += size_bytes
            if time.monotonic() >= self._due_at:
                self.report()

    def report(self) -> None:
        self._due_at = time.monotonic() + _REPORT_INTERVAL_S
        _say(done_mb=to_mb(self._done_bytes), total_mb=to_mb(self._total_bytes))


def s3(address: str, destination: str) -> str:
    """Download one object, or all those under a prefix."""
    import boto3

    client: Any = boto3.client("s3")
    bucket, key = split_s3(address) or ("", "")
    folder = Path(destination)
    folder.mkdir()
    if (size_bytes := _size_of_object(client, bucket, key)) is not None:
        result = place_in(folder, key.rpartition("/")[2])
        objects = {key: (result, size_bytes)}
    else:
        result, prefix = folder, key and key.rstrip("/") + "/"
        pages = client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
        objects = {
            item["Key"]: (place_in(folder, item["Key"].removeprefix(prefix)), item["Size"])
            for page in pages
            for item in page.get("Contents", ())
            if not item["Key"].endswith("/")
        }
    if not objects:
        raise StartError("There is no such object, and none under that prefix.")
    total_bytes = sum(size_bytes for _, size_bytes in objects.values())
    require_disk_space(folder, total_bytes, "The model")
    progress = _Progress(total_bytes)
    for name, (path, _) in objects.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        client.download_file(bucket, name, str(path), Callback=progress.advance)
    progress.report()
    return str(result)


def _size_of_object(client: Any, bucket: str, key: str) -> int | None:
    if not key or key.endswith("/"):
        return None
    try:
        return int(client.head_object(Bucket=bucket, Key=key)["ContentLength"])
    except client.exceptions.ClientError as error:
        if error.response["Error"]["Code"] != "404" and key.endswith(ARCHIVE_SUFFIXES):
            raise
        return None


def gs(address: str, destination: str) -> str:
    """The same from Google Cloud Storage, with the default credentials."""
    try:
        from google.cloud.storage import Client
    except ImportError:
        raise StartError("gs:// needs the extra `gcs`: pip install 'stoker[gcs]'.") from None

    bucket, _, key = address.partition("://")[2].partition("/")
    (folder := Path(destination)).mkdir()
    prefix = key and key.rstrip("/") + "/"
    found = [b for b in Client(None).list_blobs(bucket, prefix=key) if not b.name.endswith("/")]
    blobs = {place_in(folder, key.rpartition("/")[2]): b for b in found if b.name == key}
    result = next(iter(blobs), folder)
    under = (blob for blob in found if blob.name.startswith(prefix))
    if not (blobs := blobs or {place_in(folder, b.name.removeprefix(prefix)): b for b in under}):
        raise StartError("There is no such object, and none under that prefix.")
    total_bytes = sum(blob.size for blob in blobs.values())
    require_disk_space(folder, total_bytes, "The model")
    progress = _Progress(total_bytes)
    for path, blob in blobs.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        blob.download_to_filename(str(path))
        progress.advance(blob.size)
    progress.report()
    return str(result)


def web(shown: str, url: str, destination: str, *allowed_urls: str) -> str:
    """Download one file. Every address on the way must be allowed, before it is called."""

    class Gate(urllib.request.BaseHandler):
        def default_open(self, request: urllib.request.Request) -> None:
            if not is_allowed(request.full_url, allowed_urls):
                where = shown_url(request.full_url)
                raise StartError(f"It leads to {where}, which allowed_urls does not match.")

    (folder := Path(destination)).mkdir()
    path = place_in(folder, unquote(urlsplit(url).path).rpartition("/")[2] or "model.mar")
    opener = urllib.request.build_opener(Gate)
    with opener.open(url, timeout=_SILENCE_LIMIT_S) as reply, path.open("wb") as file:
        progress = _Progress(int(reply.headers.get("Content-Length", 0)))
        while piece := reply.read(MB):
            require_disk_space(folder, len(piece), "The model")
            progress.advance(file.write(piece))
    progress.report()
    return str(path)


def hub(model_id: str) -> str:
    """Download a repository into the hub's cache, without weights that would not be read."""
    from stoker_handler._for_workers import naming_remedies  # Which imports torch.

    with naming_remedies():
        from huggingface_hub import snapshot_download

    def download(ignored: list[str]) -> Path:
        # The second of each is the name on Inference Endpoints.
        revision = os.environ.get("HF_MODEL_REVISION") or os.environ.get("HF_REVISION")
        token = os.environ.get("HF_API_TOKEN") or os.environ.get("HF_HUB_TOKEN")
        return Path(
            snapshot_download(
                model_id, revision=revision or None, token=token or None, ignore_patterns=ignored
            )
        )

    _say(message="Fetching from the Hugging Face hub, unless its cache has the model.")
    folder = download(_OTHER_WEIGHTS + _PICKLED_WEIGHTS)
    return str(folder if any(folder.rglob("*.safetensors")) else download(_OTHER_WEIGHTS))


def index(arn: str) -> str:
    """The address, with its token, at which pip finds a CodeArtifact repository."""
    if not (parts := _REPOSITORY_ARN.fullmatch(arn)):
        raise StartError(
            "CA_REPOSITORY_ARN must be arn:PARTITION:codeartifact:REGION:ACCOUNT:repository/"
            "DOMAIN/REPOSITORY."
        )
    import boto3

    region, account, domain, repository = parts.groups()
    client: Any = boto3.client("codeartifact", region_name=region)
    owner = {"domain": domain, "domainOwner": account}
    token = client.get_authorization_token(**owner)["authorizationToken"]
    found = client.get_repository_endpoint(**owner, repository=repository, format="pypi")
    scheme, _, rest = found["repositoryEndpoint"].partition("://")
    return f"{scheme}://aws:{quote(token, safe='')}@{rest.rstrip('/')}/simple/"


def _say(**fields: Any) -> None:
    # On a line of its own, whatever a library has left unfinished on stderr.
    print(f"\n{json.dumps(fields)}", flush=True)


def main() -> None:
    kind, *arguments = sys.argv[1:]
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    fetch: Any = {"s3": s3, "gs": gs, "web": web, "hub": hub, "index": index}[kind]
    try:
        _say(result=fetch(*arguments))
    except (StartError, LoadError) as error:
        sys.exit(str(error))
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    main()
