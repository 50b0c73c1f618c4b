"""Importing a SageMaker script, and checking the functions that it defines."""

import difflib
import importlib.util
import inspect
import logging
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from stoker_handler._dialects.user_modules import add_to_path, import_entry
from stoker_handler._errors import LoadError
from stoker_handler._layout import MANIFEST, find_script, refuse_lost_script, script_module

# The arguments of each function, not counting the optional context.
_ARGUMENTS = {
    "preload_fn": ("model_dir",),
    "pre_model_fn": ("model_dir",),
    "model_fn": ("model_dir",),
    "model_warmup_fn": ("model_dir", "model"),
    "input_fn": ("body", "content_type"),
    "predict_fn": ("data", "model"),
    "batch_predict_fn": ("items", "model"),
    "output_fn": ("prediction", "accept"),
    "transform_fn": ("model", "body", "content_type", "accept"),
    "health_fn": ("model",),
}
_CHAIN = {"input_fn", "predict_fn", "batch_predict_fn", "output_fn"}

_log = logging.getLogger("stoker")


class Script(dict[str, Callable[..., Any]]):
    """A script's functions by name. A model with no script has an empty one, with no path."""

    def __init__(self, module: ModuleType | None = None) -> None:
        super().__init__(
            (name, function) for name in _ARGUMENTS if (function := getattr(module, name, None))
        )
        self.path = module.__file__ if module else None
        self.takes_context = {name for name in self if _takes_context(name, self[name])}
        if "transform_fn" in self and (chain := _CHAIN & self.keys()):
            raise LoadError(f"transform_fn cannot be combined with {', '.join(sorted(chain))}.")
        if module:
            self._report_unused(module)

    def mentions(self, function: str, pattern: str) -> bool:
        """Whether it has the function, in a file whose text matches."""
        with suppress(KeyError, OSError, TypeError):
            defined = self[function]
            return bool(
                re.search(pattern, inspect.getsource(inspect.getmodule(defined) or defined))
            )
        return False

    def _report_unused(self, module: ModuleType) -> None:
        """A misspelt function would otherwise give way to a default without a word."""
        own = [
            name
            for name, value in vars(module).items()
            if callable(value) and getattr(value, "__module__", None) == module.__name__
        ]
        missing = [name for name in _ARGUMENTS if name not in self]
        doubts = [
            f"{name} is never called: is it meant to be {nearest[0]}?"
            for name in own
            if name not in _ARGUMENTS
            and (nearest := difflib.get_close_matches(name, missing, 1, cutoff=0.87))
        ]
        if not self:
            # A training script is often the entry point too, and may leave it all to the defaults.
            unused = f"{self.path} defines no model_fn, nor any other function that Stoker calls."
            if "handle" in own or any(hasattr(getattr(module, name), "handle") for name in own):
                raise LoadError(f"{unused} A TorchServe handler needs a {MANIFEST}.")
            if doubts:
                raise LoadError(" ".join([unused, *doubts]))
            _log.warning("%s The defaults serve the model.", unused)
        for doubt in doubts:
            _log.warning("%s: %s", self.path, doubt)


def import_script(folder: Path) -> Script:
    name, roots = script_module(), [folder / "code", folder]
    if path := find_script(folder):
        path = path.parent if path.name == "__init__.py" else path.with_suffix("")
        if "/" in name or path.name == name:  # A file's name, not a package's module.
            name, roots = path.name, [path.parent, *roots]
    add_to_path(*roots)
    if not path and not _is_importable(name):
        refuse_lost_script(folder)
        return Script()
    return Script(import_entry(name, folder))


def _is_importable(name: str) -> bool:
    """The toolkits took a script from anywhere: an installed package, PYTHONPATH or a .so."""
    try:
        spec = None if "/" in name else importlib.util.find_spec(name)
    except ModuleNotFoundError:
        return False
    return bool(spec and spec.origin)


def _takes_context(name: str, function: Callable[..., Any]) -> bool:
    """SageMaker passes the context by counting parameters, whatever their names."""
    arguments = _ARGUMENTS[name]
    if not callable(function):
        raise LoadError(f"{name} is a {type(function).__name__}, not a function.")
    try:
        signature = inspect.signature(function)
    except ValueError:  # Written in C.
        return False
    parameters = list(signature.parameters.values())
    has_one_more = len(parameters) == len(arguments) + 1
    if has_one_more and parameters[-1].kind < inspect.Parameter.KEYWORD_ONLY:
        return True
    try:
        signature.bind(*arguments)
    except TypeError:
        raise LoadError(
            f"{name}{signature} must take ({', '.join(arguments)}), and may take context last."
        ) from None
    return False
