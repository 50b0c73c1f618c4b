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

import msgspec

from stoker.ipc import leave
from stoker.system import start_process_tree
from stoker.tools.check._heap_walk import Holding, walk_heap
from stoker.tools.check._record import Holder
from stoker.tools.check._tracing import Order
from stoker.worker import Device, Loader, whole_answer
from stoker_handler._batching import Batcher
from stoker_handler._dialects.protocol import Handler
from stoker_handler._protocol import HandlerRequest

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


def main() -> None:
    start_process_tree(lifeline_fd=0)
    order_path, result_path = map(Path, sys.argv[1:])
    del sys.argv[1:]  # A handler may parse its command line.
    order = msgspec.msgpack.decode(order_path.read_bytes(), type=Order)
    result_path.write_bytes(msgspec.msgpack.encode(_trace(order)))
    leave(0)


def _trace(order: Order) -> list[Holder]:
    Device(order.load.device)
    loader, folder = Loader(order.load), order.load.model_dir
    handler = loader.finish()
    batcher = Batcher(handler, loader.context)
    headers = {name.upper(): value for name, value in order.sample.headers.items()}

    def walk_after(calls: int, first: dict[str, Holding] | None) -> dict[str, Holding]:
        for _ in range(calls):
            request = HandlerRequest(
                os.urandom(8).hex(), bytearray(order.sample.body), dict(headers)
            )
            whole_answer(batcher, loader.context, request)
        gc.collect()
        modules = {name: each for name, each in list(sys.modules.items()) if name != "__main__"}
        own = {name: each for name, each in modules.items() if _file_in(each, folder)}
        users = {**_held_for_the_user(handler), **own, "context": loader.context}
        return walk_heap(users, {n: each for n, each in modules.items() if n not in own}, first)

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
    main()
