"""Opening archives, and finding the folder in which a model really lies.

Nothing in an archive is trusted. Files are written first and links last, so that no write can pass
through a link, and nothing keeps its owner or any special mode.
"""

import os
import shutil
import stat
import sys
import time
import zipfile
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from stoker.common import MB, NoRoom, StartError, to_mb
from stoker.system import room_bytes
from stoker_handler._for_server import find_script, is_clutter, read_manifest

if sys.version_info < (3, 11, 4) and not TYPE_CHECKING:  # As on Debian 12: it has no data filter.
    from backports import tarfile
else:
    import tarfile

ARCHIVE_SUFFIXES = (".tar.gz", ".tgz", ".tar", ".mar", ".zip")
MODEL_SUFFIXES = (".pt", ".pth", ".pt2")
_MAX_NESTING = 3


def open_model(
    path: Path, scratch: Path, on_unpacked: Callable[[Path, float], None]
) -> tuple[Path, Path | None]:
    """The model's folder, and the .mar that it came out of, if one did."""
    if path.is_file() and path.suffix in MODEL_SUFFIXES:
        (scratch / "model").mkdir()
        (scratch / "model" / path.name).symlink_to(path)
        return scratch / "model", None
    mar = None
    for nesting in range(_MAX_NESTING + 1):
        if path.is_dir():
            path = _descend(path)
            if not (archive := _archive_in(path)):
                return path, mar
            path = archive
        mar = path if path.suffix == ".mar" else mar
        started_at, folder = time.monotonic(), scratch.resolve() / f"model-{nesting}"
        unpack(path, folder)
        on_unpacked(path, time.monotonic() - started_at)
        path = folder
    raise StartError(f"The model is inside more than {_MAX_NESTING} archives.")


def unpack(archive: Path, folder: Path) -> None:
    """The contents decide the format: a .tar.gz that is really a zip opens all the same."""
    folder.mkdir(parents=True)
    try:
        with archive.open("rb") as file:
            is_zip = file.read(2) == b"PK"
        links = _unzip(archive, folder) if is_zip else _untar(archive, folder)
        _make_links(links, folder)
    except StartError:
        raise
    except tarfile.SpecialFileError as error:
        raise StartError(f"{error.tarinfo.name!r}, in {archive}, is a device or a pipe.") from None
    except (tarfile.TarError, zipfile.BadZipFile):
        raise StartError(f"{archive} is cut short, or is not a .tar.gz, .mar or .zip.") from None
    except Exception as error:  # Each decompressor, and each odd name, raises its own kind.
        raise StartError(f"{archive} cannot be unpacked: {error}") from None


def without_suffix(name: str) -> str:
    suffixes = (each for each in (*ARCHIVE_SUFFIXES, *MODEL_SUFFIXES) if name.endswith(each))
    return name.removesuffix(next(suffixes, ""))


def place_in(folder: Path, name: str) -> Path:
    """Where a member of an archive, or an object under an S3 prefix, belongs."""
    path = PurePosixPath(name.replace("\\", "/"))  # As some Windows tools write it.
    if path.is_absolute() or ".." in path.parts:
        raise StartError(f"{name!r} would land outside the model's folder.")
    return folder / path


def require_disk_space(folder: Path, size_bytes: int, what: str) -> None:
    if size_bytes > (free_bytes := room_bytes(folder)):
        raise NoRoom(
            f"{what} needs {to_mb(size_bytes)} MB, but {folder} has {to_mb(free_bytes)} MB free. "
            "Set TMPDIR to a larger disk."
        )


def _descend(folder: Path) -> Path:
    """Step into the extra top folder that `tar czf model.tar.gz model/` makes."""
    for _ in range(8):  # A link can lead back up.
        entries = [path for path in folder.iterdir() if not is_clutter(path.name)]
        if len(entries) != 1 or not entries[0].is_dir() or find_script(folder):
            break
        if entries[0].name in ("code", "MAR-INF"):
            break
        folder = entries[0]
    return folder


def _archive_in(folder: Path) -> Path | None:
    """The archive that a folder only stores, as TorchServe's model store does."""
    if find_script(folder) or read_manifest(folder):
        return None
    entries = sorted(path for path in folder.iterdir() if not is_clutter(path.name))
    if len(entries) == 1 and entries[0].name.endswith(ARCHIVE_SUFFIXES):
        return entries[0]
    stored = [*entries, *sorted(folder.glob("model[-_]store/*"))]
    mars = [path for path in stored if path.suffix == ".mar" and not is_clutter(path.name)]
    if len(mars) > 1:
        names = ", ".join(path.name for path in mars)
        raise StartError(
            f"{folder} holds several models: {names}. Give MODEL as one of them, or serve the "
            "folder that they are in with --multi-model."
        )
    return mars[0] if mars else None


def _untar(archive: Path, folder: Path) -> dict[Path, str]:
    links = {}
    with tarfile.open(archive) as tar:
        for member in tar:
            path = place_in(folder, member.name)
            if member.issym():
                links[path] = member.linkname
            elif member.islnk():
                links[path] = os.path.relpath(place_in(folder, member.linkname), path.parent)
            else:
                require_disk_space(folder, member.size, path.name)
                name, mode = str(path.relative_to(folder)), _plain_mode(member.mode)
                tar.extract(
                    member.replace(name=name, mtime=time.time(), mode=mode), folder, filter="data"
                )
        # gzip's checksum comes after tar's last block, and is checked only if it is read.
        while tar.fileobj.read(MB):
            pass
    return links


def _unzip(archive: Path, folder: Path) -> dict[Path, str]:
    links = {}
    with zipfile.ZipFile(archive) as zip_file:
        for member in zip_file.infolist():
            path, mode = place_in(folder, member.filename), member.external_attr >> 16
            if member.filename.endswith(("/", "\\")):
                path.mkdir(parents=True, exist_ok=True)
                continue
            with zip_file.open(member) as source:
                if stat.S_ISLNK(mode):
                    links[path] = os.fsdecode(source.read(4096))
                else:
                    require_disk_space(folder, member.file_size, path.name)
                    path.parent.mkdir(parents=True, exist_ok=True)
                    with path.open("wb") as file:
                        shutil.copyfileobj(source, file, MB)
                    path.chmod(_plain_mode(mode))
    return links


def _plain_mode(mode: int) -> int:
    return 0o755 if mode & stat.S_IXUSR else 0o644


def _make_links(links: dict[Path, str], folder: Path) -> None:
    def refuse(path: Path) -> StartError:
        return StartError(
            f"{path.relative_to(folder)} is a link that leads outside the archive, or through "
            "another link. Pack the files themselves: tar --dereference."
        )

    for path, target in links.items():
        if any(parent in links for parent in path.parents):
            raise refuse(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(target)
    for path in links:
        if not path.resolve().is_relative_to(folder.resolve()):
            raise refuse(path)
