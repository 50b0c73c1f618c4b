"""Saying how a process ended, and where it was. No I/O."""

import re
import signal
from typing import Any

from stoker.common import is_our_file

_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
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
        return f"The {what} ended, for a reason that could not be read.", {}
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


def explain_stack(dump: str, model_dir: str) -> dict[str, str]:
    """The fields `stack` and `where`, from the last dump that faulthandler wrote."""
    _, found, last = dump.rpartition("Stack (most recent call first):")
    frames = _FRAME.findall(last) if found else []
    # What lies outside the first call into user code is the same in every stack.
    while len(frames) > 1 and (is_our_file(path := frames[-1][0]) or path.startswith("<frozen ")):
        frames.pop()
    if not frames:
        return {}
    own = [frame for frame in frames if frame[0].startswith(f"{model_dir}/")]
    path, line, function = (own or frames)[0]
    return {
        "where": f"{path.removeprefix(f'{model_dir}/')}:{line} in {function}",
        "stack": "\n".join(f'File "{f[0]}", line {f[1]}, in {f[2]}' for f in reversed(frames)),
    }
