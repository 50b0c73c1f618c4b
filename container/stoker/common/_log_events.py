"""Every log event, declared once. The table in docs/reference/log-events.md comes from here."""

from enum import StrEnum
from typing import Literal, Self

Level = Literal["debug", "info", "warning", "error"]

# A request that takes this many times the usual is slow. What makes it so is then most of its time.
FAR_SLOWER = 3

_WORKER = "worker pid memory"
_STACK = "where stack"
_EXIT = "exit_status signal oom_killed wanted_mb"
_REQUEST = (
    "request_id status total_ms queue_ms stages_ms request_bytes reply_bytes batch_size worker pid"
)
_FAILURE = f"{_REQUEST} code memory {_STACK}"
_DETAILS = f"stage traceback {_EXIT} diagnosis ran_out_on request_mb growth_mb allocator"
_GROWTH = "requests growth_mb growth_per_request_mb limit_mb outside_torch_mb resources"


class LogEvent(StrEnum):
    """Its name, its levels with the usual one first, its fields, and what it means."""

    levels: list[str]
    fields: list[str]  # Any event may also have a `message`, a `hint` and its model's names.
    meaning: str

    def __new__(cls, name: str, levels: str, fields: str, meaning: str) -> Self:
        event = str.__new__(cls, name)
        event._value_, event.meaning = name, meaning
        event.levels, event.fields = levels.split(), fields.split()
        return event

    # fmt: off
    REQUEST = ("request", "info",
        f"{_REQUEST} peak_mb gpu_peak_mb growth_mb longest_wait_ms {_STACK} where_ms",
        "The handler answered. The peaks are what its batch took, on the host and the GPU. "
        "`growth_mb` is what earlier requests had left in its worker, if that is 1 or more. "
        "A stream has `longest_wait_ms`: the most that the handler took over one chunk. A request "
        "that was far slower than usual has `where`: the line that took longest, about `where_ms`.")
    REQUEST_FAILED = ("request_failed", "warning error", f"{_FAILURE} {_DETAILS}",
        "The caller got an error. The level is `error` for a 5xx.")
    REQUEST_CANCELLED = ("request_cancelled", "warning", _FAILURE, "The caller left.")
    BATCH_SPLIT = ("batch_split", "warning", f"batch_size {_WORKER}",
        "A batch raised or crashed, and is being tried again in parts.")
    LATE_ERROR = ("late_error", "warning", f"request_id {_WORKER} {_DETAILS}",
        "The handler raised after its request had ended.")
    SESSIONS_LOST = ("sessions_lost", "warning", "count",
        "Sessions are gone, and their next calls get `session_lost`.")
    SESSION_NOT_SAVED = ("session_not_saved", "warning", "worker",
        "A session could not be written, so it will not outlive its worker.")
    HANDLER_OUTPUT = ("handler_output", "info debug warning error",
        "stream logger fields request_id worker",
        "The handler printed or logged something. `fields` holds a log call's `extra`, or a "
        "line of JSON.")
    CUDA_COMPAT_USED = ("cuda_compat_used", "info", "driver compat",
        "The image's entry point found an older driver, and uses cuda-compat.")
    SERVER_STARTED = ("server_started", "info", "url model version management_url metrics_url",
        "The port is open.")
    TOKENS_ISSUED = ("tokens_issued", "info", "", "`stoker torchserve` has written its key file.")
    SETTING_DOUBTFUL = ("setting_doubtful", "warning", "", "A setting is probably a mistake.")
    MODEL_DOWNLOADING = ("model_downloading", "info", "source done_mb total_mb",
        "The model is being fetched.")
    MODEL_UNPACKED = ("model_unpacked", "info", "archive unpack_ms", "An archive is unpacked.")
    MODEL_LOADED = ("model_loaded", "info", "url load_ms", "A model of the store can serve.")
    MODEL_UNLOADED = ("model_unloaded", "info error", "reason",
        "Its memory is free. The `reason` is `asked`, `evicted`, `load_failed`, `dead` or "
        "`shutdown`.")
    CONFIG_IGNORED = ("config_ignored", "warning", "", "Some TorchServe settings have no effect.")
    REQUIREMENTS_INSTALLING = ("requirements_installing", "info", "path", "pip has started.")
    IMAGE_OUTDATED = ("image_outdated", "warning", "",
        "The image was built for other requirements, so pip has to run.")
    RELOADED = ("reloaded", "info", "load_ms", "With `reload`, an edit is being served.")
    RELOAD_FAILED = ("reload_failed", "error", "", "With `reload`, an edit could not be loaded.")
    PIP_OUTPUT = ("pip_output", "info", "", "pip printed a line.")
    REQUIREMENTS_INSTALLED = ("requirements_installed", "info", "packages install_ms",
        "pip has finished.")
    REQUIREMENTS_IGNORED = ("requirements_ignored", "warning", "",
        "A `requirements.txt` is in a place from which it is not installed.")
    TORCH_REPLACED = ("torch_replaced", "warning", "", "The requirements brought their own torch.")
    PRELOADED = ("preloaded", "info", "stage reason cause dialect load_ms",
        "The template is ready to fork workers. `reason` says why it loaded no more.")
    WORKER_READY = ("worker_ready", "info", f"start_ms steps_ms {_WORKER}",
        "A worker can take requests.")
    STANDBY_READY = ("standby_ready", "info", "start_ms worker pid", "A standby is ready.")
    STANDBY_DROPPED = ("standby_dropped", "info warning", "worker pid",
        "A standby was given up. It is a warning if it failed.")
    START_FAILED = ("start_failed", "error",
        f"cause ran_out_on traceback {_STACK} {_EXIT} {_WORKER}",
        "The server, the template or a worker could not start.")
    HEALTH_CHANGED = ("health_changed", "info error", "state previous",
        "The state changed, other than between `serving` and `recovering`.")
    WORKER_RECYCLED = ("worker_recycled", "warning info", f"reason traceback {_GROWTH} {_WORKER}",
        "A worker is being replaced between requests. It is `info` if a setting asked for that.")
    WORKER_KILLED = ("worker_killed", "error", f"request_id {_STACK} {_WORKER}",
        "A worker would not stop or finish a check, or its GPU is lost.")
    WORKER_DIED = ("worker_died", "error", f"request_id {_EXIT} {_STACK} {_WORKER}",
        "A worker ended unexpectedly.")
    TEMPLATE_DIED = ("template_died", "error", f"{_EXIT} {_STACK}",
        "The template ended, and is being started again.")
    TEMPLATE_RECYCLED = ("template_recycled", "warning", "",
        "Fresh workers keep failing, so the model is being loaded again.")
    REQUESTS_FAILING = ("requests_failing", "error", "",
        "Every request is failing, and there is no warm-up sample to show whose fault that is.")
    GPU_XID = ("gpu_xid", "warning error", "gpu xid fatal", "The driver reported an Xid error.")
    GPU_LOST = ("gpu_lost", "error", "gpu", "A GPU is no longer used.")
    NVML_UNAVAILABLE = ("nvml_unavailable", "warning", "", "The GPUs cannot be watched.")
    GRPC_STARTED = ("grpc_started", "info", "address pid", "The gRPC port is open.")
    GRPC_DIED = ("grpc_died", "error", "", "The gRPC process is being started again.")
    CONNECTION_DROPPED = ("connection_dropped", "warning", "",
        "A caller stopped reading or read too slowly, or too many connections were open.")
    CONNECTION_FAILED = ("connection_failed", "error", "traceback",
        "A bug in Stoker ended one connection.")
    FRONT_CRASHED = ("front_crashed", "error", "traceback", "A bug in Stoker ended the front.")
    SERVER_LOG = ("server_log", "warning error", "logger", "A library or Python warned.")
    LOGS_DROPPED = ("logs_dropped", "warning", "count", "Events were lost: nobody read stdout.")
    METRICS = ("metrics", "info", "endpoint _aws", "The metrics, for CloudWatch: a field for each.")
    METRICS_DROPPED = ("metrics_dropped", "warning", "name", "The handler has too many metrics.")
    SERVER_STOPPED = ("server_stopped", "info error", "exit_status", "The server's last event.")
    # fmt: on
