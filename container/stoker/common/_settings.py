"""Every setting, declared once. Flags, variables and the manual's tables all come from here."""

import difflib
import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from stoker.common._errors import StartError
from stoker.common._platforms import settings_from_platform, without_service_links

_T = TypeVar("_T")
_PREFIX = "STOKER_"
_KEY = "STOKER_API_KEY"
# What other servers take to mean "choose for me".
_MEANS_UNSET = {
    "TS_DEFAULT_WORKERS_PER_MODEL": "0",
    "MMS_DEFAULT_WORKERS_PER_MODEL": "0",
    "SAGEMAKER_MODEL_SERVER_WORKERS": "0",
    "MMS_DEFAULT_RESPONSE_TIMEOUT_SECONDS": "-1",
}
MAX_BATCH_SIZE = 1024


@dataclass(frozen=True)
class Kind:
    """The values that a setting takes. `parse` raises ValueError for any other."""

    description: str
    parse: Callable[[str], Any]
    words: tuple[str, ...] = ()


def _number(convert: Callable[[str], float], description: str, low: float, high: float) -> Kind:
    def parse(text: str) -> float:
        value = convert(text)
        if not low <= value <= high:
            raise ValueError(text)
        return value

    return Kind(description, parse)


def _whole(low: int, high: float = math.inf) -> Kind:
    span = f"{low} or more" if high == math.inf else f"{low} to {high}"
    return _number(int, f"a whole number, {span}", low, high)


def _one_of(*words: str) -> Kind:
    return Kind(" or ".join(words), lambda text: words[words.index(text.lower())], words)


def _or_word(kind: Kind, word: str) -> Kind:
    """A number, or a word that is stored as None."""
    return Kind(
        f"{kind.description}, or {word}",
        lambda text: None if text.lower() == word else kind.parse(text),
        (word,),
    )


def _parse_switch(text: str) -> bool:
    return bool(("false", "true", "0", "1", "off", "on").index(text.lower()) % 2)


def _parse_key(text: str) -> str:
    if not re.fullmatch("[!-~]+", text):  # Not a ValueError, for which the text is quoted.
        raise StartError("The api_key must be printable ASCII, with no spaces.")
    return text


SWITCH = Kind("true or false", _parse_switch, ("true", "false"))
_TEXT = Kind("text", str)
_POSITIVE = _number(float, "a number above 0", 1e-6, 1e9)
_NOT_NEGATIVE = _number(float, "a number, 0 or more", 0, 1e15)


@dataclass(frozen=True)
class Declaration:
    help: str
    kind: Kind
    # Other servers' variables, strongest first, each with the factor that converts its unit.
    inherits: Mapping[str, float]
    in_batch: Any


def _setting(
    default: _T,
    kind: Kind,
    help: str,
    *,
    inherits: Mapping[str, float] | None = None,
    in_batch: _T | None = None,
) -> _T:
    declaration = Declaration(help, kind, inherits or {}, in_batch)
    return field(default=default, metadata={"declaration": declaration})


@dataclass(frozen=True)
class ServerSettings:
    host: str = _setting("127.0.0.1", _TEXT, "The address to listen on.")
    port: int = _setting(
        8080,
        _whole(0, 65535),
        "The port to listen on. 0 takes a free one, which the `server_started` event gives.",
        inherits={"SAGEMAKER_BIND_TO_PORT": 1, "AIP_HTTP_PORT": 1},
    )
    api_key: str | None = _setting(
        None,
        _or_word(Kind("text", _parse_key), "off"),
        "If set, every route but the health checks needs `Authorization: Bearer KEY`. Prefer the "
        "variable, since `ps` shows a flag.",
    )
    grpc_port: int | None = _setting(
        None,
        _or_word(_whole(0, 65535), "off"),
        "The port for gRPC, which needs the extra `grpc`. 0 takes a free one, which the "
        "`grpc_started` event gives.",
    )
    grpc_host: str | None = _setting(
        None, _or_word(_TEXT, "auto"), "The address to listen on for gRPC. `auto` is `host`."
    )
    grpc_management_port: int | None = _setting(
        None,
        _or_word(_whole(0, 65535), "off"),
        "A second gRPC port, which only tells callers of TorchServe's management service that "
        "there is none.",
    )
    multi_model: bool = _setting(
        False,
        SWITCH,
        "MODEL is a store of models, which are loaded and unloaded on request.",
        inherits={"SAGEMAKER_MULTI_MODEL": 1},
    )
    reload: bool = _setting(
        False, SWITCH, "Serve edits to the model's code, without a restart. For development."
    )
    drain_s: float = _setting(
        24.0, _NOT_NEGATIVE, "Time that accepted requests get to finish after SIGTERM."
    )
    stall_s: float = _setting(
        10.0,
        _POSITIVE,
        "Time that a caller may go silent in mid-request, or stop reading its reply.",
    )
    max_connection_s: float | None = _setting(
        None,
        _or_word(_POSITIVE, "off"),
        "The age after which a connection's next reply is its last, so that a balancer that "
        "shares out connections can move its caller to another server.",
    )
    max_payload_mb: float = _setting(
        32.0,
        _NOT_NEGATIVE,
        "The largest request body. 0 means no limit.",
        inherits={
            "MMS_MAX_REQUEST_SIZE": 2**-20,
            "SAGEMAKER_MAX_PAYLOAD_IN_MB": 1,
            "TS_MAX_REQUEST_SIZE": 2**-20,
        },
        in_batch=100.0,
    )
    max_queue_mb: float = _setting(
        1024.0,
        _POSITIVE,
        "Request bodies that may be held at once, from upload to answer, or a quarter of the free "
        "memory if that is less. Replies that wait for their readers may take as much again.",
    )
    log_format: str = _setting(
        "auto",
        _one_of("auto", "json", "text"),
        "`auto` is `text` on a terminal and `json` elsewhere.",
    )
    metrics_interval_s: float | None = _setting(
        60.0,
        _or_word(_POSITIVE, "off"),
        "How often a JSON log gets the metrics, in CloudWatch's embedded metric format.",
    )
    endpoint_name: str = _setting(
        "unnamed", _TEXT, "The `endpoint` dimension of those metrics. `stoker deploy` sets it."
    )


@dataclass(frozen=True)
class ModelSettings:
    workers: int | None = _setting(
        None,
        _or_word(_whole(1, 256), "auto"),
        "Worker processes. `auto` is one per GPU, or 1 without a GPU. Cores are shared out "
        "among them.",
        inherits={
            "SAGEMAKER_TS_MIN_WORKERS": 1,
            "TS_DEFAULT_WORKERS_PER_MODEL": 1,
            "MMS_DEFAULT_WORKERS_PER_MODEL": 1,
            "SAGEMAKER_MODEL_SERVER_WORKERS": 1,
        },
    )
    device: str = _setting(
        "auto",
        _one_of("auto", "cuda", "cpu"),
        "Where the model runs. `auto` is `cuda` if NVML or `/dev/nvidia*` shows a GPU.",
    )
    gpus_per_worker: int | None = _setting(
        1, _or_word(_whole(1), "all"), "GPUs that each worker sees, for models that span several."
    )
    spare_workers: int = _setting(
        0, _whole(0, 256), "Fully loaded workers that take over at once when one is replaced."
    )
    standby: str = _setting(
        "auto",
        _one_of("auto", "on", "off"),
        "Whether each GPU has a process that has opened it but holds no weights, to shorten a "
        "replacement. `auto` is on where memory is ample and there is no spare.",
    )
    deadline_s: float = _setting(
        58.0,
        _POSITIVE,
        "Time that a request has before its 504. A caller shortens it with `deadline_ms=N` among "
        "its custom attributes, which always counts from arrival.",
        inherits={
            "SAGEMAKER_TS_RESPONSE_TIMEOUT": 1,
            "TS_DEFAULT_RESPONSE_TIMEOUT": 1,
            "MMS_DEFAULT_RESPONSE_TIMEOUT_SECONDS": 1,
            "SAGEMAKER_MODEL_SERVER_TIMEOUT_SECONDS": 1,
            "MMS_DEFAULT_RESPONSE_TIMEOUT": 60,
            "SAGEMAKER_MODEL_SERVER_TIMEOUT": 1,
        },
        in_batch=590.0,
    )
    deadline_from: str = _setting(
        "arrival",
        _one_of("arrival", "start"),
        "When `deadline_s` begins to run. With `start`, a request may first wait for up to an "
        "hour. That is the default when `deadline_s` comes from another server's timeout.",
    )
    on_cancel: str = _setting(
        "interrupt",
        _one_of("interrupt", "keep", "replace", "finish"),
        "What happens to work that nobody is waiting for. `interrupt` lets it run on briefly, and "
        "then stops it and replaces the worker; `keep` stops it at once and keeps the worker; "
        "`replace` stops it at once and replaces the worker; `finish` first lets it run for "
        "`deadline_s`.",
    )
    load_timeout_s: float = _setting(
        900.0,
        _POSITIVE,
        "The longest that loading the model, or warming a worker up, may take.",
        inherits={"TS_DEFAULT_STARTUP_TIMEOUT": 1, "SAGEMAKER_STARTUP_TIMEOUT": 1},
    )
    exit_after_s: float = _setting(
        120.0, _POSITIVE, "Time in the `dead` state after which the server exits with status 1."
    )
    health_interval_s: float = _setting(
        5.0, _POSITIVE, "How often an idle worker probes its device and runs `health_fn`."
    )
    health_timeout_s: float = _setting(
        10.0,
        _POSITIVE,
        "Time that a health check or a cleanup may take, on top of the time that the worker "
        "took to start, before the worker is killed.",
    )
    preload: str = _setting(
        "auto",
        _one_of("auto", "weights", "imports", "off"),
        "How much is loaded before workers are forked: as much as is safe, no more than "
        "`preload_fn`, no more than the handler's import, or torch alone.",
    )
    max_queue: int = _setting(
        256,
        _whole(0),
        "Requests that may wait for a worker.",
        inherits={"TS_JOB_QUEUE_SIZE": 1, "MMS_JOB_QUEUE_SIZE": 1},
    )
    overload: str = _setting(
        "refuse",
        _one_of("refuse", "queue"),
        "Whether requests are refused once the queue is too slow for their deadline, or wait.",
        in_batch="queue",
    )
    cleanup_peak_mb: float = _setting(
        256.0,
        _NOT_NEGATIVE,
        "A request that peaks this far above the worker's resting memory is followed by a cleanup.",
    )
    recycle_peak_mb: float | None = _setting(
        None,
        _or_word(_POSITIVE, "off"),
        "A request that peaks this far above the worker's baseline is followed by a fresh worker.",
    )
    max_growth_mb: float | None = _setting(
        None,
        _or_word(_POSITIVE, "auto"),
        "Live growth, on the host or the GPU, at which a worker is recycled. `auto` is half "
        "of the headroom.",
    )
    max_requests: int | None = _setting(
        None, _or_word(_whole(1), "off"), "Requests after which a worker is recycled."
    )
    threads: int | None = _setting(
        None,
        _or_word(_whole(1, 1024), "auto"),
        "torch's threads in each worker. `auto` is `OMP_NUM_THREADS`, or else the worker's share "
        "of the cores.",
    )
    max_batch_size: int | None = _setting(
        None,
        _or_word(_whole(1, MAX_BATCH_SIZE), "auto"),
        "The most requests in one call of a handler that takes batches. `auto` is 32 with a "
        "`batch_predict_fn`, else 1.",
        inherits={"SAGEMAKER_TS_BATCH_SIZE": 1},
    )
    max_batch_delay_ms: float = _setting(
        0.0,
        _NOT_NEGATIVE,
        "How long a request may wait in the queue for its batch to fill. At 0, a free worker "
        "takes whatever is waiting, though latecomers may still join it.",
        inherits={"SAGEMAKER_TS_MAX_BATCH_DELAY": 1},
    )
    max_concurrency: int | None = _setting(
        None,
        _or_word(_whole(1, MAX_BATCH_SIZE), "auto"),
        "Requests that one worker runs at once: as tasks for an async handler, and otherwise on "
        "threads. `auto` is 32 for an async handler, else 1.",
    )
    session_idle_s: float = _setting(900.0, _POSITIVE, "Time after which an unused session ends.")
    max_sessions: int = _setting(1024, _whole(0), "Sessions that may be open at once.")
    max_sessions_mb: float | None = _setting(
        None,
        _or_word(_POSITIVE, "auto"),
        "The disk that sessions may take. `auto` is half of what is free at the start.",
    )
    kv_cache_tokens: int = _setting(
        8192,
        _whole(256, 2**24),
        "For a language model with no script: the tokens that a worker's chats hold together, "
        "and so the most that one chat may have.",
    )
    main_module: str | None = _setting(
        None,
        _or_word(_TEXT, "auto"),
        "The model's module that stands for `__main__` when a file is unpickled, such as `train`. "
        "`auto` looks in the handler and the modules that it imports.",
    )
    dialect: str = _setting(
        "auto",
        _one_of("auto", "pytorch", "huggingface", "torchserve", "endpoints"),
        "Whose conventions the handler follows: one of AWS's two toolkits, TorchServe, or Hugging "
        "Face Inference Endpoints. `auto` tells from the model's files and variables.",
    )


@dataclass(frozen=True)
class Settings(ModelSettings, ServerSettings):
    """Those of a server and of its one model."""


DECLARATIONS: dict[str, Declaration] = {
    setting.name: setting.metadata["declaration"] for setting in fields(Settings)
}


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable_of(name: str) -> str:
    return _PREFIX + name.upper()


def describe_default(name: str) -> str:
    def spell(value: Any) -> str:
        return f"{value:g}" if isinstance(value, float) else str(value).lower()

    declaration, default = DECLARATIONS[name], getattr(Settings, name)
    text = declaration.kind.words[0] if default is None else spell(default)
    return f"{text}; {spell(declaration.in_batch)} in batch" if declaration.in_batch else text


def is_batch_transform(environ: Mapping[str, str]) -> bool:
    return environ.get("SAGEMAKER_BATCH", "").lower() == "true"


def resolve(
    flags: Mapping[str, str],
    environ: Mapping[str, str],
    archive: Mapping[str, tuple[str, str]] | None = None,
) -> Settings:
    """Settings from their sources. `archive` maps a name to its text and where that was read."""
    environ = without_service_links(environ)
    values, from_host = {}, settings_from_platform(environ)
    for name, declaration in DECLARATIONS.items():
        variable = variable_of(name)
        archived_text, archive_file = (archive or {}).get(name, ("", ""))
        sources: list[tuple[str | None, str, float]] = [
            (flags.get(name), flag_of(name), 1.0),
            (environ.get(variable), variable, 1.0),
            (archived_text, archive_file, 1.0),
            *((environ.get(other), other, scale) for other, scale in declaration.inherits.items()),
            (*from_host.get(name, (None, "")), 1.0),
        ]
        for text, source, scale in sources:
            if text and text.strip() not in ("", _MEANS_UNSET.get(source)):
                value = _parse(declaration.kind, text.strip(), source)
                values[name] = value if scale == 1 else value * scale
                if name == "deadline_s" and _is_a_limit_on_the_run(source):
                    values["deadline_from"] = "start"
                break
        else:
            if declaration.in_batch and is_batch_transform(environ):
                values[name] = declaration.in_batch
    if "api_key" not in values and (flags.get("api_key"), environ.get(_KEY)) != (None, None):
        # A secret that failed to arrive must not leave the server open.
        raise StartError(f"The api_key is empty. Give a key, or set {_KEY}=off.")
    _refuse_misspelt(environ)
    return Settings(**values)


def variables_for(settings: Mapping[str, object], environ: Mapping[str, str]) -> dict[str, str]:
    """Variables that give these settings, except where `environ` already has its own say."""
    return {
        variable_of(name): str(value)
        for name, value in settings.items()
        if not any(map(environ.get, (variable_of(name), *DECLARATIONS[name].inherits)))
    }


def _is_a_limit_on_the_run(source: str) -> bool:
    """TorchServe and Multi Model Server timed a request from when a worker took it."""
    return source in DECLARATIONS["deadline_s"].inherits or "response" in source


def _parse(kind: Kind, text: str, source: str) -> Any:
    try:
        return kind.parse(text)
    except ValueError:
        nearest = _nearest(text.lower(), kind.words, cutoff=0.5)
        hint = f" Did you mean {nearest}?" if nearest else ""
        raise StartError(f"{source} is {text!r}, but must be {kind.description}.{hint}") from None


def _refuse_misspelt(environ: Mapping[str, str]) -> None:
    """A name far from any setting may be somebody else's, and draws only a warning."""
    for variable in unknown_variables(environ):
        if nearest := nearest_variable(variable, cutoff=0.7):
            raise StartError(f"{variable} is not a setting. Did you mean {nearest}?")


def unknown_variables(environ: Mapping[str, str]) -> list[str]:
    known = set(map(variable_of, DECLARATIONS))
    return sorted(
        name
        for name in without_service_links(environ)
        if name.startswith(_PREFIX) and name not in known
    )


def nearest_variable(variable: str, cutoff: float = 0) -> str | None:
    nearest = _nearest(variable.removeprefix(_PREFIX).lower(), DECLARATIONS, cutoff)
    return nearest and variable_of(nearest)


def _nearest(word: str, candidates: Iterable[str], cutoff: float) -> str | None:
    return next(iter(difflib.get_close_matches(word, list(candidates), 1, cutoff)), None)
