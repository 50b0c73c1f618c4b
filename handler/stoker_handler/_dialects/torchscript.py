"""What a TorchScript module's schema and graph say about its arguments."""

from collections.abc import Iterator
from typing import Any

import torch

from stoker_handler._dialects.arguments import Arguments

_SCALARS = {"IntType": int, "FloatType": float, "BoolType": bool, "StringType": str}
_INTEGER_CODES = (3, 4)  # int32 and int64, as a graph writes them.
# Which operands of each operator must be integers.
_INDEX_OPERANDS = {
    "aten::embedding": (1,),
    "aten::embedding_bag": (1, 2),
    "aten::gather": (2,),
    "aten::index_select": (2,),
    "aten::one_hot": (0,),
}
# Operators whose result is of integers only if their operands are.
_KEEP_TYPE = {
    *("ListConstruct", "ListUnpack", "ConstantChunk", "unchecked_cast", "__getitem__"),
    *("add", "sub", "mul", "remainder", "fmod", "floor_divide", "clamp", "clone", "contiguous"),
    *("view", "reshape", "flatten", "squeeze", "unsqueeze", "expand", "repeat", "detach", "pad"),
    *("t", "transpose", "permute", "slice", "select", "narrow", "cat", "stack", "split", "unbind"),
}


def arguments_of(module: Any) -> Arguments:
    """The schema gives no tensor a type, but one that the graph uses as ids must be of integers."""
    graph = module.inlined_graph
    ids = set(_sources_of_ids(graph))
    arguments = Arguments({})
    declared = zip(module.forward.schema.arguments, graph.inputs(), strict=True)
    for argument, value in list(declared)[1:]:
        keys = {key for source, key in ids if source == value.unique()}
        tensor = torch.float64 if _is_only_cast_to_integers(value) else torch.Tensor
        form = _form_of(argument.type, torch.int64 if None in keys else tensor)
        if isinstance(form, dict):
            form |= dict.fromkeys(keys - {None}, torch.int64)
        arguments.forms[argument.name] = form
        if argument.has_default_value() or argument.type.kind() == "OptionalType":
            arguments.defaults[argument.name] = argument.default_value
    return arguments


def _form_of(declared: Any, tensor: Any) -> Any:
    inner = (_form_of(each, tensor) for each in declared.containedTypes())
    match declared.kind():
        case "TensorType":
            return tensor
        case "OptionalType":
            return next(inner)
        case "ListType":
            return [*inner, ...]
        case "TupleType":
            return tuple(inner)
        case "DictType":
            return {...: list(inner)[1]}
    return _SCALARS.get(declared.kind())


def _is_only_cast_to_integers(value: Any) -> bool:
    """Read as float32, a large id would have become another before the cast."""
    users = [use.user for use in value.uses()]
    return bool(users) and all(
        node.kind() == "aten::to"
        and isinstance(code := node.inputsAt(1).toIValue(), int)
        and code in _INTEGER_CODES
        for node in users
    )


def _sources_of_ids(graph: Any) -> Iterator[tuple[int, str | None]]:
    """Each value from which ids come, with the key if it is a dict."""
    unseen = [
        node.inputsAt(operand)
        for kind, operands in _INDEX_OPERANDS.items()
        for node in graph.findAllNodes(kind)
        for operand in operands
    ]
    seen = set()
    while unseen:
        if (value := unseen.pop()).unique() in seen:
            continue
        seen.add(value.unique())
        yield value.unique(), None
        node = value.node()
        operands = list(node.inputs())
        if node.kind() == "prim::If":
            unseen += [list(block.outputs())[value.offset()] for block in node.blocks()]
        elif operands and operands[0].type().kind() == "DictType":
            if isinstance(key := operands[-1].toIValue(), str):
                yield operands[0].unique(), key
        elif node.kind().partition("::")[2] in _KEEP_TYPE and not _picks_from_argument(node):
            unseen += operands


def _picks_from_argument(node: Any) -> bool:
    """One tensor of a list says nothing of the others."""
    is_pick = node.kind() == "prim::ListUnpack" or (
        node.kind() == "aten::__getitem__" and node.inputsAt(1).toIValue() is not None
    )
    return is_pick and node.inputsAt(0).node().kind() == "prim::Param"
