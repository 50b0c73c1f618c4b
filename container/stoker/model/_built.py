"""What `stoker build` put in this image, and which files a model's requirements depend on."""

import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from stoker.common import BUILT_DIR_VARIABLE
from stoker_handler._layout import is_clutter
from stoker_handler._text import encoding_of

# Unless it follows one of these options, pip takes any other word for a package in an index.
_PATH = re.compile(r"\.{1,2}|.*/.*|.*\.(whl|zip|gz)")
_OPTION = re.compile(r"(-[rc]|--requirement|--constraint)|-[ef]|--editable|--find-links")
_BY_PRODUCTS = re.compile(r"__pycache__|\..*|.*\.egg-info")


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
        for word, is_a_list in _paths_named_in(file):
            path = Path(os.path.normpath(file.parent / word))
            if os.path.isfile(path) and path not in found:  # noqa: PTH113  # It takes any name.
                found.add(path)
                unread += [path] * is_a_list
            for parent, folders, names in os.walk(path, followlinks=True):
                left_out = {"build"} if Path(parent) == path else set()
                folders[:] = [n for n in {*folders} - left_out if not _BY_PRODUCTS.fullmatch(n)]
                found.update(Path(parent, name) for name in names if not is_clutter(name))
    return sorted(filter(Path.is_file, found))


def _paths_named_in(file: Path) -> Iterator[tuple[str, bool]]:
    """Each, and whether it is a further list of requirements."""
    data = file.read_bytes()
    for line in data.decode(encoding_of(data, "utf-8"), "replace").splitlines():
        line = re.split(r"(?:^|\s)#|;", line)[0].strip()
        option = _OPTION.match(line)
        word = line[option.end() :] if option else line.rpartition(" @ ")[2]
        word = word.partition("[")[0].strip("= \t\"'").removeprefix("file:")
        if word and not word.startswith("/") and (option or _PATH.fullmatch(word)):
            yield word, bool(option and option[1])


def digest_of(requirements: Path) -> str:
    whole = hashlib.sha256()
    for path in files_needed_by(requirements):
        with path.open("rb") as file:
            content = hashlib.file_digest(file, "sha256").digest()
        whole.update(b"%s\0%s" % (os.fsencode(os.path.relpath(path, requirements.parent)), content))
    return whole.hexdigest()
