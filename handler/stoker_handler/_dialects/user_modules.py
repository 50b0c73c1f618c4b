"""Importing a model's own modules, in the surroundings that the other servers gave them."""

import importlib
import os
import sys
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from stoker_handler._errors import LoadError
from stoker_handler._protocol import MAIN_MODULE


def add_to_path(*folders: Path) -> None:
    """For this process, and for any Python that the handler starts."""
    entries = list(dict.fromkeys(map(str, folders)))
    sys.path[:0] = entries
    inherited = os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join([*entries, inherited] if inherited else entries)


def import_entry(name: str, folder: Path) -> ModuleType:
    """Import a handler. Its classes then also answer for those pickled from a `__main__`."""
    if name in sys.modules and "." not in name:
        raise LoadError(f"{name}.py has the name of a module that is already loaded. Rename it.")
    vars(sys.modules["__main__"])["__getattr__"] = partial(_find_pickled, name, folder)
    return importlib.import_module(name)


def _find_pickled(entry: str, folder: Path, name: str) -> Any:
    def find(module: object) -> Any:
        found = getattr(module, "__dict__", {}).get(name)
        return found if callable(found) and not name.startswith("__") else None

    if (named := os.environ.get(MAIN_MODULE, "auto")) != "auto" and not name.startswith("__"):
        return getattr(importlib.import_module(named.removesuffix(".py")), name)
    if found := find(sys.modules.get(entry)):
        return found
    others = {
        id(found): found
        for module in list(sys.modules.values())
        if (found := find(module)) and str(vars(module).get("__file__")).startswith(f"{folder}/")
    }
    if len(others) != 1:
        raise AttributeError(f"module '__main__' has no attribute {name!r}")
    return others.popitem()[1]
