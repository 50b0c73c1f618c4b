"""What any of the server's processes may import from this package. None of it needs torch."""

from stoker_handler._calls import (
    Call,
    call_that_started,
    current_call,
    current_request_id,
    for_a_side_task,
    hand_calls_to_threads,
)
from stoker_handler._errors import Cancelled, LoadError, RequestError, SessionLost, WorkerBroken
from stoker_handler._layout import (
    HUGGING_FACE_SERVER,
    MANIFEST,
    SHARED_CODE_VARIABLE,
    find_endpoint_handler,
    find_other_handlers,
    find_script,
    is_clutter,
    is_from_the_hub,
    read_manifest,
    read_model_config,
    sharing_store,
    trusts_remote_code,
)
from stoker_handler._media_types import (
    BINARY,
    GZIP_MAGIC,
    JSON,
    JSON_LINES_TYPES,
    bare_type,
    parameter_of,
    type_of_file,
)
from stoker_handler._open_inference import JSON_SIZE_HEADER, NO_INPUTS, json_size_bytes
from stoker_handler._outline import outline_of
from stoker_handler._packing import IGNORE_FILE, MOST_SECRET_BYTES, CannotPack, Selection, is_secret
from stoker_handler._protocol import (
    CLOSED_SESSION_ID,
    CUSTOM_ATTRIBUTES,
    DEFAULT_PAYLOAD_MB,
    FIELD_HEADER,
    KV_CACHE_TOKENS,
    MAIN_MODULE,
    MOST_PAYLOAD_MB,
    NEW_SESSION,
    NEW_SESSION_ID,
    SESSION_ID,
    TARGET_MODEL,
    UNKNOWN_SESSION,
    HandlerRequest,
    Operation,
    Runtime,
    Session,
    WholeBody,
    sequence_header,
)
from stoker_handler._tables import (
    DELIMITERS,
    EXCEL_HINT,
    GROUPED,
    LAYOUT_HEADER,
    MARK_NAMES,
    NUMBER,
    QUOTED,
    SPLIT_TYPE_VARIABLE,
    THOUSANDS_ADVICE,
    THOUSANDS_MARKS,
    are_column_numbers,
    is_name,
)
from stoker_handler._text import encoding_of, shortened
