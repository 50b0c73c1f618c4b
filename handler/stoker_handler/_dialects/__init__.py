"""Adapters from the ways that people write handlers to the one internal protocol."""

import os
import sys
from pathlib import Path

from stoker_handler._context import Context
from stoker_handler._dialects.huggingface import HuggingFaceDefaults
from stoker_handler._dialects.protocol import Handler
from stoker_handler._dialects.pytorch import PyTorchDefaults
from stoker_handler._dialects.sagemaker import ScriptHandler
from stoker_handler._dialects.script import Script, import_script
from stoker_handler._dialects.torchserve import TorchServeHandler
from stoker_handler._errors import HandlerNotFound, LoadError
from stoker_handler._layout import MANIFEST, list_files, read_manifest, read_transformers_config
from stoker_handler._missing_packages import naming_missing_packages

_HUGGING_FACE_SERVER = {"sagemaker_huggingface_inference_toolkit", "mms"}


def import_handler(context: Context, dialect: str = "auto") -> Handler:
    """Import the user's code from the context's model folder."""
    folder = Path(context.system_properties["model_dir"])
    manifest = context.manifest = read_manifest(folder)
    names_handler = bool(manifest and manifest["model"].get("handler"))
    with naming_missing_packages():
        if manifest and names_handler and dialect in ("auto", "torchserve"):
            return TorchServeHandler(folder, manifest, context)
        if dialect == "torchserve":
            raise HandlerNotFound(
                f"Sought {MANIFEST}, naming a handler; found {list_files(folder)}."
            )
        imported_before = set(sys.modules)
        script = import_script(folder)
        if dialect == "auto":
            dialect = _toolkit_of(script, folder, sys.modules.keys() - imported_before)
        defaults = HuggingFaceDefaults if dialect == "huggingface" else PyTorchDefaults
        return ScriptHandler(script, defaults(folder, script))


def _toolkit_of(script: Script, folder: Path, imported: set[str]) -> str:
    """Which of AWS's two images a model was made for."""
    if os.environ.get("HF_TASK") or imported & _HUGGING_FACE_SERVER:
        return "huggingface"
    is_from_hub = bool(
        os.environ.get("HF_MODEL_ID")
        or read_transformers_config(folder)
        or (folder / "model_index.json").exists()
    )
    if "model_fn" not in script:
        # A TorchScript file saved beside its config.json was not meant for a pipeline.
        has_weights = any(any(folder.glob(f"*.{suffix}")) for suffix in ("safetensors", "bin"))
        is_traced = any(folder.glob("*.pt*")) and not has_weights
        return "huggingface" if is_from_hub and not is_traced else "pytorch"
    # The PyTorch toolkit's default input could carry no text, so a script that uses transformers
    # and leaves its bodies to the defaults was not written for that one.
    reads_bodies = "input_fn" in script or "transform_fn" in script
    uses_transformers = is_from_hub or "transformers" in imported
    return "huggingface" if uses_transformers and not reads_bodies else "pytorch"
