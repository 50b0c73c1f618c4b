"""What a model folder holds, and where. The server reads this too, so it imports nothing heavy."""

import difflib
import json
import os
import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from stoker_handler._errors import HandlerNotFound, LoadError

MANIFEST = "MAR-INF/MANIFEST.json"
_MANIFEST_NAMES = ("handler", "serializedFile", "modelFile", "configFile", "requirementsFile")
_DEFAULT_PROGRAM = "inference.py"
_HANDLER_SOURCE = re.compile(
    rb"^(def (model|input|predict|output|transform)_fn\("
    rb"|[ \t]*def handle\(|from ts\.torch_handler)",
    re.MULTILINE,
)
# Those of Inference Endpoints, Triton, Cog, LitServe and KServe.
_OTHER_HANDLER_SOURCE = re.compile(
    rb"class (EndpointHandler|PreTrainedPipeline|TritonPythonModel)\b"
    rb"|class \w+\((BasePredictor|(\w+\.)?LitAPI|kserve\.Model)\)"
)
# The second is the older form.
ENDPOINT_CLASSES = {"handler.py": "EndpointHandler", "pipeline.py": "PreTrainedPipeline"}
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


def find_endpoint_handler(folder: Path, dialect: str = "auto") -> Path | None:
    """The handler of Hugging Face Inference Endpoints, if it is the one to serve with."""
    has_script = find_script(folder) or os.environ.get("SAGEMAKER_PROGRAM", "").strip()
    if dialect != "endpoints" and (dialect != "auto" or has_script):
        return None
    for name, kind in ENDPOINT_CLASSES.items():
        for path in (folder / name, folder / "code" / name):
            if _holds(path, re.compile(rf"\b{kind}\b".encode())):
                return path
    return None


def find_other_handlers(folder: Path, used: Path | None) -> list[Path]:
    """Files that look like handlers, other than the one in use and those that it names."""
    if used:  # Deeper folders are then likely to hold libraries.
        files = sorted([*folder.glob("*.*"), *folder.glob("code/*.*")])
    else:
        files = [folder / path for path in _files(folder)]

    def is_imported(name: str) -> bool:
        statement = rf"(import|from) .*\b{re.escape(name)}\b"
        return used is not None and _holds(used, re.compile(os.fsencode(statement)))

    return [
        path
        for path in files
        if path != used and not is_clutter(path.name)
        if path.suffix == ".mar" or (_looks_like_a_handler(path) and not is_imported(path.stem))
    ]


def refuse_lost_script(folder: Path) -> None:
    """Before falling back on defaults, make sure that no script was meant to be used."""
    sought = f"Sought {' and '.join(script_places())} in {folder}"
    if os.environ.get("SAGEMAKER_PROGRAM", "").strip():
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
    return _holds(path, _HANDLER_SOURCE)


def _looks_like_a_handler(path: Path) -> bool:
    return _holds(path, _HANDLER_SOURCE) or _holds(path, _OTHER_HANDLER_SOURCE)


def _holds(path: Path, source: re.Pattern[bytes]) -> bool:
    try:
        return path.suffix == ".py" and bool(source.search(path.read_bytes().lstrip(BOM_UTF8)))
    except OSError:
        return False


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
