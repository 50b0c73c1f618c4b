"""Where a job's files are: a folder, or an s3:// prefix. An output appears whole or not at all."""

import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import IO, NamedTuple, Protocol

from stoker.tools.transform._errors import FileFailed, JobFailed
from stoker_aws import split_s3


class StoredFile(NamedTuple):
    name: str  # Relative to its place, with / between folders.
    address: str  # In full, and the same however its place was spelt.
    size_bytes: int
    modified_at: float


class Place(Protocol):
    """Its methods raise OSError if the storage fails."""

    address: str

    def files(self) -> Iterator[StoredFile]: ...

    def prepare_for_output(self) -> None: ...

    def open(self, file: StoredFile) -> AbstractContextManager[IO[bytes]]: ...

    def create(self, name: str) -> AbstractContextManager[IO[bytes]]:
        """The file appears when the `with` block ends without an exception."""


def place_at(address: str) -> Place:
    if parts := split_s3(address):
        return _Prefix(address, *parts)
    if "://" in address:
        raise JobFailed(f"{address} is neither a path nor an s3:// address.")
    return _Folder(Path(address))


class _Folder:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.address = os.path.realpath(path)

    def files(self) -> Iterator[StoredFile]:
        if self._path.is_file():
            return iter([_stored(self._path, self._path.name)])
        return self._walk(self._path)

    def _walk(self, folder: Path) -> Iterator[StoredFile]:
        for path in sorted(folder.iterdir()):
            if path.name.startswith("."):  # Such as .git, .DS_Store and our unfinished outputs.
                continue
            if not path.is_dir():
                yield _stored(path, path.relative_to(self._path).as_posix())
            elif not (path.is_symlink() and any(map(path.samefile, path.parents))):
                yield from self._walk(path)

    def prepare_for_output(self) -> None:
        self._path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=self._path).close()

    def open(self, file: StoredFile) -> IO[bytes]:
        if not Path(file.address).is_file():
            raise FileFailed("It is not a regular file.")
        return Path(file.address).open("rb")

    @contextmanager
    def create(self, name: str) -> Iterator[IO[bytes]]:
        if name.startswith("/") or ".." in name.split("/"):  # An S3 key may be anything.
            raise FileFailed("Its name leads out of the output folder. Rename it.")
        path = self._path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_name(f".stoker-{secrets.token_hex(6)}.part")
        try:
            with unfinished.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)


def _stored(path: Path, name: str) -> StoredFile:
    status = path.stat() if path.exists() else path.lstat()  # A broken link fails on its own.
    return StoredFile(name, os.path.realpath(path), status.st_size, status.st_mtime)


class _Prefix:
    """Objects pass through a temporary file, since S3 drops a connection that waits for a model."""

    def __init__(self, address: str, bucket: str, prefix: str) -> None:
        import boto3

        self.address = address.rstrip("/")
        self._bucket, self._prefix = bucket, prefix
        self._folder = self._prefix.rstrip("/") and self._prefix.rstrip("/") + "/"
        with _as_os_error():
            self._client = boto3.client("s3")

    def files(self) -> Iterator[StoredFile]:
        # As on the host, the prefix may end within a name: data/part- matches data/part-0.csv.
        parent = self._prefix[: self._prefix.rfind("/") + 1]
        with _as_os_error():
            paginator = self._client.get_paginator("list_objects_v2")
            for page in paginator.paginate(Bucket=self._bucket, Prefix=self._prefix):
                for item in page.get("Contents", ()):
                    if not (key := item["Key"]).endswith("/"):
                        yield StoredFile(
                            key.removeprefix(
                                self._folder if key.startswith(self._folder) else parent
                            ),
                            f"s3://{self._bucket}/{key}",
                            item["Size"],
                            item["LastModified"].timestamp(),
                        )

    def prepare_for_output(self) -> None:
        self._prefix = self._folder
        with _as_os_error():
            self._client.list_objects_v2(Bucket=self._bucket, Prefix=self._prefix, MaxKeys=1)

    @contextmanager
    def open(self, file: StoredFile) -> Iterator[IO[bytes]]:
        key = file.address.removeprefix(f"s3://{self._bucket}/")
        with tempfile.TemporaryFile() as copy:
            with _as_os_error():
                self._client.download_fileobj(self._bucket, key, copy)
            copy.seek(0)
            yield copy

    @contextmanager
    def create(self, name: str) -> Iterator[IO[bytes]]:
        with tempfile.TemporaryFile() as copy:
            yield copy
            copy.seek(0)
            with _as_os_error():
                self._client.upload_fileobj(copy, self._bucket, self._folder + name)


@contextmanager
def _as_os_error() -> Iterator[None]:
    from boto3.exceptions import Boto3Error
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        yield
    except (Boto3Error, BotoCoreError, ClientError) as error:
        raise OSError(str(error)) from None
