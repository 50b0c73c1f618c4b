"""Counting what each global and attribute keeps alive. Runs in the tracer, beside the model.

Every object is charged once, to the name through which it is first reached. A later walk uses
only the names of the first, so new entries are charged to the container that gained them.
"""

import gc
import sys
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from PIL.Image import Image

_ATOMS = frozenset((str, bytes, bytearray, int, float, bool, type(None)))
_LONGEST_NAMED_TUPLE = 8
_LONGEST_NAME_CHARS = 120


@dataclass(slots=True)
class Holding:
    size_bytes: int = 0
    objects: int = 0
    graph_nodes: int = 0
    is_users: bool = False


def walk_heap(
    users: Mapping[str, object], libraries: Mapping[str, object], names: Collection[str] | None
) -> dict[str, Holding]:
    """What hangs from each root. `names` are those of the first walk, if this is a later one."""
    walk = _HeapWalk(names)
    walk.walk(users, is_users=True)
    walk.walk(libraries, is_users=False)
    return dict(walk.holdings)


class _HeapWalk:
    def __init__(self, names: Collection[str] | None) -> None:
        self.holdings: defaultdict[str, Holding] = defaultdict(Holding)
        self._names = names
        self._storages: set[int] = set()
        # Holding each object keeps its id from being reused. A module is entered only as a root.
        modules = [each for each in list(sys.modules.values()) if isinstance(each, ModuleType)]
        self._seen: dict[int, object] = {
            id(each): each for module in modules for each in (module, _attributes(module))
        }

    def walk(self, roots: Mapping[str, object], *, is_users: bool) -> None:
        self._seen.update({id(root): root for root in roots.values()})
        queue = deque((root, name, True) for name, root in roots.items())
        while queue:
            item, name, has_own_name = queue.popleft()
            holding = self.holdings[name]
            holding.objects += 1
            holding.is_users = is_users
            with suppress(Exception):  # Proxies and lazy objects may refuse any question.
                holding.size_bytes += self._size_bytes(item)
            if type(item) in _ATOMS:
                continue
            with suppress(Exception):
                holding.graph_nodes += _is_graph_node(item)
                for step, child in _children(item):
                    if id(child) not in self._seen:
                        self._seen[id(child)] = child
                        is_named = bool(step) and has_own_name and self._may_use(name + step)
                        queue.append((child, name + step if is_named else name, is_named))

    def _may_use(self, name: str) -> bool:
        return len(name) <= _LONGEST_NAME_CHARS if self._names is None else name in self._names

    def _size_bytes(self, item: Any) -> int:
        kind = type(item)
        if issubclass(kind, torch.Tensor):
            storage = item.untyped_storage()  # A view keeps the whole of it.
            is_new = storage.data_ptr() not in self._storages
            self._storages.add(storage.data_ptr())
            return sys.getsizeof(item) + int(storage.nbytes()) * is_new
        if issubclass(kind, Image):
            return int(item.width * item.height) * (1 if item.mode in ("1", "L", "P") else 4)
        return sys.getsizeof(item)


def _children(item: Any) -> Iterator[tuple[str, object]]:
    """What an object refers to, each with the step that names it, or "" if nothing does."""
    kind = type(item)
    if issubclass(kind, dict):
        for key, value in list(dict.items(item)):
            yield (f"[{key!r}]" if type(key) is str else ""), value
    elif issubclass(kind, tuple) and len(item) <= _LONGEST_NAMED_TUPLE:
        yield from ((f"[{index}]", value) for index, value in enumerate(item))
    elif kind is FunctionType:
        yield from _function_state(item)
    elif issubclass(kind, np.ndarray):
        yield from _unnamed([item.base, *(item.flat if item.dtype == object else ())])
    elif issubclass(kind, torch.Tensor):
        yield from _unnamed([item.grad_fn, item.grad if item.is_leaf else None])
    elif _is_graph_node(item):
        yield from _unnamed(node for node, _ in item.next_functions)
        for name in dir(item):
            if name.startswith("_saved_"):
                with suppress(RuntimeError):  # Freed by a backward pass, or changed in place.
                    yield "", getattr(item, name)
    attributes = _attributes(item)
    if issubclass(kind, torch.nn.Module):
        yield from ((f".{name}", child) for name, child in item._modules.items())
    yield from ((f".{name}", value) for name, value in list(attributes.items()))
    # Going on to its class would give a library's state the name of whichever instance came first.
    yield from _unnamed(each for each in gc.get_referents(item) if each is not kind)


def _function_state(function: FunctionType) -> Iterator[tuple[str, object]]:
    code, defaults = function.__code__, function.__defaults__ or ()
    parameters = code.co_varnames[: code.co_argcount]
    for name, value in zip(reversed(parameters), reversed(defaults), strict=False):
        yield f".<default>.{name}", value
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # Not yet assigned.
            yield f".<closure>.{name}", cell.cell_contents


def _attributes(item: object) -> Mapping[str, object]:
    """Read past any `__getattr__`, which could import or compute something."""
    try:
        attributes: Mapping[str, object] = object.__getattribute__(item, "__dict__")
    except AttributeError:
        return {}
    return attributes


def _is_graph_node(item: object) -> bool:
    return hasattr(type(item), "next_functions")


def _unnamed(items: Iterable[object]) -> Iterator[tuple[str, object]]:
    return (("", item) for item in items)
