"""The tracer: a process that loads the handler as a worker would, and sees what its calls keep.

It stands apart from the server, which has no route that could look inside a worker.
"""

import ast
import gc
import os
import re
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import ModuleType

from stoker.tools.check._heap_walk import Holding, walk_heap
from stoker.tools.check._record import Holder, Sample
from stoker.tools.check._side_process import Order, carry_out_order
from stoker.worker import Device, Loader, whole_answer
from stoker_handler._for_server import HandlerRequest
from stoker_handler._for_workers import Batcher, Handler

_ADDERS = (
    "append",
    "appendleft",
    "extend",
    "insert",
    "add",
    "update",
    "setdefault",
    "put",
    "write",
)
_LAST_WORD = re.compile(r"(\w+)'?\]?$")


def answer_sample(loader: Loader, sample: Sample) -> bytes:
    assert loader.handler
    headers = {name.upper(): value for name, value in sample.headers.items()}
    request = HandlerRequest(os.urandom(8).hex(), bytearray(sample.body), headers)
    return whole_answer(Batcher(loader.handler, loader.context), request)


def users_objects(loader: Loader) -> dict[str, object]:
    """The model, the handler's own modules and the context, by name."""
    assert loader.handler
    modules = list(sys.modules.items())
    own = {name: each for name, each in modules if _file_in(each, loader.order.model_dir)}
    return {**_held_for_the_user(loader.handler), **own, "context": loader.context}


def _trace(order: Order) -> list[Holder]:
    Device(order.load.device)
    loader, folder = Loader(order.load), order.load.model_dir
    loader.finish()

    def walk_after(calls: int, first: dict[str, Holding] | None) -> dict[str, Holding]:
        for _ in range(calls):
            answer_sample(loader, order.sample)
        gc.collect()
        libraries = {
            name: each
            for name, each in list(sys.modules.items())
            if name != "__main__" and not _file_in(each, folder)
        }
        return walk_heap(users_objects(loader), libraries, first)

    before = walk_after(2, None)
    holders = []
    for name, after in walk_after(order.calls, before).items():
        was = before.get(name, after)
        if after.size_bytes > was.size_bytes:
            holders.append(
                Holder(
                    name,
                    (after.size_bytes - was.size_bytes) / order.calls,
                    (after.objects - was.objects) / order.calls,
                    after.is_users,
                    keeps_graph=after.graph_nodes > was.graph_nodes,
                )
            )
    files = [path for each in list(sys.modules.values()) if (path := _file_in(each, folder))]
    return [
        replace(each, line=_line_that_adds(each.name, files, folder)) if each.is_users else each
        for each in holders
    ]


def _held_for_the_user(handler: Handler) -> dict[str, object]:
    """What `model_fn` returned, or the instance of a TorchServe handler's class."""
    if handler.dialect == "torchserve":
        return {"self": getattr(vars(handler)["_handle"], "__self__", handler)}
    return {"model": vars(handler)["_model"]}


def _file_in(module: object, folder: str) -> Path | None:
    path = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    return Path(path) if isinstance(path, str) and path.startswith(f"{folder}/") else None


def _line_that_adds(name: str, files: list[Path], folder: str) -> str | None:
    """Going by the source, the first line inside a function that makes `name` larger."""
    word = match[1] if (match := _LAST_WORD.search(name)) else None
    module_name = name.partition(".")[0]
    for path in sorted(files, key=lambda path: path.stem != module_name):
        with suppress(OSError, SyntaxError, ValueError):
            lines = [
                node.lineno
                for function in ast.walk(ast.parse(path.read_bytes()))
                if isinstance(function, ast.FunctionDef | ast.Lambda)
                for node in ast.walk(function)
                if isinstance(node, ast.stmt | ast.expr) and word and _word_added_to(node) == word
            ]
            if lines:
                return f"{path.relative_to(folder)}:{min(lines)}"
    return None


def _word_added_to(node: ast.AST) -> object:
    match node:
        case ast.Call(func=ast.Attribute(value=target, attr=method)) if method in _ADDERS:
            return _last_word(target)
        case ast.AugAssign(target=target) | ast.Assign(targets=[ast.Subscript(value=target)]):
            return _last_word(target)
        case ast.Assign(targets=[target], value=value):  # As in `x = torch.cat([x, y])`.
            word = _last_word(target)
            return word if word in map(_last_word, ast.walk(value)) else None
    return None


def _last_word(node: ast.AST) -> object:
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return name
        case ast.Subscript(slice=ast.Constant(value=key)):
            return key
    return None


if __name__ == "__main__":
    carry_out_order(_trace)
