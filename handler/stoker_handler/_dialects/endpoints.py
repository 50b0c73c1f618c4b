"""Hugging Face Inference Endpoints: a class, built with the folder and called with a dict."""

import base64
import os
from pathlib import Path
from typing import Any

from stoker_handler._awaiting import is_async
from stoker_handler._codecs.forms import by_name, query_fields
from stoker_handler._codecs.images import read_image
from stoker_handler._codecs.inference_requests import NamedTensors
from stoker_handler._codecs.json_ import Lines, write_json_with_nulls
from stoker_handler._dialects.huggingface import HuggingFaceDefaults, as_inputs
from stoker_handler._dialects.script import Script
from stoker_handler._dialects.user_modules import add_to_path, import_entry
from stoker_handler._errors import BadInput, LoadError
from stoker_handler._layout import endpoint_class_in
from stoker_handler._media_types import BINARY, JSON, bare_type
from stoker_handler._outline import outline_of
from stoker_handler._protocol import HandlerRequest

_AUDIO_TASKS = ("automatic-speech-recognition", "audio-classification")


def import_endpoint_handler(path: Path, folder: Path) -> Script:
    """As a script with a model_fn and a predict_fn."""
    add_to_path(path.parent, folder)
    name = endpoint_class_in(path)
    kind: Any = getattr(import_entry(path.stem, folder), name, None)
    if not callable(kind):
        raise LoadError(f"{path} defines no class {name}.")
    script = Script()
    script.path, script.outline = str(path), outline_of(path)
    script.update(model_fn=kind, predict_fn=lambda data, handler: handler(data))
    script.is_async = is_async(kind)
    return script


class EndpointDefaults(HuggingFaceDefaults):
    dialect = "endpoints"
    _to_json = staticmethod(write_json_with_nulls)

    def __init__(self, folder: Path, script: Script) -> None:
        super().__init__(folder, script)
        self._task = os.environ.get("HF_TASK", "")
        self.default_accept = os.environ.get("DEFAULT_ACCEPT") or JSON
        self.reads_instances = "instances" in script.outline.keys

    def read(self, request: HandlerRequest) -> Any:
        if default_type := os.environ.get("DEFAULT_CONTENT_TYPE"):
            request.headers.setdefault("CONTENT-TYPE", default_type)
        is_image = "image" in self._task and bare_type(request.header("Content-Type")) == BINARY
        data = {"inputs": read_image(request.body)} if is_image else super().read(request)
        for each in data.records if type(data) is Lines else [data]:
            if not (isinstance(each, dict) and each.keys() & {"inputs", "instances"}):
                raise BadInput('There are no inputs. Send {"inputs": ..., "parameters": {...}}.')
            if "parameters" in each and "inputs" in each and self._task in _AUDIO_TASKS:
                each["inputs"] = _read_sound(each["inputs"])
            if request.query and "parameters" not in each:
                each["parameters"] = {
                    name: _typed(field.value.decode(errors="replace"))
                    for name, field in by_name(query_fields(request.query)).items()
                }
        return data

    def take_tensors(self, tensors: NamedTensors) -> Any:
        return as_inputs(tensors)


def _read_sound(text: Any) -> bytes:
    try:
        return base64.b64decode(text, validate=True)
    except (TypeError, ValueError):
        raise BadInput("With `parameters`, `inputs` must be the sound, in base64.") from None


def _typed(text: str) -> Any:
    return int(text) if text.isdecimal() else {"true": True, "false": False}.get(text, text)
