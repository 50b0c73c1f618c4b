"""What `stoker build` put in this image, and which files a model's requirements depend on."""

import hashlib
import os
import re
from pathlib import Path

from stoker.common import BUILT_DIR_VARIABLE
from stoker_handler._layout import is_clutter
from stoker_handler._text import encoding_of

# pip takes any other word for the name of a package in an index.
_PATH = re.compile(r"\.{1,2}|.*/.*|.*\.(txt|in|whl|zip|gz)")
_BY_PRODUCTS = re.compile(r"__pycache__|\.git|\.venv|build|.*\.egg-info")


def built(name: str) -> Path | None:
    folder = os.environ.get(BUILT_DIR_VARIABLE)
    return Path(folder, name) if folder and Path(folder, name).exists() else None


def wheels_beside(requirements: Path) -> list[Path]:
    found = [*requirements.parent.glob("*.whl"), *requirements.parent.glob("*/*.whl")]
    return sorted(wheel for wheel in found if not is_clutter(wheel.name))


def files_needed_by(requirements: Path) -> list[Path]:
    """It, the wheels beside it, and whatever it names by a relative path."""
    found, unread = {requirements, *wheels_beside(requirements)}, [requirements]
    for file in unread:
        data = file.read_bytes()
        text = re.sub(r"(?m)(^|\s)#.*", "", data.decode(encoding_of(data, "utf-8"), "replace"))
        for word in re.split(r"[\s=@;\[\"']+|\bfile:|(?:^|(?<=\s))-[rcef]", text):
            path = Path(os.path.normpath(file.parent / word))
            if word.startswith("/") or not _PATH.fullmatch(word) or path in found:
                continue
            if os.path.isfile(path):  # noqa: PTH113  # Unlike pathlib's, it takes any name.
                found.add(path)
                unread += [path] * (path.suffix in (".txt", ".in"))
            for parent, folders, names in os.walk(path):
                folders[:] = [name for name in folders if not _BY_PRODUCTS.fullmatch(name)]
                found.update(Path(parent, name) for name in names if not is_clutter(name))
    return sorted(filter(Path.is_file, found))


def digest_of(requirements: Path) -> str:
    whole = hashlib.sha256()
    for path in files_needed_by(requirements):
        with path.open("rb") as file:
            content = hashlib.file_digest(file, "sha256").digest()
        whole.update(b"%s\0%s" % (os.fsencode(os.path.relpath(path, requirements.parent)), content))
    return whole.hexdigest()
