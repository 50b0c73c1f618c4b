"""Getting a model into S3: packing it, uploading it once, and removing the uploads."""

import gzip
import hashlib
import os
import re
import shlex
import tarfile
import tempfile
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any

from stoker_aws import _names as names
from stoker_aws._account import Account, AwsError, ignoring_errors
from stoker_aws._resources import MB, Place, Text, given, is_archive, split_s3
from stoker_handler._for_server import (
    MOST_SECRET_BYTES,
    CannotPack,
    Selection,
    find_script,
    is_clutter,
    is_secret,
)

_CLAIM_NAME = "bucket-in-use"
_UPLOAD_NAME = re.compile(rf"[0-9a-f]{{32}}(/[^/]+)?\.tar\.gz|{_CLAIM_NAME}")
_OUR_TAG = {"Key": "stoker:made-by", "Value": "stoker"}
_PROGRESS_STEP_BYTES = 256 * MB


def parse_s3(address: str) -> Place | None:
    """As `split_s3`, for an address that will go into a template or to SageMaker."""
    parts = split_s3(address)
    if parts and (not re.fullmatch("[a-z0-9][a-z0-9.-]+", parts[0]) or "{{resolve:" in address):
        raise AwsError(f"{address!r} is not an address like s3://bucket/key.")
    return parts and Place(*parts)


class ModelData:
    """MODEL: a folder, a .tar.gz, a .mar, or the s3:// address of one of those."""

    def __init__(self, source: str) -> None:
        self._path = Path(source)
        self._remote = parse_s3(source)
        self._files: dict[str, Path] = {}
        self.notes: list[str] = []  # What was left out, for the user.
        if self._remote:
            bucket, key = self._remote
            if not key:
                raise AwsError(f"{source} is a whole bucket. Give the model's folder or archive.")
            if not is_archive(key) and not key.lower().endswith((".mar", "/")):
                self._remote = Place(bucket, f"{key}/")
            return
        try:
            self._files = self._find_files()
            self._digest = _digest(self._files)
        except CannotPack as error:
            raise AwsError(str(error)) from None
        except OSError as error:
            raise AwsError(f"Cannot read the model: {error}") from None

    @property
    def is_local(self) -> bool:
        return self._remote is None

    def place(self, name: str, bucket: Text) -> Place:
        """An upload is named for its content, so that a changed model changes the template."""
        return self._remote or Place(bucket, f"{names.models_prefix(name)}{self._digest}.tar.gz")

    def provide(self, account: Account, place: Place, kms_key: str | None) -> None:
        """See that the model is at its place."""
        s3 = account.client("s3")
        listing = s3.list_objects_v2(Bucket=place.bucket, Prefix=place.key, MaxKeys=1)
        first = next((each["Key"] for each in listing.get("Contents", ())), None)
        if first and place.key.endswith("/"):
            _refuse_folder_markers(s3, place)
        if first == place.key or (first and place.key.endswith("/")):
            account.say(f"The model is at {place.url}")
        elif self._remote:
            raise AwsError(f"There is no model at {place.url}.")
        elif self._is_packed:
            _upload(account, self._path, place, kms_key)
        else:
            with tempfile.TemporaryDirectory(prefix="stoker-") as scratch:
                account.say(f"Packing {self._path}")
                _upload(account, _pack(self._files, Path(scratch, "model.tar.gz")), place, kms_key)

    @property
    def _is_packed(self) -> bool:
        return self._path.is_file() and is_archive(self._path.name)

    def _find_files(self) -> dict[str, Path]:
        path = self._path
        if self._is_packed or (path.is_file() and path.suffix.lower() == ".mar"):
            (_check_archive if self._is_packed else _check_mar)(path)
            return {path.name: path}
        if not path.is_dir():
            raise AwsError(f"{path} is not a folder, a .tar.gz, a .mar or an s3:// address.")
        selection = Selection(path)
        files = {file.relative_to(path).as_posix(): file for file in selection.files()}
        selection.report(self.notes.append)
        if not files:
            raise AwsError(f"The model folder {path} is empty.")
        return files


class ModelStore(ModelData):
    """A folder of models, each of which is uploaded as NAME.tar.gz, or the prefix of such files."""

    def __init__(self, source: str) -> None:
        self._remote = ModelData(source)._remote if parse_s3(source) else None
        self._models: dict[str, ModelData] = {}
        self.notes = []
        if self._remote:
            return
        folder = Path(source)
        if folder.is_dir() and (script := find_script(folder)):
            raise AwsError(
                f"SageMaker downloads each model alone, so none would get {script}. Copy it into "
                "the code/ folder of each model that needs it, and remove it from the store."
            )
        for path in sorted(folder.iterdir()) if folder.is_dir() else ():
            name = re.sub(r"\.(tar\.gz|tgz|mar)$", "", path.name)
            if not is_clutter(path.name) and (path.is_dir() or name != path.name):
                if f"{name}.tar.gz" in self._models:
                    raise AwsError(f"{folder} has two models called {name}.")
                self._models[f"{name}.tar.gz"] = model = ModelData(str(path))
                self.notes += [f"{name}: {note}" for note in model.notes]
        if not self._models:
            raise AwsError(f"{folder} holds no model: no folder, .tar.gz or .mar.")
        digests = sorted((name, model._digest) for name, model in self._models.items())
        self._digest = hashlib.sha256(ascii(digests).encode()).hexdigest()[:32]

    def place(self, name: str, bucket: Text) -> Place:
        """The host may go on serving a key that is overwritten, so a change gets a new prefix."""
        return self._remote or Place(bucket, f"{names.models_prefix(name)}{self._digest}/")

    def provide(self, account: Account, place: Place, kms_key: str | None) -> None:
        """A prefix may be empty, since models can be added while the endpoint runs."""
        for name, model in self._models.items():
            model.provide(account, Place(place.bucket, place.key + name), kms_key)


def _refuse_folder_markers(s3: Any, place: Place) -> None:
    for page in s3.get_paginator("list_objects_v2").paginate(Bucket=place.bucket, Prefix=place.key):
        for key in (each["Key"] for each in page.get("Contents", ()) if each["Key"].endswith("/")):
            command = f"aws s3api delete-object --bucket {place.bucket} --key {shlex.quote(key)}"
            raise AwsError(
                f"{place.url} holds a folder marker, as the console's Create folder makes, which "
                f"SageMaker cannot download. Remove it: {command}"
            )


def _check_archive(path: Path) -> None:
    """`stoker serve` opens archives that the host does not, and the host takes minutes to say."""
    remedy = "Give its folder as MODEL, or pack it again: tar --dereference -czf"
    try:
        with gzip.open(path) as file, tarfile.open(fileobj=file, mode="r:") as tar:
            link = None
            for member in tar:
                link = link or (member.name if member.issym() else None)
                if member.isfile() and (content := tar.extractfile(member)):
                    _refuse_secret(path, member.name, member.size, content)
    except (gzip.BadGzipFile, tarfile.TarError, EOFError, zlib.error):
        raise AwsError(f"{path} is cut short, or is not a gzipped tar archive. {remedy}") from None
    if link:
        raise AwsError(f"{link}, in {path}, is a link, which SageMaker refuses. {remedy}")


def _check_mar(path: Path) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                with archive.open(member) as content:
                    _refuse_secret(path, member.filename, member.file_size, content)
    except (zipfile.BadZipFile, zlib.error, RuntimeError):
        raise AwsError(f"{path} is cut short, or is not a zip archive, as a .mar is.") from None


def _refuse_secret(archive: Path, name: str, size_bytes: int, content: IO[bytes]) -> None:
    """An archive goes up as it is, so nothing can be left out of it."""
    if size_bytes and is_secret(name, content.read() if size_bytes <= MOST_SECRET_BYTES else b""):
        raise AwsError(
            f"{name}, in {archive}, looks like a secret. Give the model's folder as MODEL, and "
            "it is left out. To keep it, upload the archive yourself and give its s3:// address."
        )


def _mode(path: Path) -> int:
    """Readable by all, because the container's user may be anybody."""
    return 0o755 if path.stat().st_mode & 0o100 else 0o644


def _digest(files: dict[str, Path]) -> str:
    whole = hashlib.sha256()
    for name, path in files.items():
        with path.open("rb") as file:
            content = hashlib.file_digest(file, "sha256").digest()
        whole.update(b"%s\0%o\0%s" % (os.fsencode(name), _mode(path), content))
    return whole.hexdigest()[:32]


def _pack(files: dict[str, Path], archive: Path) -> Path:
    try:
        # Weights hardly compress, so more effort would only take longer.
        with tarfile.open(archive, "w:gz", compresslevel=1) as tar:
            for name, path in files.items():
                entry, status = tarfile.TarInfo(name), path.stat()
                entry.size, entry.mtime, entry.mode = (
                    status.st_size,
                    int(status.st_mtime),
                    _mode(path),
                )
                with path.open("rb") as file:
                    tar.addfile(entry, file)
    except OSError as error:
        raise AwsError(f"Cannot pack the model in {archive.parent} (see TMPDIR): {error}") from None
    return archive


def encryption(kms_key: str | None) -> dict[str, str]:
    return given(ServerSideEncryption=kms_key and "aws:kms", SSEKMSKeyId=kms_key)


def _upload(account: Account, archive: Path, place: Place, kms_key: str | None) -> None:
    size_bytes, sent_bytes = archive.stat().st_size, 0

    def note_progress(step_bytes: int) -> None:
        nonlocal sent_bytes
        before, sent_bytes = sent_bytes, sent_bytes + step_bytes
        if sent_bytes // _PROGRESS_STEP_BYTES > before // _PROGRESS_STEP_BYTES:
            account.say(f"  {sent_bytes / size_bytes:.0%}")

    account.say(f"Uploading {size_bytes / MB:,.1f} MB to {place.url}")
    account.client("s3").upload_file(
        str(archive), place.bucket, place.key, encryption(kms_key), note_progress
    )


def default_bucket(account: Account) -> str:
    return str(names.default_bucket(account.region, account.id))


def provide_default_bucket(account: Account) -> None:
    s3, bucket = account.client("s3"), default_bucket(account)
    with ignoring_errors("404", "NoSuchBucket"):
        # Anybody can work the name out, so it may have been taken by somebody else.
        s3.head_bucket(Bucket=bucket, ExpectedBucketOwner=account.id)
        return
    account.say(f"Creating the bucket {bucket}")
    location = None if account.region == "us-east-1" else {"LocationConstraint": account.region}
    s3.create_bucket(Bucket=bucket, **given(CreateBucketConfiguration=location))
    s3.put_bucket_tagging(Bucket=bucket, Tagging={"TagSet": [_OUR_TAG]})


def claim_default_bucket(account: Account, name: str) -> None:
    """For an endpoint that needs the bucket but has no upload: an empty one would be removed."""
    key = names.models_prefix(name) + _CLAIM_NAME
    account.client("s3").put_object(Bucket=default_bucket(account), Key=key, Body=b"")


def uploads(account: Account, name: str, bucket: str) -> list[str]:
    """The keys of all that was uploaded under this name."""
    prefix, keys = names.models_prefix(name), []
    with ignoring_errors("NoSuchBucket"):
        paginator = account.client("s3").get_paginator("list_objects_v2")
        for page in paginator.paginate(Bucket=bucket, Prefix=prefix):
            keys += [each["Key"] for each in page.get("Contents", ())]
    return [key for key in keys if _UPLOAD_NAME.fullmatch(key.removeprefix(prefix))]


def remove_uploads(account: Account, bucket: str, keys: list[str]) -> None:
    """And the bucket too, if Stoker made it and nothing else is in it."""
    s3 = account.client("s3")
    for key in keys:
        s3.delete_object(Bucket=bucket, Key=key)
    if bucket == default_bucket(account):
        with ignoring_errors("BucketNotEmpty", "NoSuchBucket", "NoSuchTagSet"):
            if _OUR_TAG in s3.get_bucket_tagging(Bucket=bucket)["TagSet"]:
                s3.delete_bucket(Bucket=bucket)
