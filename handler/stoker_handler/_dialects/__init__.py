"""Adapters from the ways that people write handlers to the one internal protocol."""

import logging
import os
import re
import sys
from pathlib import Path

from stoker_handler._context import Context
from stoker_handler._dialects.endpoints import EndpointDefaults, import_endpoint_handler
from stoker_handler._dialects.openai import OpenAIHandler, functions_for_openai
from stoker_handler._dialects.protocol import Handler
from stoker_handler._dialects.sagemaker import ScriptHandler
from stoker_handler._dialects.script import import_script
from stoker_handler._dialects.toolkits import choose_defaults
from stoker_handler._dialects.torchserve import TorchServeHandler
from stoker_handler._errors import HandlerNotFound, LoadError
from stoker_handler._layout import (
    MANIFEST,
    fetched_folder,
    find_endpoint_handler,
    find_other_handlers,
    find_script,
    list_files,
    read_manifest,
    refuse_two_handlers,
    refuse_unused_handler,
    sharing_store,
)
from stoker_handler._remedies import naming_remedies

_log = logging.getLogger("stoker")


def import_handler(context: Context, dialect: str = "auto") -> Handler:
    """Import the user's code from the context's model folder."""
    folder = Path(context.system_properties["model_dir"])
    _hide_variables()
    with naming_remedies():
        handler = _import(folder, context, dialect)
    for path in find_other_handlers(folder, Path(handler.path)) if handler.path else ():
        if not _is_imported(path):
            _log.warning(
                "%s looks like a handler, but the model is served by %s, in the %s dialect. "
                "The dialect setting and SAGEMAKER_PROGRAM choose another.",
                *(path, handler.path, handler.dialect),
            )
    return handler


def _hide_variables() -> None:
    """The Java servers kept those that match a pattern from their workers."""
    for variable in ("TS_BLACKLIST_ENV_VARS", "MMS_BLACKLIST_ENV_VARS"):
        try:
            pattern = re.compile(os.environ.get(variable, ""))
        except re.error as error:
            raise LoadError(f"{variable} is not a regular expression: {error}.") from None
        for name in filter(pattern.fullmatch, list(os.environ)):
            del os.environ[name]


def _is_imported(path: Path) -> bool:
    modules = list(sys.modules.values())
    return any(getattr(each, "__dict__", {}).get("__file__") == str(path) for each in modules)


def _import(folder: Path, context: Context, dialect: str) -> Handler:
    manifest = context.manifest = read_manifest(folder)
    if manifest and manifest["model"].get("handler") and dialect in ("auto", "torchserve"):
        return TorchServeHandler(folder, manifest, context)
    if dialect == "torchserve":
        raise HandlerNotFound(f"Sought {MANIFEST}, naming a handler; found {list_files(folder)}.")
    if path := find_endpoint_handler(folder, dialect):
        script = import_endpoint_handler(path, folder)
        return ScriptHandler(script, EndpointDefaults(folder, script))
    if dialect == "endpoints":
        raise HandlerNotFound(
            f"Sought handler.py, with a class EndpointHandler; found {list_files(folder)}."
        )
    if dialect == "auto":
        refuse_two_handlers(folder)
    script = import_script(folder)
    is_shared = sharing_store() and not find_script(folder)
    if (is_shared or not script) and dialect == "auto":
        for home in {folder, Path(fetched_folder() or folder)}:
            refuse_unused_handler(home)
    defaults = choose_defaults(folder, script, dialect)
    kind = OpenAIHandler if functions_for_openai(script, defaults) else ScriptHandler
    return kind(script, defaults)
