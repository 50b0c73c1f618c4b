"""Finding the objects that user code has made, such as its files and pools."""

import gc
import io
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from itertools import compress, filterfalse
from types import FunctionType
from typing import Any

Kinds = type | tuple[type, ...]

_REMEMBERED = (io.IOBase, Executor, weakref.finalize)


class Heap:
    """`gc.freeze` hides objects from a search, so this remembers those that will be wanted."""

    def __init__(self) -> None:
        self._inherited: list[Callable[[], Any]] = []
        self._own: list[Callable[[], Any]] = []

    def freeze(self) -> None:
        """Have the collector leave all that exists alone, so that forks share its pages."""
        self._own += map(_reference, _of_wanted_type(gc.get_objects(), _is_remembered))
        gc.freeze()

    def note_fork(self) -> None:
        self._inherited, self._own = self._own, []

    def inherited(self) -> list[Any]:
        """What the template made, of the kinds that are remembered."""
        return _alive(self._inherited)

    def own(self) -> list[Any]:
        """What this process made, of the kinds that are remembered."""
        return _alive(self._own) + _of_wanted_type(gc.get_objects(), _is_remembered)

    def find(self, kinds: Kinds) -> list[Any]:
        return [each for each in self.inherited() + self.own() if issubclass(type(each), kinds)]


def find_unfrozen(kinds: Kinds) -> list[Any]:
    """Of the objects that the collector tracks, as it does all but the simplest."""
    return _of_wanted_type(gc.get_objects(), lambda kind: issubclass(kind, kinds))


def find_untracked(kind: type) -> list[Any]:
    """A slower search, for a kind that the collector does not track."""
    found, holders = [], gc.get_objects()
    while holders:
        wanted = _of_wanted_type(
            gc.get_referents(*holders), lambda each: each in (tuple, dict) or issubclass(each, kind)
        )
        holders = list({id(each): each for each in filterfalse(gc.is_tracked, wanted)}.values())
        found += _of_wanted_type(holders, lambda each: issubclass(each, kind))
    return found


def has_destructor(kind: type) -> bool:
    return any(type(vars(base).get("__del__")) is FunctionType for base in kind.__mro__)


def _is_remembered(kind: type) -> bool:
    return issubclass(kind, _REMEMBERED) or has_destructor(kind)


def _of_wanted_type(objects: Iterable[Any], is_wanted: Callable[[type], bool]) -> list[Any]:
    # Not isinstance, which would wake lazy modules and other proxies by asking for __class__.
    types = list(map(type, objects))
    wanted = set(filter(is_wanted, set(types)))
    return list(compress(objects, map(wanted.__contains__, types))) if wanted else []


def _reference(target: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(target)
    except TypeError:
        return lambda: target


def _alive(references: list[Callable[[], Any]]) -> list[Any]:
    return [target for reference in references if (target := reference()) is not None]
