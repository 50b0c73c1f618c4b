"""TorchServe's model-config.yaml and config.properties, as Stoker's settings."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from stoker.common import MB, StartError
from stoker_handler._for_server import encoding_of, read_model_config

_SETTINGS_BY_MODEL_KEY = {
    "minWorkers": "workers",
    "batchSize": "max_batch_size",
    "maxBatchDelay": "max_batch_delay_ms",
    "responseTimeout": "deadline_s",
    "startupTimeout": "load_timeout_s",
    "jobQueueSize": "max_queue",
}
_SETTINGS_BY_PROPERTY = {
    "default_workers_per_model": "workers",
    "default_response_timeout": "deadline_s",
    "default_startup_timeout": "load_timeout_s",
    "job_queue_size": "max_queue",
}
# The dialect reads these from the variables that TorchServe itself has for them.
_HANDLER_PROPERTIES = (
    "decode_input_request",
    "service_envelope",
    "limit_max_image_pixels",
    "blacklist_env_vars",
)
_SEQUENCE_HEADERS = {
    f"ts_header_key_sequence_{part}": f"TS_REQUEST_SEQUENCE_{part.upper()}"
    for part in ("id", "start", "end")
}
MODEL_PROPERTIES = (
    *_SETTINGS_BY_PROPERTY, *_HANDLER_PROPERTIES, *_SEQUENCE_HEADERS,
    "max_request_size", "install_py_dep_per_model", "models", "load_models", "model_snapshot",
)  # fmt: skip
_IGNORED_MODEL_KEYS = (
    "deviceIds",
    "maxRetryTimeoutInSec",
    "maxSequenceJobQueueSize",
    "sequenceTimeoutMSec",
)
_MISSING_EXECUTION_MODELS = {
    "torchrun": "torchrun",
    "continuousBatching": "continuous batching",
}
_LOOPBACK = r"(localhost|127(\.\d+){3}|\[?::1\]?)"
_GUARDS = {
    "inference_address": rf"https:.*|unix:.*|http://{_LOOPBACK}(:\d+)?/?",
    "disable_token_authorization": "false",
}
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|.)")
_PROPERTY = re.compile(r"^[ \t]*([^#!=:\s][^=:\s]*)[ \t]*[=:]?[ \t]*(.*?)[ \t]*$", re.MULTILINE)


class Registration(NamedTuple):
    """What `stoker torchserve` says of a model, in place of any file beside it."""

    properties: Mapping[str, str]
    name: str | None
    handler: str | None
    settings: Mapping[str, tuple[str, str]]  # Over the archive's own.
    allowed_urls: Sequence[str]


@dataclass
class Config:
    is_torchserve: bool = False
    name: str = "model"
    version: str = "1.0"
    requirements: str | None = None
    has_sequences: bool = False
    settings: dict[str, tuple[str, str]] = field(default_factory=dict)
    environ: dict[str, str] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)
    guards: list[str] = field(default_factory=list)  # What kept strangers from TorchServe's port.

    def refuse_wider_access(self, host: str) -> None:
        if self.guards and not re.fullmatch(_LOOPBACK, host, re.IGNORECASE):
            raise StartError(
                f"config.properties has {' and '.join(self.guards)}, but Stoker would answer "
                f"anybody on {host}, with no TLS and no token. Set the host (STOKER_HOST) to "
                "127.0.0.1, or take that out of the file if something else guards the port."
            )


def read_config(
    folder: Path,
    manifest: dict[str, Any],
    mar: Path | None,
    environ: Mapping[str, str],
    asked: Registration | None = None,
) -> Config:
    model = manifest["model"]
    if not str(manifest.get("runtime", "python")).lower().startswith("python"):
        raise StartError(f"The manifest's runtime is {manifest['runtime']}. Stoker runs Python.")
    name, version = model.get("modelName") or "model", model.get("modelVersion") or "1.0"
    config = Config(True, str(name), str(version))

    if asked:
        path, properties, config.name = None, asked.properties, asked.name or config.name
    else:
        path = _find_properties(folder, mar, environ)
        properties = parse_properties(path.read_bytes()) if path else {}
        config.ignored += [key for key in properties if key not in MODEL_PROPERTIES]
    listed = {} if asked or not mar else _take_listed_name(config, properties, mar)
    _apply_properties(config, properties)
    # TorchServe never read a file in the model's own folder unasked, and nor did AWS's image.
    if path and (path.parent != folder or environ.get("TS_CONFIG_FILE")):
        config.guards = [
            f"{key}={properties[key]}"
            for key, pattern in _GUARDS.items()
            if re.fullmatch(pattern, properties.get(key, ""), re.IGNORECASE)
        ]
    _apply_model_keys(config, read_model_config(folder, manifest), model.get("configFile", ""))
    config.settings |= asked.settings if asked else listed

    def value_of(key: str) -> str | None:
        return environ.get(f"TS_{key.upper()}") or properties.get(key)

    # AWS's image left bodies undecoded, but never opened a .mar. TorchServe alone decoded them.
    config.environ["TS_DECODE_INPUT_REQUEST"] = "true" if mar else "false"
    config.environ |= {
        f"TS_{key.upper()}": v for key in _HANDLER_PROPERTIES if (v := value_of(key))
    }
    config.environ |= {name: v for key, name in _SEQUENCE_HEADERS.items() if (v := value_of(key))}
    if config.environ.get("TS_SERVICE_ENVELOPE", "").startswith("kserve"):
        config.settings["max_batch_size"] = "1", "the envelope"  # It reads only a batch's first.
    if (value_of("install_py_dep_per_model") or "true").lower() == "true":
        config.requirements = model.get("requirementsFile")
    return config


def parse_properties(data: bytes) -> dict[str, str]:
    """Java's format, as far as TorchServe's files use it: continued lines and escaped marks."""
    text = re.sub(r"\r\n?", "\n", data.decode(encoding_of(data), "replace"))
    text = re.sub(r"(?m)^[ \t]*[#!].*|\\\n[ \t]*", "", text)
    return {key: _ESCAPE.sub(_unescaped, value) for key, value in _PROPERTY.findall(text)}


def _unescaped(escape: re.Match[str]) -> str:
    """TorchServe saves a snapshot on one line, with each line break escaped."""
    if len(mark := escape[1]) > 1:
        return chr(int(mark[1:], 16))
    return {"n": "\n", "r": "\r", "t": "\t", "f": "\f"}.get(mark, mark)


def _find_properties(folder: Path, mar: Path | None, environ: Mapping[str, str]) -> Path | None:
    if named := environ.get("TS_CONFIG_FILE"):
        if not Path(named).is_file():
            raise StartError(f"TS_CONFIG_FILE is {named}, but there is no such file.")
        return Path(named)
    homes = [folder]
    if mar:
        homes.append(mar.parent)
        if re.fullmatch("model[-_]store", mar.parent.name):
            homes += [mar.parent.parent, mar.parent.parent / "config"]
    return next((path for home in homes if (path := home / "config.properties").is_file()), None)


def settings_from_properties(properties: Mapping[str, str]) -> dict[str, tuple[str, str]]:
    settings = {
        setting: (properties[key], f"{key} in config.properties")
        for key, setting in _SETTINGS_BY_PROPERTY.items()
        if key in properties and (setting, properties[key]) != ("workers", "0")
    }
    if "max_request_size" in properties:
        source = "max_request_size in config.properties"
        size_bytes = _number(properties["max_request_size"], source)
        settings["max_payload_mb"] = str(size_bytes / MB), source
    return settings


def settings_from_model_keys(keys: Mapping[str, Any], file: str) -> dict[str, tuple[str, str]]:
    _apply_model_keys(config := Config(), keys, file)
    return config.settings


def snapshot_in(properties: Mapping[str, str]) -> list[tuple[str, dict[str, Any]]]:
    """Each version in model_snapshot: its model's name, and its keys, which have a marName."""
    try:
        models = json.loads(properties.get("model_snapshot") or '{"models": {}}')["models"]
        return [
            (name, keys | {"marName": keys["marName"]})
            for name, versions in models.items()
            for keys in versions.values()
        ]
    except (ValueError, LookupError, AttributeError, TypeError, RecursionError):
        raise StartError(
            'model_snapshot, in config.properties, must be JSON such as {"models": {"NAME": '
            '{"1.0": {"marName": "FILE"}}}}. Each of its lines but the last ends in a backslash.'
        ) from None


def _take_listed_name(
    config: Config, properties: Mapping[str, str], mar: Path
) -> dict[str, tuple[str, str]]:
    """Returns the settings with which the archive is listed."""
    for name, keys in snapshot_in(properties):
        if Path(str(keys["marName"])).name == mar.name:
            config.name = name
            return settings_from_model_keys(keys, "model_snapshot")
    for entry in properties.get("load_models", "").split(","):
        alias, _, file = entry.strip().rpartition("=")
        if alias and Path(file).name == mar.name:
            config.name = alias
    return {}


def _apply_properties(config: Config, properties: Mapping[str, str]) -> None:
    config.settings |= settings_from_properties(properties)
    try:
        versions = json.loads(properties.get("models", "{}")).get(config.name, {})
        own = dict(versions.get(config.version, {}))
    except (ValueError, AttributeError, TypeError, RecursionError):
        raise StartError("models, in config.properties, is not JSON of the right shape.") from None
    _apply_model_keys(config, own, "config.properties")


def _apply_model_keys(config: Config, keys: Mapping[str, Any], file: str) -> None:
    def put(setting: str, value: Any, key: str) -> None:
        config.settings[setting] = str(value), f"{key} in {file}"

    _refuse_missing_execution_models(keys, file)
    for key, setting in _SETTINGS_BY_MODEL_KEY.items():
        if keys.get(key) or (key == "maxBatchDelay" and keys.get(key) == 0):
            put(setting, keys[key], key)
    if client_s := _number(keys.get("clientTimeoutInMills") or 0, "clientTimeoutInMills") / 1000:
        other = config.settings.get("deadline_s")
        if not other or client_s < _number(*other):
            put("deadline_s", client_s, "clientTimeoutInMills")
    if keys.get("sequenceBatching"):
        config.has_sequences = True
        if keys.get("maxNumSequence"):
            put("max_sessions", keys["maxNumSequence"], "maxNumSequence")
        if idle_ms := _number(keys.get("sequenceMaxIdleMSec") or 0, "sequenceMaxIdleMSec"):
            put("session_idle_s", idle_ms / 1000, "sequenceMaxIdleMSec")
    if keys.get("useJobTicket"):
        put("max_queue", 0, "useJobTicket")
    if str(keys.get("deviceType")).lower() == "cpu":
        put("device", "cpu", "deviceType")
    if keys.get("parallelType") == "custom" and keys.get("parallelLevel"):
        put("gpus_per_worker", keys["parallelLevel"], "parallelLevel")
    config.ignored += [key for key in _IGNORED_MODEL_KEYS if key in keys]
    if keys.get("maxWorkers") not in (None, keys.get("minWorkers")):
        config.ignored.append("maxWorkers")


def _refuse_missing_execution_models(keys: Mapping[str, Any], file: str) -> None:
    wanted = [f"{what} ({key})" for key, what in _MISSING_EXECUTION_MODELS.items() if keys.get(key)]
    if keys.get("parallelType") not in (None, "", "custom"):
        wanted.append(f"torchrun (parallelType: {keys['parallelType']})")
    if wanted:
        raise StartError(f"{file} asks for {' and '.join(wanted)}, which Stoker does not have.")


def _number(value: Any, source: str) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        raise StartError(f"{source} is {value!r}, but must be a number.") from None
