"""What a model folder holds, and where. The server reads this too, so it imports nothing heavy."""

import difflib
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from stoker_handler._errors import HandlerNotFound, LoadError
from stoker_handler._outline import Outline, outline_of

MANIFEST = "MAR-INF/MANIFEST.json"
_MANIFEST_NAMES = ("handler", "serializedFile", "modelFile", "configFile", "requirementsFile")
_DEFAULT_PROGRAM = "inference.py"
SHARED_CODE_VARIABLE = "SHARED_BY_STOKER"  # The store whose code/ serves models that have none.
# A script that imports one of these could not have started on AWS's PyTorch image.
HUGGING_FACE_SERVER = {"sagemaker_huggingface_inference_toolkit", "mms"}
_SCRIPT_FUNCTIONS = {
    f"{prefix}{step}_fn"
    for prefix in ("", "default_")  # The second are methods of the toolkits' own handlers.
    for step in ("model", "input", "predict", "batch_predict", "output", "transform")
} | {"chat_fn", "embed_fn"}
_ENDPOINT_CLASS, _OLDER_ENDPOINT_CLASS = "EndpointHandler", "PreTrainedPipeline"
_OTHER_CLASSES = {_ENDPOINT_CLASS, _OLDER_ENDPOINT_CLASS, "TritonPythonModel"}
_OTHER_BASES = ("BasePredictor", "LitAPI", "kserve.Model")  # Cog's, LitServe's and KServe's.
_SEARCH_DEPTH = 4
_SEARCH_LIMIT_FILES = 5000
_LISTED_FILES = 30


def is_clutter(name: str) -> bool:
    """What Finder, Jupyter, git and Python leave among a model's files."""
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "Thumbs.db", "lost+found")


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """TorchServe's manifest, if the folder has one."""
    manifest = _read_object(folder / MANIFEST)
    if manifest is None:
        return None
    if not isinstance(model := manifest.get("model"), dict):
        raise LoadError(f"{MANIFEST} has no `model` object.")
    for key in _MANIFEST_NAMES:
        if not isinstance(name := model.get(key) or "", str) or not name.isprintable():
            raise LoadError(f"{key}, in {MANIFEST}, is {name!r}, but must be a name.")
    return manifest


def read_model_config(folder: Path, manifest: dict[str, Any]) -> dict[str, Any]:
    """model-config.yaml, which counts only if the manifest names it."""
    if not (name := manifest["model"].get("configFile")):
        return {}
    import yaml

    try:
        config = yaml.safe_load((folder / name).read_bytes())
    except Exception as error:  # Not always a YAMLError: a date such as 2024-13-01 is not one.
        raise LoadError(f"The manifest's configFile, {name}, cannot be read: {error}") from None
    if not isinstance(config, dict | None):
        raise LoadError(f"{name} must hold keys and their values.")
    return config or {}


def read_transformers_config(folder: Path) -> dict[str, Any] | None:
    """config.json, if transformers wrote it. Many other models have a file of that name."""
    try:
        config = _read_object(folder / "config.json") or {}
    except LoadError:
        return None
    return config if "transformers_version" in config or "architectures" in config else None


def is_for_sentences(folder: Path) -> bool:
    """Whether sentence-transformers saved it, as a model that embeds."""
    with suppress(OSError):
        if b"sentence_transformers" in (folder / "modules.json").read_bytes():
            about = _read_object(folder / "config_sentence_transformers.json") or {}
            return about.get("model_type") in (None, "SentenceTransformer")
    return False


def trusts_remote_code() -> bool:
    return os.environ.get("HF_TRUST_REMOTE_CODE", "").lower() in (
        "1",
        "t",
        "true",
        "y",
        "yes",
        "on",
    )


def fetched_folder() -> str | None:
    """The server sets HF_MODEL_DIR once it has fetched HF_MODEL_ID. Alone, it is the user's."""
    return os.environ.get("HF_MODEL_DIR") if os.environ.get("HF_MODEL_ID") else None


def is_from_the_hub(folder: Path) -> bool:
    """Whether the model was saved by transformers or diffusers, or is to be fetched."""
    return bool(
        os.environ.get("HF_MODEL_ID")
        or read_transformers_config(folder)
        or is_for_sentences(folder)
        or (folder / "model_index.json").exists()
    )


def find_script(folder: Path) -> Path | None:
    """The SageMaker script, if it is where the toolkits would import it from."""
    places = script_places()
    if "/" not in (module := script_module()):
        places += [f"{root}{module.replace('.', '/')}.py" for root in ("code/", "")]
    for place in places:
        for path in (folder / place, folder / place.removesuffix(".py") / "__init__.py"):
            if path.is_file():
                return path
    return None


def script_module() -> str:
    return (os.environ.get("SAGEMAKER_PROGRAM", "").strip() or _DEFAULT_PROGRAM).removesuffix(".py")


def script_places() -> list[str]:
    name = f"{script_module()}.py"
    return [name] if Path(name).is_absolute() else [f"code/{name}", name]


def sharing_store() -> Path | None:
    return Path(store) if (store := os.environ.get(SHARED_CODE_VARIABLE)) else None


def endpoint_class_in(path: Path) -> str:
    is_older = path.name == "pipeline.py" and path.name != _endpoint_file()
    return _OLDER_ENDPOINT_CLASS if is_older else _ENDPOINT_CLASS


def find_endpoint_handler(folder: Path, dialect: str = "auto") -> Path | None:
    """The handler of Hugging Face Inference Endpoints, if it is the one to serve with."""
    if dialect == "endpoints" or (dialect == "auto" and not _has_serving_script(folder)):
        return _endpoint_handler_in(folder)
    return None


def refuse_two_handlers(folder: Path) -> None:
    """Each server would have run its own, unless the script is only a wrapper."""
    script, other = find_script(folder), _endpoint_handler_in(folder)
    if script and other and not _is_script_named() and other.stem not in outline_of(script).imports:
        raise LoadError(
            f"Both {script} and {other} could serve the model. Set the dialect (STOKER_DIALECT) to "
            "pytorch or huggingface for the first, or to endpoints for the second."
        )


def _is_script_named() -> bool:
    return bool(os.environ.get("SAGEMAKER_PROGRAM", "").strip())


def _has_serving_script(folder: Path) -> bool:
    """A file of the script's name may hold only another handler's helpers."""
    outline = outline_of(find_script(folder))
    return _is_script_named() or outline.is_broken or bool(outline.bound & _SCRIPT_FUNCTIONS)


def _endpoint_handler_in(folder: Path) -> Path | None:
    for name in (_endpoint_file(), "pipeline.py"):
        for path in (folder / name, folder / "code" / name):
            outline = outline_of(path)
            # Importing a broken one tells the user what is wrong with it.
            if endpoint_class_in(path) in outline.bound or (
                outline.is_broken and name != "pipeline.py"
            ):
                return path
    return None


def _endpoint_file() -> str:
    return os.environ.get("HF_DEFAULT_PIPELINE_NAME") or "handler.py"


def find_other_handlers(folder: Path, used: Path) -> list[Path]:
    """Those that `used` does not import. Deeper folders are likely to hold libraries."""
    imports = outline_of(used).imports
    return [
        path
        for path in sorted([*folder.glob("*.*"), *folder.glob("code/*.*")])
        if path != used and not is_clutter(path.name) and path.stem not in imports
        if path.suffix == ".mar" or _is_a_handler(outline_of(path))
    ]


def refuse_unused_handler(folder: Path) -> None:
    """Before the defaults or a store's script answer, make sure that no other code was meant to."""
    for path in (folder / each for each in _files(folder)):
        is_named_so = path.suffix == ".mar" or path.name.lower() == "handler.py"
        if is_named_so or _is_a_handler(outline_of(path)):
            raise HandlerNotFound(
                f"{path} looks like a handler, but Stoker would not call it. To serve the weights "
                "without it, set the dialect (STOKER_DIALECT) to pytorch or huggingface. To run "
                "the handler.py of HF_MODEL_ID, set it to endpoints."
            )


def refuse_lost_script(folder: Path) -> None:
    """Before falling back on defaults, make sure that no script was meant to be used."""
    sought = f"Sought {' and '.join(script_places())} in {folder}"
    if _is_script_named():
        raise HandlerNotFound(f"{sought}, as SAGEMAKER_PROGRAM says; found {list_files(folder)}.")
    if strays := [str(path) for path in _files(folder) if _looks_like_a_script(folder / path)]:
        raise HandlerNotFound(
            f"{sought}; found {', '.join(strays[:5])}, which looks like a handler. Move it to "
            f"code/inference.py, or name it in SAGEMAKER_PROGRAM. A TorchServe handler needs the "
            f"{MANIFEST} that torch-model-archiver writes."
        )


def list_files(folder: Path) -> str:
    names = list(map(str, islice(_files(folder), _LISTED_FILES + 1)))
    more = " and more" if len(names) > _LISTED_FILES else ""
    return (", ".join(names[:_LISTED_FILES]) or "nothing") + more


def _looks_like_a_script(path: Path) -> bool:
    name = path.name.lower()
    if ".py" in name and difflib.get_close_matches(name, [_DEFAULT_PROGRAM], cutoff=0.85):
        return True
    outline = outline_of(path)
    return bool(outline.top_level & _SCRIPT_FUNCTIONS) or _is_for_torchserve(outline)


def _is_for_torchserve(outline: Outline) -> bool:
    return "handle" in outline.defined or "ts.torch_handler" in outline.imports


def _is_a_handler(outline: Outline) -> bool:
    has_base = any(base.endswith(_OTHER_BASES) for base in outline.bases)
    has_name = bool(outline.defined & (_SCRIPT_FUNCTIONS | _OTHER_CLASSES))
    return has_base or has_name or _is_for_torchserve(outline)


def _files(folder: Path) -> Iterator[Path]:
    def walk() -> Iterator[Path]:
        for parent, folders, files in os.walk(folder):
            relative = Path(parent).relative_to(folder)
            is_deepest = len(relative.parts) >= _SEARCH_DEPTH
            folders[:] = [] if is_deepest else sorted(f for f in folders if not is_clutter(f))
            yield from (relative / name for name in sorted(files) if not is_clutter(name))

    return islice(walk(), _SEARCH_LIMIT_FILES)


def _read_object(path: Path) -> dict[str, Any] | None:
    try:
        value = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, RecursionError) as error:
        raise LoadError(f"{path} cannot be read: {error}") from None
    if not isinstance(value, dict):
        raise LoadError(f"{path} must hold a JSON object.")
    return value
