"""The server's config.properties, with the flags and variables that override it."""

import re
from collections.abc import Mapping, MutableMapping
from pathlib import Path

from stoker.common import StartError
from stoker.model import MODEL_PROPERTIES, parse_properties

# TorchServe's, where they are not Stoker's.
_DEFAULTS = {
    "grpc_inference_address": "127.0.0.1",
    "enable_metrics_api": "true",
    "default_response_timeout": "120",
    "default_startup_timeout": "120",
    "job_queue_size": "100",
    "max_request_size": "6553500",
    "decode_input_request": "true",
    "install_py_dep_per_model": "false",
    "token_expiration_min": "60",
}
_TLS_FILES = ("keystore", "private_key_file", "certificate_file")
_READ = {
    *_DEFAULTS, *MODEL_PROPERTIES, *_TLS_FILES,
    "inference_address", "management_address", "metrics_address",
    "grpc_inference_port", "grpc_management_port", "enable_grpc_ssl",
    "model_store", "allowed_urls", "use_env_allowed_urls", "number_of_gpu", "metrics_mode",
    "cors_allowed_origin", "cors_allowed_methods", "cors_allowed_headers",
    "disable_token_authorization", "enable_model_api", "enable_envvars_config",
}  # fmt: skip


class Properties(dict[str, str]):
    def is_on(self, key: str) -> bool:
        return self.get(key, "").lower() == "true"

    def number(self, key: str) -> float:
        if not re.fullmatch(r"\d+(\.\d+)?", self[key]):
            raise StartError(f"{key} is {self[key]!r}, but must be a number.")
        return float(self[key])


def read_properties(
    named: str | None, flags: Mapping[str, str], environ: MutableMapping[str, str]
) -> tuple[Properties, list[str]]:
    """And the names of whatever has no effect.

    The variables that stand for properties are taken out of `environ`, since other parts of
    Stoker would read them whether or not TorchServe did.
    """
    path = environ.pop("TS_CONFIG_FILE", None) or named
    properties = Properties(_read_file(path, environ) | dict(flags))
    ignored = [key for key in properties if key not in _READ]
    takes_variables = properties.is_on("enable_envvars_config")
    takes_urls = properties.is_on("use_env_allowed_urls")
    for key in sorted(_READ):
        if not (text := environ.pop(variable := f"TS_{key.upper()}", "").strip()):
            continue
        if key == "allowed_urls" and not (takes_variables and takes_urls):
            ignored.append(f"{variable} (see enable_envvars_config and use_env_allowed_urls)")
        elif takes_variables or (key == "service_envelope" and "PROTOCOL_VERSION" in environ):
            properties[key] = text  # KServe sets those two.
        else:
            ignored.append(f"{variable} (see enable_envvars_config)")
    properties = Properties(_DEFAULTS | {key: text for key, text in properties.items() if text})
    _refuse_tls(properties)
    for key, text in properties.items():
        if key.startswith("cors_") and not (text.isascii() and text.isprintable()):
            raise StartError(f"{key} goes into a header, so it must be printable ASCII.")
    return properties, ignored


def _read_file(path: str | None, environ: Mapping[str, str]) -> dict[str, str]:
    def variable(match: re.Match[str]) -> str:
        if match[1] not in environ:
            raise StartError(f"config.properties has {match[0]}, but that variable is not set.")
        return environ[match[1]]

    if not (path or Path("config.properties").is_file()):
        return {}
    try:
        properties = parse_properties(Path(path or "config.properties").read_bytes())
    except OSError as error:
        raise StartError(f"The config file, {error.filename}: {error.strerror}.") from None
    return {key: re.sub(r"\$\$(\w+)\$\$", variable, text) for key, text in properties.items()}


def _refuse_tls(properties: Properties) -> None:
    asking = [
        key
        for key, text in properties.items()
        if key in _TLS_FILES
        or (key.endswith("_address") and text.lower().startswith("https:"))
        or (key == "enable_grpc_ssl" and properties.is_on(key))
    ]
    if asking:
        raise StartError(
            f"Stoker has no TLS, which is asked for by {', '.join(asking)}. Put a proxy with TLS "
            "in front of it, and then take that out of config.properties, or make it http://."
        )
