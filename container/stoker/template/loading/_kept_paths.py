"""The paths that a handler holds after its load, whether or not there is a file there yet."""

import gc
import sys
from collections.abc import Iterator
from itertools import takewhile
from pathlib import PurePath
from types import FunctionType, ModuleType

_MOST_DEPTH = 6
_MOST_MEMBERS = 1000  # Anything larger is data, such as a vocabulary.


def kept_paths(model_dir: str, handler: object) -> Iterator[str]:
    """Those near its model and its own modules' globals. Libraries' globals are not searched."""
    # Only the latest, since a look at an inherited module would copy its page.
    latest = list(takewhile(lambda item: item[0] != __name__, reversed(sys.modules.items())))
    own = {
        name: module
        for name, module in latest
        if type(module) is ModuleType
        and str(vars(module).get("__file__")).startswith(f"{model_dir}/")
    }
    level, seen = [handler, *map(vars, own.values())], set()
    for _ in range(_MOST_DEPTH):
        found = []
        for each in level:
            kind = type(each)  # A lazy proxy may do anything when it is asked for its class.
            if kind is str or issubclass(kind, PurePath):
                if "/" in (text := str(each)) and len(text) < 4096 and text.isprintable():
                    yield text
            elif id(each) not in seen and not issubclass(kind, ModuleType | FunctionType):
                seen.add(id(each))
                is_a_librarys = issubclass(kind, type) and vars(each).get("__module__") not in own
                if not is_a_librarys and len(members := gc.get_referents(each)) <= _MOST_MEMBERS:
                    found += members
        level = found
