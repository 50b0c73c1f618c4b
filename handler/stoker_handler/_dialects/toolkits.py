"""Telling which of AWS's two toolkits a script was written for."""

import os
from pathlib import Path

from stoker_handler._dialects.defaults import Defaults
from stoker_handler._dialects.huggingface import HuggingFaceDefaults
from stoker_handler._dialects.pytorch import PyTorchDefaults
from stoker_handler._dialects.script import Script
from stoker_handler._layout import is_from_the_hub

# A script that imports one of these could not have started on the PyTorch image.
_HUGGING_FACE_SERVER = {"sagemaker_huggingface_inference_toolkit", "mms"}
_READS_INPUTS = r"""(\[|\.(get|pop)\()["']inputs["']"""


def choose_defaults(folder: Path, script: Script, dialect: str, imported: set[str]) -> Defaults:
    """`imported` holds the modules that the script brought in."""
    decided = dialect if dialect != "auto" else _decide(folder, script, imported)
    is_hugging_face = (decided or _guess(folder, script, imported)) == "huggingface"
    defaults = (HuggingFaceDefaults if is_hugging_face else PyTorchDefaults)(folder, script)
    defaults.is_guessed = not decided
    return defaults


def _decide(folder: Path, script: Script, imported: set[str]) -> str | None:
    if os.environ.get("HF_TASK") or imported & _HUGGING_FACE_SERVER:
        return "huggingface"
    if "model_fn" in script:
        return None
    # A TorchScript file saved beside its config.json was not meant for a pipeline.
    has_weights = any(any(folder.glob(f"*.{suffix}")) for suffix in ("safetensors", "bin"))
    is_traced = any(folder.glob("*.pt*")) and not has_weights
    return "huggingface" if is_from_the_hub(folder) and not is_traced else "pytorch"


def _guess(folder: Path, script: Script, imported: set[str]) -> str:
    """The PyTorch toolkit's default input could carry no text, and had no key called `inputs`."""
    if "input_fn" in script or "transform_fn" in script:
        return "pytorch"
    seeks_inputs = "transformers" in imported and any(
        script.mentions(name, _READS_INPUTS) for name in ("predict_fn", "batch_predict_fn")
    )
    return "huggingface" if is_from_the_hub(folder) or seeks_inputs else "pytorch"
