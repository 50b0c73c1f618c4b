"""Saying how a process ended. No I/O."""

import signal
from typing import Any

_HINTS = {
    "SIGBUS": "A full /dev/shm is the usual cause; it may be only 64 MB. DataLoader workers and "
    "shared tensors need it, so try num_workers=0.",
    "SIGSEGV": "Native code crashed; `stack` has the call that led there.",
    "SIGABRT": "Native code gave up; its own message is among the handler_output events.",
}
_OOM_HINT = "Use fewer workers, smaller inputs or an instance with more memory."


def explain_exit(
    what: str, exit_code: int | None, was_oom_killed: bool
) -> tuple[str, dict[str, Any]]:
    """A message for the caller, and fields for the log. A negative code is a signal."""
    if exit_code is None:
        return (
            f"The {what} ended, for a reason that could not be read. See the handler_output "
            "events before this one."
        ), {}
    if exit_code >= 0:
        return f"The {what} exited with status {exit_code}.", {"exit_status": exit_code}
    try:
        name = signal.Signals(-exit_code).name
    except ValueError:
        name = f"signal {-exit_code}"
    if was_oom_killed:
        message = f"The {what} was killed by the kernel's OOM killer ({name}): memory ran out."
        return message, {"signal": name, "oom_killed": True, "hint": _OOM_HINT}
    return f"The {what} was killed by {name}.", {"signal": name, "hint": _HINTS.get(name)}
