"""The ports to open and the models to load."""

import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urlsplit

from stoker.common import Settings, StartError
from stoker.model import settings_from_properties
from stoker.torchserve._orders import Order, startup_orders
from stoker.torchserve._properties import Properties

_KSERVES_MOUNT = "/mnt/models"
_KSERVES_GRPC_PORT = 8081
_USUAL_PORTS = {"management": 8081, "metrics": 8082}


@dataclass
class Port:
    host: str  # Or a Unix socket's path, if there is no number.
    number: int | None
    roles: set[str]  # Of `inference`, `management` and `metrics`.
    # KServe's probe is only a connection, so this port listens once the models are ready.
    is_kserves: bool = False
    listener: socket.socket = field(init=False)


@dataclass
class Plan:
    properties: Properties
    store: Path
    orders: list[Order]
    ports: list[Port]
    allowed_urls: list[str]
    settings: dict[str, tuple[str, str]]  # For every model: each one's text, and its source.
    folder: Path  # For what must outlive a front.
    trusted_url: str | None  # The platform's copy of the model.

    @property
    def has_tokens(self) -> bool:
        return not self.properties.is_on("disable_token_authorization")


def make_plan(
    properties: Properties, settings: Settings, environ: Mapping[str, str], folder: Path
) -> Plan:
    if "model_store" not in properties:
        raise StartError("Give --model-store, or model_store in config.properties.")
    if not (store := Path(properties["model_store"]).resolve()).is_dir():
        raise StartError(f"--model-store directory not found: {properties['model_store']}")
    is_on_kserve = properties.get("service_envelope", "").startswith("kserve") and (
        "PROTOCOL_VERSION" in environ or store.is_relative_to(_KSERVES_MOUNT)
    )
    orders, trusted_url = startup_orders(properties, store), None
    if not orders and (trusted_url := environ.get("AIP_STORAGE_URI") or None):
        orders = [Order(url=trusted_url, name="model", is_at_startup=True)]
    ports = _ports(properties, settings, environ, is_on_kserve)
    for_models = settings_from_properties(properties) | _grpc_settings(properties, ports)
    for_models |= {"overload": ("queue", ""), "max_batch_delay_ms": ("100", "")}
    if "number_of_gpu" in properties and not properties.number("number_of_gpu"):
        for_models["device"] = "cpu", "number_of_gpu"
    patterns = _patterns(properties.get("allowed_urls", ""))
    plan = Plan(properties, store, orders, ports, patterns, for_models, folder, trusted_url)
    if is_on_kserve and plan.has_tokens:
        raise StartError(
            "Tokens are on, as in TorchServe 0.12, but KServe's callers send none. Add "
            "--disable-token-auth to the args of the InferenceService or of the runtime."
        )
    return plan


def _ports(
    properties: Properties, settings: Settings, environ: Mapping[str, str], is_on_kserve: bool
) -> list[Port]:
    """Roles share a port only where the user gave them one address."""
    wanted = []
    if is_on_kserve or "AIP_HTTP_PORT" in environ:  # They call there, whatever the file says.
        host = environ.get("STOKER_HOST") or "0.0.0.0"
        wanted.append(Port(host, settings.port, {"inference"}, is_on_kserve))
    if "inference_address" in properties:
        own = _port("inference", properties)
        if not (wanted and own.number and own.number == settings.port):
            wanted.append(own)
    elif not wanted:
        wanted.append(Port(settings.host, settings.port, {"inference"}))
    for role in ("management", "metrics")[: 1 + properties.is_on("enable_metrics_api")]:
        if f"{role}_address" not in properties:
            wanted.append(Port("127.0.0.1", _USUAL_PORTS[role], {role}))
            continue
        port = _port(role, properties)
        address = port.host, port.number
        if twins := [
            each for each in wanted if (each.host, each.number) == address != (port.host, 0)
        ]:
            twins[0].roles.add(role)
        else:
            wanted.append(port)
    return wanted


def _port(role: str, properties: Properties) -> Port:
    text = properties[key := f"{role}_address"]
    if text.startswith("unix:"):
        return Port(text.removeprefix("unix:"), None, {role})
    try:
        url = urlsplit(text if "://" in text else f"http://{text}")
        if url.scheme != "http" or not url.hostname or url.port is None:
            raise ValueError(text)
    except ValueError:
        raise StartError(f"{key} is {text!r}, but must be http://HOST:PORT or unix:PATH.") from None
    return Port(url.hostname, url.port, {role})


def _grpc_settings(properties: Properties, ports: list[Port]) -> dict[str, tuple[str, str]]:
    if not find_spec("grpc"):
        return {}
    keys = {
        "grpc_host": ("grpc_inference_address", ""),
        "grpc_port": ("grpc_inference_port", "7070"),
        "grpc_management_port": ("grpc_management_port", "7071"),
    }
    settings = {name: (properties.get(key, usual), key) for name, (key, usual) in keys.items()}
    if ports[0].is_kserves and all(port.number != _KSERVES_GRPC_PORT for port in ports):
        settings["grpc_host"] = ports[0].host, "KServe"
        settings["grpc_port"] = str(_KSERVES_GRPC_PORT), "KServe"
    return settings


def _patterns(text: str) -> list[str]:
    patterns = [pattern.strip() for pattern in text.split(",") if pattern.strip()]
    for pattern in patterns:
        try:
            re.compile(pattern)
        except re.error as error:
            raise StartError(f"{pattern!r}, in allowed_urls, is no pattern: {error}.") from None
    return patterns
