"""Hugging Face Inference Endpoints: a class, built with the folder and called with a dict."""

from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

from stoker_handler._codecs.json_ import Lines, write_json_with_nulls
from stoker_handler._dialects.huggingface import HuggingFaceDefaults
from stoker_handler._dialects.script import Script
from stoker_handler._dialects.user_modules import add_to_path, import_entry
from stoker_handler._errors import BadInput, LoadError
from stoker_handler._layout import ENDPOINT_CLASSES
from stoker_handler._protocol import HandlerRequest


def import_endpoint_handler(path: Path, folder: Path) -> Script:
    """As a script with a model_fn and a predict_fn."""
    add_to_path(path.parent, folder)
    name = ENDPOINT_CLASSES[path.name]
    kind: Any = getattr(import_entry(path.stem, folder), name, None)
    if not callable(kind):
        raise LoadError(f"{path} defines no class {name}.")
    script = Script()
    script.path = str(path)
    script.update(model_fn=kind, predict_fn=lambda data, handler: handler(data))
    return script


class EndpointDefaults(HuggingFaceDefaults):
    dialect = "endpoints"
    _to_json = staticmethod(write_json_with_nulls)

    def read(self, request: HandlerRequest) -> Any:
        data = super().read(request)
        for each in data.records if type(data) is Lines else [data]:
            if not (isinstance(each, dict) and each.keys() & {"inputs", "instances"}):
                raise BadInput('There are no inputs. Send {"inputs": ..., "parameters": {...}}.')
            if request.query and "parameters" not in each:
                each["parameters"] = {k: _typed(v) for k, v in parse_qsl(request.query, True)}
        return data


def _typed(text: str) -> Any:
    return int(text) if text.isdecimal() else {"true": True, "false": False}.get(text, text)
