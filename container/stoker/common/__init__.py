"""What every process needs to agree on: settings, errors, log events and /status. No I/O."""

from stoker.common._compile_cache import COMPILE_CACHE_FOLDER, COMPILE_CACHE_STAMP_VARIABLE
from stoker.common._doubts import warnings_about
from stoker.common._errors import STATUS_BY_CODE, Failure, NoRoom, StartError, encodable
from stoker.common._frames import STACK_HEAD, explain_stack, is_our_file
from stoker.common._log_events import FAR_SLOWER, Level, LogEvent
from stoker.common._platforms import (
    BUILT_DIR_VARIABLE,
    EMPTY_PLACEHOLDER,
    health_paths,
    vertex_predict_path,
)
from stoker.common._settings import (
    DECLARATIONS,
    MAX_BATCH_SIZE,
    SWITCH,
    ModelSettings,
    ServerSettings,
    Settings,
    describe_default,
    flag_of,
    is_batch_transform,
    resolve,
    variable_of,
    variables_for,
)
from stoker.common._status import (
    GpuStatus,
    ModelStatus,
    QueueStatus,
    SessionsStatus,
    StandbyStatus,
    Status,
    StoredModelStatus,
    TemplateStatus,
    WorkerStatus,
    ping_reply,
)
from stoker.common._units import MB, to_mb, to_ms
from stoker.common._urls import has_login, shown_url
