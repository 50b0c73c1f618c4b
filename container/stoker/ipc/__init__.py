"""How Stoker's processes talk: messages, shared state, and a child's end of both."""

from stoker.ipc import _wire as wire
from stoker.ipc._child import (
    Channel,
    attach,
    descriptors_from_arguments,
    leave,
    on_interrupt_signal,
)
from stoker.ipc._records import (
    capture_output,
    loggable,
    printing_whole_lines,
    use_record_mark,
    write_record,
)
from stoker.ipc._shared_state import SLOTS, SharedState
from stoker.ipc._wire import EXIT_LIMIT_S, CheckKind, Fault, Load, Memory, PreforkStage, Resource
