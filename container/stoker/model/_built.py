"""What `stoker build` put in this image, and which files a model's requirements depend on."""

import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

from stoker.common import BUILT_DIR_VARIABLE
from stoker_handler._for_server import Selection, encoding_of, is_clutter

HOSTS_MODEL_DIR = "/opt/ml/model"

# Unless it follows an option, pip takes any other word for a package in an index.
_PATH = re.compile(r"\.{1,2}|.*/.*|.*\.(whl|zip|tar|t?gz|bz2|xz)")
_OPTION = re.compile(
    r"""(?:^|\s)(?:(?P<list>-[rc]|--requirement|--constraint)|-\w|--[\w-]+)
    (?:[=\s]*(?P<value>"[^"]*"|'[^']*'|[^-\s]\S*))?""",
    re.VERBOSE,
)
_BY_PRODUCTS = re.compile(r"__pycache__|\..*|.*\.egg-info")


def built(name: str) -> Path | None:
    folder = os.environ.get(BUILT_DIR_VARIABLE)
    return Path(folder, name) if folder and Path(folder, name).exists() else None


def wheels_beside(requirements: Path) -> list[Path]:
    found = [*requirements.parent.glob("*.whl"), *requirements.parent.glob("*/*.whl")]
    return sorted(wheel for wheel in found if not is_clutter(wheel.name))


def files_needed_by(requirements: Path, folder: Path, selection: Selection) -> list[Path]:
    """It, the wheels beside it, and whatever it names of the model in `folder`."""

    def is_taken(path: Path) -> bool:
        return not path.is_relative_to(folder) or selection.takes(path)

    found, unread = {requirements, *filter(is_taken, wheels_beside(requirements))}, [requirements]
    for file in unread:
        for word, is_a_list in _words_in(file):
            if Path(word).is_relative_to(HOSTS_MODEL_DIR):
                places = {folder / Path(word).relative_to(HOSTS_MODEL_DIR)}
            elif word.startswith("/"):
                continue
            else:  # pip seeks some things beside the file that names them, and some where it runs.
                places = {file.parent / word, (file if is_a_list else requirements).parent / word}
            for path in (Path(os.path.normpath(place)) for place in places):
                if os.path.isfile(path) and path not in found:  # noqa: PTH113  # It takes any name.
                    found.add(path)
                    unread += [path] * is_a_list
                found.update(filter(is_taken, _files_of_package(path)))
    return sorted(filter(Path.is_file, found))


def _files_of_package(path: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(path, followlinks=True):
        left_out = {"build"} if Path(parent) == path else set()
        folders[:] = [n for n in {*folders} - left_out if not _BY_PRODUCTS.fullmatch(n)]
        yield from (Path(parent, name) for name in names)


def _words_in(file: Path) -> Iterator[tuple[str, bool]]:
    """Each that may be a path, and whether it is a further list of requirements."""
    data = file.read_bytes()
    text = re.sub(r"\\\r?\n", "", data.decode(encoding_of(data, "utf-8"), "replace"))
    for line in (re.split(r"(?:^|\s)#", line)[0] for line in text.splitlines()):
        words = [(each["value"], bool(each["list"])) for each in _OPTION.finditer(line)]
        package = _OPTION.split(line)[0].partition(";")[0].split("@ ")[-1].strip()
        if _PATH.fullmatch(package.partition("[")[0]) or "file:" in package:
            words.append((package, False))
        for word, is_a_list in words:
            word = (word or "").partition("[")[0].strip("\"'")
            if url := re.search(r"file:(?://(?:localhost)?)?([^#]*)", word):
                word = unquote(url[1])
            if word:
                yield word, is_a_list


def digest_of(requirements: Path, folder: Path) -> str:
    whole = hashlib.sha256()
    for path in files_needed_by(requirements, folder, Selection(folder)):
        with path.open("rb") as file:
            content = hashlib.file_digest(file, "sha256").digest()
        whole.update(b"%s\0%s" % (os.fsencode(os.path.relpath(path, requirements.parent)), content))
    return whole.hexdigest()
