"""Settings and variables that are legal, but probably do not do what was meant."""

from collections.abc import Iterator, Mapping

from stoker.common._platforms import is_on_runpod
from stoker.common._settings import (
    DECLARATIONS,
    Settings,
    is_batch_transform,
    nearest_variable,
    unknown_variables,
)

_HOST_LIMIT_S = 60
_OTHER_SERVERS = ("TS_", "MMS_", "SAGEMAKER_TS_", "SAGEMAKER_MODEL_SERVER_", "HF_OPTIMUM_")
_OTHER_SERVERS_BY_NAME = (
    "SAGEMAKER_HANDLER",
    "MODEL_SERVER_HOME",
    "LOG_LOCATION",
    "METRICS_LOCATION",
)
# Read by the dialects, or by TorchServe's own modules when a handler imports them.
_READ_ELSEWHERE = (
    "MMS_BLACKLIST_ENV_VARS",
    "TS_BENCHMARK",
    "TS_BLACKLIST_ENV_VARS",
    "TS_CONFIG_FILE",
    "TS_DECODE_INPUT_REQUEST",
    "TS_INSTALL_PY_DEP_PER_MODEL",
    "TS_IPEX_ENABLE",
    "TS_IPEX_GPU_ENABLE",
    "TS_LIMIT_MAX_IMAGE_PIXELS",
    "TS_REQUEST_SEQUENCE_END",
    "TS_REQUEST_SEQUENCE_ID",
    "TS_REQUEST_SEQUENCE_START",
    "TS_SERVICE_ENVELOPE",
)
# By the end of a variable's name.
_INSTEAD = {
    "_NUMBER_OF_GPU": "CUDA_VISIBLE_DEVICES chooses the GPUs.",
    "_MAX_RESPONSE_SIZE": "Replies have no limit.",
    "_MAX_REQUEST_SIZE": "Set STOKER_MAX_PAYLOAD_MB.",
    "_MAX_WORKERS": "Set STOKER_WORKERS.",
    "_ADDRESS": "Set STOKER_HOST and STOKER_PORT.",
    "_HANDLER": "SAGEMAKER_PROGRAM or a manifest names the handler.",
}


def warnings_about(
    settings: Settings, environ: Mapping[str, str], *, suits_hugging_face: bool = False
) -> list[str]:
    """`suits_hugging_face` is whether the model's files may have been made for that image."""
    return list(_doubts(settings, environ, suits_hugging_face))


def _doubts(
    settings: Settings, environ: Mapping[str, str], suits_hugging_face: bool
) -> Iterator[str]:
    for variable in unknown_variables(environ):
        nearest = nearest_variable(variable)
        yield f"{variable} is not a setting and is ignored. The nearest is {nearest}."
    for variable in _ignored_variables(environ):
        instead = [text for end, text in _INSTEAD.items() if variable.endswith(end)]
        yield " ".join([f"{variable} is another server's variable, and has no effect.", *instead])
    has_signs = suits_hugging_face or any(map(environ.get, ("HF_TASK", "HF_MODEL_ID")))
    is_hugging_face = settings.dialect == "huggingface" or (
        settings.dialect == "auto" and has_signs
    )
    timeout = environ.get("SAGEMAKER_MODEL_SERVER_TIMEOUT", "").strip()
    if is_hugging_face and timeout == f"{settings.deadline_s:g}":
        yield (
            f"SAGEMAKER_MODEL_SERVER_TIMEOUT is read as {timeout} seconds, but AWS's Hugging Face "
            "image read it as minutes. Set STOKER_DEADLINE_S instead."
        )
    # RunPod's guide says that PORT_HEALTH defaults to PORT, and its API's schema says 80.
    health_port = environ.get("PORT_HEALTH") or ("80" if environ.get("RUNPOD_ENDPOINT_ID") else "")
    if is_on_runpod(environ) and health_port not in ("", str(settings.port)):
        yield (
            f"RunPod may ping port {health_port}, but Stoker listens only on {settings.port}. Set "
            "both PORT and PORT_HEALTH to that."
        )
    # Queueing is what marks an asynchronous endpoint: the host gives no sign of its own.
    is_real_time = settings.overload == "refuse" and not is_batch_transform(environ)
    if settings.deadline_s >= _HOST_LIMIT_S and is_real_time:
        yield (
            f"deadline_s is {settings.deadline_s:g}, but a real-time endpoint gives up after "
            f"{_HOST_LIMIT_S} s while the work runs on. Only asynchronous endpoints wait longer."
        )


def _ignored_variables(environ: Mapping[str, str]) -> list[str]:
    read = {name for each in DECLARATIONS.values() for name in each.inherits}.union(_READ_ELSEWHERE)
    return sorted(
        name
        for name in environ.keys() - read
        if environ[name] and (name.startswith(_OTHER_SERVERS) or name in _OTHER_SERVERS_BY_NAME)
    )
