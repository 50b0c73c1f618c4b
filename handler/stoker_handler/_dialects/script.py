"""Importing a SageMaker script, and checking the functions that it defines."""

import difflib
import importlib.util
import inspect
import logging
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from stoker_handler._awaiting import is_async
from stoker_handler._dialects.user_modules import add_to_path, import_entry
from stoker_handler._errors import LoadError
from stoker_handler._layout import (
    MANIFEST,
    find_script,
    refuse_lost_script,
    script_module,
    sharing_store,
)
from stoker_handler._outline import outline_of
from stoker_handler._protocol import OPENAI_FUNCTIONS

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
    "chat_fn": ("request", "model"),
    "embed_fn": ("texts", "model"),
    "health_fn": ("model",),
}
_NOT_FOR_REQUESTS = {"preload_fn", "pre_model_fn", "model_fn", "model_warmup_fn", "health_fn"}
_CHAIN = {"input_fn", "predict_fn", "batch_predict_fn", "output_fn"}

_log = logging.getLogger("stoker")


class Script(dict[str, Callable[..., Any]]):
    """A script's functions by name. A model with no script has an empty one, with no path."""

    def __init__(
        self, module: ModuleType | None = None, earlier_modules: Iterable[str] = ()
    ) -> None:
        super().__init__(
            (name, function) for name in _ARGUMENTS if (function := getattr(module, name, None))
        )
        self.path = module.__file__ if module else None
        self.outline = outline_of(Path(self.path) if self.path else None)
        for name in self.keys() & OPENAI_FUNCTIONS.values() & self.outline.used:
            try:
                _takes_context(name, self[name])
            except LoadError:  # The script's own helper, which only shares the name.
                del self[name]
        self._earlier_modules = set(earlier_modules or sys.modules)
        self.reads_bodies = "input_fn" in self or "transform_fn" in self
        self.is_async = any(is_async(self[name]) for name in self.keys() - _NOT_FOR_REQUESTS)
        self.takes_context = {name for name in self if _takes_context(name, self[name])}
        if "transform_fn" in self and (chain := _CHAIN & self.keys()):
            raise LoadError(f"transform_fn cannot be combined with {', '.join(sorted(chain))}.")
        if module:
            self._refuse_unused(module)

    def imports(self) -> set[str]:
        """The modules that it names, and those that it has brought in so far."""
        return self.outline.imports | (sys.modules.keys() - self._earlier_modules)

    def _refuse_unused(self, module: ModuleType) -> None:
        """A default would otherwise answer in place of a misspelt function."""
        own = [
            name
            for name, value in vars(module).items()
            if callable(value) and getattr(value, "__module__", None) == module.__name__
        ]
        missing = _ARGUMENTS.keys() - self.keys() - (_CHAIN if "transform_fn" in self else set())
        # No default answers in place of these.
        optional = {"model_warmup_fn", "health_fn", "chat_fn", "embed_fn"}
        if self.keys() & {"predict_fn", "batch_predict_fn"}:
            optional |= {"predict_fn", "batch_predict_fn"}
        for name in sorted(set(own) - _ARGUMENTS.keys() - self.outline.used):
            nearest = difflib.get_close_matches(name.lower(), missing, 1, cutoff=0.87)
            if nearest and not name.startswith("_"):
                doubt = f"{name}, in {self.path}, is never called: is it meant to be {nearest[0]}?"
                if nearest[0] not in optional:
                    raise LoadError(f"{doubt} If not, call it _{name}.")
                _log.warning("%s", doubt)
        if not self:
            # A training script is often the entry point too, and may leave it all to the defaults.
            unused = f"{self.path} defines no model_fn, nor any other function that Stoker calls."
            if "handle" in own or any(hasattr(getattr(module, name), "handle") for name in own):
                raise LoadError(f"{unused} A TorchServe handler needs a {MANIFEST}.")
            _log.warning("%s The defaults serve the model.", unused)


def import_script(folder: Path) -> Script:
    name, roots = script_module(), [folder / "code", folder]
    path = find_script(folder)
    if not path and (store := sharing_store()):
        path, roots = find_script(store), [*roots, store / "code"]
    if path:
        path = path.parent if path.name == "__init__.py" else path.with_suffix("")
        if "/" in name or path.name == name:  # A file's name, not a package's module.
            name, roots = path.name, [path.parent, *roots]
    add_to_path(*roots)
    if not path and not _is_importable(name):
        refuse_lost_script(folder)
        return Script()
    earlier_modules = set(sys.modules)
    return Script(import_entry(name, folder), earlier_modules)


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
