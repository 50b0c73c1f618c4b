"""Reading a stack: which frames are Stoker's own, and where the user's code was."""

import re

# Not stoker_handler/examples/, which is user code.
_OUR_FILE = re.compile(r"/stoker/(worker|template|ipc)/[\w/]+\.py$|/stoker_handler/_")
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_OUTSIDE = re.compile(r"^<frozen |/threading\.py$")
_ESCAPE = re.compile(
    r"\\(x[89a-f][0-9a-f]|u(?!d[89a-f])[0-9a-f]{4}|U000[0-9a-f]{5})"
)  # For all but ASCII.
STACK_HEAD = "Stack (most recent call first):"


def is_our_file(path: str) -> bool:
    return bool(_OUR_FILE.search(path))


def explain_stack(dump: str, model_dir: str) -> dict[str, str]:
    """The fields `stack` and `where`, from the last dump that faulthandler wrote."""
    _, found, last = dump.rpartition(STACK_HEAD)
    last = _ESCAPE.sub(lambda escape: chr(int(escape[1][1:], 16)), last)
    frames = _FRAME.findall(last) if found else []
    # What lies outside the first call into user code is the same in every stack.
    while len(frames) > 1 and (is_our_file(path := frames[-1][0]) or _OUTSIDE.search(path)):
        frames.pop()
    if not frames:
        return {}
    own = [frame for frame in frames if frame[0].startswith(f"{model_dir}/")]
    path, line, function = (own or frames)[0]
    return {
        "where": f"{path.removeprefix(f'{model_dir}/')}:{line} in {function}",
        "stack": "\n".join(f'File "{f[0]}", line {f[1]}, in {f[2]}' for f in reversed(frames)),
    }
