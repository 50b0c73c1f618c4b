"""Telling which of AWS's two toolkits a script was written for."""

import os
from pathlib import Path

from stoker_handler._dialects.defaults import Defaults
from stoker_handler._dialects.huggingface import HuggingFaceDefaults
from stoker_handler._dialects.pytorch import PyTorchDefaults
from stoker_handler._dialects.script import Script
from stoker_handler._layout import HUGGING_FACE_SERVER, is_from_the_hub

# A script that imports one of these could not have started on the Hugging Face image.
_PYTORCH_SERVER = {"sagemaker_pytorch_serving_container", "ts"}
_HUGGING_FACE_FUNCTIONS = {"model_fn", "input_fn", "predict_fn", "output_fn", "transform_fn"}


def choose_defaults(folder: Path, script: Script, dialect: str) -> Defaults:
    decided = dialect if dialect != "auto" else _decide(folder, script)
    is_hugging_face = (decided or _presume(folder, script)) == "huggingface"
    defaults = (HuggingFaceDefaults if is_hugging_face else PyTorchDefaults)(folder, script)
    defaults.is_presumed = not decided
    return defaults


def _decide(folder: Path, script: Script) -> str | None:
    imports = script.imports()
    if os.environ.get("HF_TASK") or imports & HUGGING_FACE_SERVER:
        return "huggingface"
    if "model_fn" not in script:
        # A TorchScript file saved beside its config.json was not meant for a pipeline.
        has_weights = any(any(folder.glob(f"*.{suffix}")) for suffix in ("safetensors", "bin"))
        is_traced = any(folder.glob("*.pt*")) and not has_weights
        return "huggingface" if is_from_the_hub(folder) and not is_traced else "pytorch"
    outgrows_hugging_face = "stoker_handler" in imports or script.keys() - _HUGGING_FACE_FUNCTIONS
    if imports & _PYTORCH_SERVER or (script.reads_bodies and outgrows_hugging_face):
        return "pytorch"
    return None


def _presume(folder: Path, script: Script) -> str:
    """The PyTorch toolkit's default input could carry no text, and had no key called `inputs`."""
    seeks_inputs = "transformers" in script.imports() and "inputs" in script.outline.keys
    is_hugging_face = not script.reads_bodies and (is_from_the_hub(folder) or seeks_inputs)
    return "huggingface" if is_hugging_face else "pytorch"
