"""From the MODEL argument to a Model: fetch it, unpack it, read its config, install its needs."""

import json
import operator
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from stoker._logs import Log
from stoker.common import LogEvent, Settings, StartError, shown_url, to_ms
from stoker.model._built import built
from stoker.model._model import Model
from stoker.model._prefetch import start_prefetch
from stoker.model._requirements import find_requirements, install_requirements
from stoker.model._steps import Steps
from stoker.model._torchserve_config import Config, Registration, read_config
from stoker.model._unpack import open_model, without_suffix
from stoker.system import Cgroup
from stoker_handler._for_server import (
    HUGGING_FACE_SERVER,
    MANIFEST,
    SHARED_CODE_VARIABLE,
    LoadError,
    find_endpoint_handler,
    find_other_handlers,
    find_script,
    is_clutter,
    is_from_the_hub,
    outline_of,
    read_manifest,
    sharing_store,
    trusts_remote_code,
)

_BESIDE_A_SCRIPT = ("code", "warmup", "requirements.txt")


class DownloadError(StartError):
    pass


def default_source(*, is_store: bool = False) -> str:
    name = "models" if is_store else "model"
    mounted = Path(os.environ.get("SAGEMAKER_BASE_DIR", "/opt/ml"), name)
    if (in_image := built(name)) and not any(mounted.glob("*")):
        return str(in_image)
    if is_store or os.environ.get("HF_MODEL_ID") or any(mounted.glob("*")):
        return str(mounted)
    return os.environ.get("AIP_STORAGE_URI") or str(mounted)


class Contents(NamedTuple):
    folder: Path
    requirements: Path | None
    has_script: bool


def read_contents(source: Path, scratch: Path, log: Log) -> Contents:
    """Of a local folder or archive, which is unpacked into `scratch`. Nothing is installed."""
    if not source.exists():
        raise StartError(f"There is no model folder at {source}, nor a .tar.gz or .mar.")
    try:
        source = source.resolve() if source.is_dir() else source.absolute()
        folder, mar = open_model(source, scratch, lambda archive, took_s: None)
        config = _read_any_config(folder, mar, "auto")
    except (LoadError, OSError) as error:
        raise StartError(str(error)) from None
    has_script = _has_code(folder, config, "auto")
    return Contents(folder, find_requirements(folder, config, "auto", log), has_script)


def prepare_model(
    source: str,
    scratch: Path,
    log: Log,
    settings: Settings | None = None,
    run_blocking: Callable[..., Any] = operator.call,
    asked: Registration | None = None,
) -> Model:
    """`scratch` is a folder for whatever has to be written. It is removed when the model goes.

    `settings` are those known before the model's own configuration has been read. `run_blocking`
    calls a function that may take long and starts no process.
    """
    settings = settings or Settings()
    environ = _writable_caches(scratch)
    steps = Steps(log, settings.load_timeout_s, {**os.environ, **environ})
    unpacked: dict[Path, float] = {}
    try:
        folder, mar = run_blocking(
            open_model, _fetch(source, scratch, steps, asked), scratch, unpacked.__setitem__
        )
        for archive, took_s in unpacked.items():
            log.emit(LogEvent.MODEL_UNPACKED, archive=str(archive), unpack_ms=to_ms(took_s))
        if asked and asked.handler:
            _replace_handler(folder, scratch, asked.handler)
        config = _read_any_config(folder, mar, settings.dialect, asked)
    except (LoadError, OSError) as error:
        raise StartError(str(error)) from None
    config.refuse_wider_access(settings.host)
    if config.ignored:
        message = f"These have no effect in Stoker: {', '.join(config.ignored)}."
        log.emit(LogEvent.CONFIG_IGNORED, message=message)
    environ |= config.environ

    _prefetch(folder)
    python, requirements = sys.executable, find_requirements(folder, config, settings.dialect, log)
    store = sharing_store()
    if store and not (requirements or _has_code(folder, config, settings.dialect)):
        requirements = find_requirements(store, config, settings.dialect, log)
    if requirements:
        python = install_requirements(requirements, folder, scratch / "environment", steps)
    hub_id = "" if settings.multi_model else os.environ.get("HF_MODEL_ID", "").strip()
    if hub_id and not config.is_torchserve and _wants_the_hubs_files(folder, settings.dialect):
        is_local = Path(hub_id).is_dir()
        fetched = Path(hub_id if is_local else steps.fetch("hub", hub_id, python=python)).resolve()
        environ["HF_MODEL_DIR"] = str(fetched)
        _prefetch(fetched)
        if settings.dialect == "endpoints" and not find_endpoint_handler(folder, "endpoints"):
            folder = fetched
            if not requirements and (path := find_requirements(folder, config, "endpoints", log)):
                python = install_requirements(path, folder, scratch / "environment", steps)
        elif not find_script(folder) and _has_script_to_run(fetched, hub_id):
            folder = fetched
    # So that `python`, to a handler's child process, is the handler's own.
    if str(Path(python).parent) not in os.get_exec_path():
        environ["PATH"] = os.pathsep.join([str(Path(python).parent), *os.get_exec_path()])
    alias = without_suffix(Path(source.partition("?")[0]).absolute().name)
    if asked and not config.is_torchserve:
        config.name, config.settings = asked.name or alias, dict(asked.settings)
        environ["TS_BLACKLIST_ENV_VARS"] = asked.properties.get("blacklist_env_vars", "")
    imports = outline_of(find_script(folder)).imports & {"transformers", *HUGGING_FACE_SERVER}
    return Model(
        *(str(folder), config.name, config.settings, environ, config.version, python, alias),
        is_torchserve=config.is_torchserve,
        has_sequences=config.has_sequences,
        suits_hugging_face=not config.is_torchserve and bool(imports or is_from_the_hub(folder)),
    )


def open_store(source: str, scratch: Path) -> Model:
    """The store of a multi-model server. SageMaker makes its own only with the first model."""
    if not Path(source).is_dir() and source != default_source(is_store=True):
        raise StartError(f"With multi_model, MODEL is a folder of models, but {source} is not one.")
    store = Path(source).resolve()
    if find_script(store):
        os.environ[SHARED_CODE_VARIABLE] = str(store)
    elif any(path.match("code/*.py") for path in find_other_handlers(store, store)):
        raise StartError(
            f"{store}/code has a handler that no model would use. To share it, call it "
            "code/inference.py, or name it in SAGEMAKER_PROGRAM."
        )
    return Model(str(store), environ=_writable_caches(scratch))


def _has_code(folder: Path, config: Config, dialect: str) -> bool:
    script = find_script(folder) or find_endpoint_handler(folder, dialect)
    return config.is_torchserve or bool(script)


def _read_any_config(
    folder: Path, mar: Path | None, dialect: str, asked: Registration | None = None
) -> Config:
    manifest = read_manifest(folder) if dialect in ("auto", "torchserve") else None
    if manifest and manifest["model"].get("handler"):
        return read_config(folder, manifest, mar, os.environ, asked)
    return Config()


def _replace_handler(folder: Path, scratch: Path, handler: str) -> None:
    if not (manifest := read_manifest(folder)) or not folder.is_relative_to(scratch.resolve()):
        raise StartError("Only an archive with a manifest can be given another handler.")
    manifest["model"]["handler"] = handler
    (folder / MANIFEST).write_text(json.dumps(manifest))


def _fetch(source: str, scratch: Path, steps: Steps, asked: Registration | None) -> Path:
    scheme, destination = source.partition("://")[0].lower(), str(scratch / "download")
    if "://" in source and scheme in ("s3", "gs"):
        return Path(steps.fetch(scheme, source, destination))
    if "://" in source and scheme in ("http", "https") and asked:
        shown = shown_url(source)
        try:
            return Path(steps.fetch("web", shown, source, destination, *asked.allowed_urls))
        except StartError as error:
            raise DownloadError(f"Failed to download archive from: {shown}. {error}") from None
    if Path(source).is_dir():
        return Path(source).resolve()
    if Path(source).exists():
        return Path(source).absolute()  # A link's target may lack the suffix.
    if source == default_source() and os.environ.get("HF_MODEL_ID"):
        (scratch / "empty").mkdir()
        return scratch / "empty"
    raise StartError(
        f"There is no model folder at {source}, nor a .tar.gz or .mar. To try an example: "
        "stoker serve --example segment"
    )


def _prefetch(folder: Path) -> None:
    start_prefetch(folder, Cgroup().free_bytes() // 2)  # The load will want as much again.


def _wants_the_hubs_files(folder: Path, dialect: str) -> bool:
    """False for a handler that loads files of its own, to which HF_MODEL_ID is just a variable."""
    if dialect == "pytorch":
        return False
    has_loader = "model_fn" in outline_of(find_script(folder)).bound
    if not (has_loader or find_endpoint_handler(folder, dialect)):
        return True
    return all(
        is_clutter(path.name) or path.suffix == ".py" or path.name in _BESIDE_A_SCRIPT
        for path in folder.iterdir()
    )


def _has_script_to_run(fetched: Path, hub_id: str) -> bool:
    """AWS's toolkit ran a repository's code/inference.py. One at its root is usually a demo."""
    script = find_script(fetched)
    if not script or not script.is_relative_to(fetched / "code"):
        return False
    if not trusts_remote_code():
        raise StartError(
            f"{hub_id} has its own handler, {script.relative_to(fetched)}. Set "
            "HF_TRUST_REMOTE_CODE=true to run it, or give the model a script of yours."
        )
    return True


def _writable_caches(scratch: Path) -> dict[str, str]:
    """torch.hub, transformers and pip all cache under the home folder, which may be read-only."""
    # Unlike pathlib, this does not raise for a user id that has no home.
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111
    nearest = next(path for path in (cache, *cache.parents) if os.access(path, os.F_OK))
    if nearest.is_dir() and os.access(nearest, os.W_OK):
        return {}
    return {"XDG_CACHE_HOME": str(scratch / "cache")}
