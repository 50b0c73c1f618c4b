"""A model's code as it was at one moment, and a folder that serves it after it has been edited."""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

# Not every file, since a handler may write its results beside its code.
_SUFFIXES = (".py", "requirements.txt", "config.yaml")


class Code(NamedTuple):
    """Contents by relative path. Times would not do: a handler may unpack its code at each load."""

    modules: dict[Path, bytes]
    others: dict[Path, bytes]  # A change to these means running pip or reading the config again.


def is_watched(name: str) -> bool:
    return name.endswith(_SUFFIXES)


def read_code(folder: Path) -> Code:
    code, seen = Code({}, {}), set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in seen or "pyvenv.cfg" in names:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for path in (Path(parent, name) for name in names if is_watched(name)):
            with suppress(OSError):
                files = code.modules if path.suffix == ".py" else code.others
                files[path.relative_to(folder)] = path.read_bytes()
    return code


class CodeCopy:
    """The code, among links to everything else in the model's folder."""

    def __init__(self, code: Code, original: Path, scratch: Path) -> None:
        self.folder, self._original = scratch / original.name, original
        files = code.modules | code.others
        self._parents = {Path(), *(parent for name in files for parent in name.parents)}
        for parent in sorted(self._parents):
            (self.folder / parent).mkdir(parents=True)
            for name in (parent / path.name for path in (original / parent).glob("*")):
                if name not in self._parents and not is_watched(name.name):
                    (self.folder / name).symlink_to(original / name)
        for name, content in files.items():
            (self.folder / name).write_bytes(content)

    def hand_back(self) -> None:
        """Move what a handler has written here to where it was meant to be."""
        for parent in self._parents:
            for path in (self.folder / parent).glob("*"):
                name = parent / path.name
                if not (path.is_symlink() or name in self._parents or is_watched(path.name)):
                    with suppress(OSError):
                        shutil.move(path, self._original / name)
