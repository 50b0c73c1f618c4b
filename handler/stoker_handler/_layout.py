"""What a model folder holds, and where. The server reads this too, so it imports nothing heavy."""

import difflib
import json
import os
import re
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
    return os.environ.get("HF_TRUST_REMOTE_CODE", "").lower() in ("1", "true", "yes", "on")


def find_script(folder: Path) -> Path | None:
    """The SageMaker script, if it is where the toolkits would import it from."""
    for place in script_places():
        for path in (folder / place, folder / place.removesuffix(".py") / "__init__.py"):
            if path.is_file():
                return path
    return None


def script_places() -> list[str]:
    program = os.environ.get("SAGEMAKER_PROGRAM", "").strip() or _DEFAULT_PROGRAM
    name = program.removesuffix(".py") + ".py"
    return [name] if Path(name).is_absolute() else [f"code/{name}", name]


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
    try:
        return path.suffix == ".py" and bool(_HANDLER_SOURCE.search(path.read_bytes()))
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
