"""Telling Stoker's own frames in a stack from the user's."""

import re

# Not stoker_handler/examples/, which is user code.
_OUR_FILE = re.compile(r"/stoker/(worker|template|ipc)/[\w/]+\.py$|/stoker_handler/_")


def is_our_file(path: str) -> bool:
    return bool(_OUR_FILE.search(path))
