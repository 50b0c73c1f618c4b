"""Models that load from one file with no script: TorchScript, torch.export and AOTInductor."""

import inspect
import os
import re
import warnings
import zipfile
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import torch

from stoker_handler._codecs.arrays import convert
from stoker_handler._codecs.inference_replies import NAMES_OF_DATATYPES, name_outputs
from stoker_handler._dialects.arguments import Arguments
from stoker_handler._dialects.torchscript import arguments_of
from stoker_handler._errors import BadInput, HandlerNotFound, LoadError
from stoker_handler._layout import is_clutter, list_files, script_places

_SUFFIXES = (".pt", ".pth", ".pt2")
_CONSTANTS = (int, float, str, type(None))
_WANTS_TYPE = re.compile(r"unmatched dtype, expected: \d+\(at::k(\w+)\)")
_WANTS_TWO_ROWS = "too small at 0, expected it to be >= 2, but got: 1"


class ModelFile(ABC):
    can_preload = True
    declares_types = False

    def __init__(self, path: Path) -> None:
        self._path = path
        self._preloaded: Any = None
        self.signature: dict[str, Any] = {}

    @abstractmethod
    def preload(self) -> None: ...

    @abstractmethod
    def load(self, device: torch.device) -> Any: ...

    def arguments(self, model: Any) -> Arguments | None:
        """Those that the loaded model declares."""
        return None

    def call(self, model: Any, /, *positional: Any, **named: Any) -> Any:
        return model(*positional, **named)


class _TorchScript(ModelFile):
    def preload(self) -> None:
        self._preloaded = self._read(torch.device("cpu"))

    def load(self, device: torch.device) -> Any:
        module = self._preloaded
        if module is None or (device.type != "cpu" and not moves_whole(module)):
            return self._read(device)
        return module.to(device)

    def arguments(self, model: Any) -> Arguments | None:
        return arguments_of(model) if hasattr(model, "forward") else None

    def _read(self, device: torch.device) -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*torch.jit.load")  # Deprecated, with no successor.
            return torch.jit.load(self._path, map_location=device)  # type: ignore[no-untyped-call]


class _Exported(ModelFile):
    declares_types = True

    def preload(self) -> None:
        with self._path.open("rb") as file:  # Given a path, torch insists on its suffix.
            self._preloaded = torch.export.load(file)

    def load(self, device: torch.device) -> Any:
        if self._preloaded is None:
            self.preload()
        self._program = _move_program(self._preloaded, device)
        self.signature = _signature_of(self._program)
        return self._program.module()

    def arguments(self, model: Any) -> Arguments:
        """A program knows each tensor's type, and has the values that it was exported with."""
        from torch.utils import _pytree as pytree

        program = self._program
        nodes = {node.name: node.meta.get("val") for node in program.graph.nodes}
        inputs = [
            spec.arg
            for spec in program.graph_signature.input_specs
            if spec.kind.name == "USER_INPUT"
        ]
        examples = [getattr(each, "value", nodes.get(each.name)) for each in inputs]
        names = inspect.signature(model.forward).parameters
        tensors = {each.name for each in inputs if isinstance(nodes.get(each.name), torch.Tensor)}

        def by_argument(leaves: list[Any]) -> dict[str, Any]:
            positional, named = pytree.tree_unflatten(leaves, program.call_spec.in_spec)
            return dict(zip(names, positional, strict=False), **named)

        def regroup(sent: dict[str, Any]) -> dict[str, Any]:
            if sent.keys() != tensors:
                return sent
            pairs = zip(inputs, examples, strict=True)
            return by_argument([sent.get(each.name, example) for each, example in pairs])

        named = by_argument(examples)
        return Arguments(
            by_argument([getattr(each, "dtype", None) for each in examples]),
            {name: each for name, each in named.items() if isinstance(each, _CONSTANTS)},
            len(pytree.tree_unflatten(examples, program.call_spec.in_spec)[0]),
            regroup,
        )


class _Compiled(ModelFile):
    """Native code for one device, whose weights go straight there."""

    can_preload = False

    def preload(self) -> None:
        raise AssertionError("an AOTInductor package is never preloaded")

    def load(self, device: torch.device) -> Any:
        from torch._inductor import aoti_load_package

        # Without its checks, the code reads past the end of an input that is too small.
        os.environ.setdefault("AOTI_RUNTIME_CHECK_INPUTS", "1")
        return aoti_load_package(str(self._path))

    def call(self, model: Any, /, *positional: Any, **named: Any) -> Any:
        """What a package takes can be learnt only from its complaints."""
        from torch.utils import _pytree as pytree

        try:
            return model(*positional, **named)
        except RuntimeError as error:
            data = positional[0] if len(positional) == 1 and not named else None
            if not isinstance(data, torch.Tensor):
                raise
            if wanted := _WANTS_TYPE.search(str(error)):
                converted = convert(data, getattr(torch, wanted[1].lower(), None))
                if converted.dtype != data.dtype:
                    return self.call(model, converted)
            if _WANTS_TWO_ROWS not in str(error):
                raise
        # The checks take every dynamic size to be 2 or more, although one row is the usual request.
        return pytree.tree_map(_one_of_twins, self.call(model, torch.cat([data, data])))


def _signature_of(program: Any) -> dict[str, Any]:
    """With the names that a reply of the Open Inference Protocol would have."""
    from torch.utils import _pytree as pytree

    values = {node.name: node.meta.get("val") for node in program.graph.nodes}

    def describe(named: dict[str, Any]) -> list[dict[str, Any]]:
        return [
            {
                "name": str(name),
                "datatype": NAMES_OF_DATATYPES[value.dtype],
                "shape": [size if type(size) is int else -1 for size in value.shape],
            }
            for name, value in named.items()
            if isinstance(value, torch.Tensor) and value.dtype in NAMES_OF_DATATYPES
        ]

    names = program.graph_signature
    leaves = [values.get(name) for name in names.user_outputs]
    outputs = name_outputs(pytree.tree_unflatten(leaves, program.call_spec.out_spec), [])
    inputs = {name: values.get(name) for name in names.user_inputs}
    return {"inputs": describe(inputs), "outputs": describe(outputs)}


def _move_program(program: Any, device: torch.device) -> Any:
    """torch's pass moves the fake tensors that describe shapes too, which would initialise CUDA."""
    from torch.export.passes import move_to_device_pass

    graphs = [each.graph for each in program.graph_module.modules() if hasattr(each, "graph")]
    shapes = {node: node.meta["val"] for g in graphs for node in g.nodes if "val" in node.meta}
    for node in shapes:
        node.meta["val"] = 0
    program = move_to_device_pass(program, device)
    for node, shape in shapes.items():
        node.meta["val"] = shape
    return program


def _one_of_twins(rows: torch.Tensor) -> torch.Tensor:
    if rows.shape[:1] != (2,) or not torch.allclose(rows[0], rows[1], 1e-3, 1e-5, equal_nan=True):
        raise BadInput("This AOTInductor package takes two rows or more.")
    return rows[:1]


def find_model_file(folder: Path, script: str | None) -> ModelFile:
    """model.pt, or else the only file that could be the model."""
    found = sorted(
        path
        for path in folder.iterdir()
        if path.suffix.lower() in _SUFFIXES and path.is_file() and not is_clutter(path.name)
    )
    if folder / "model.pt" in found:
        return _open(folder / "model.pt")
    if len(found) == 1:
        return _open(found[0])
    lead = (
        f"{script} defines no model_fn, so sought"
        if script
        else f"Sought {' and '.join(script_places())}, a TorchServe manifest, or"
    )
    raise (LoadError if script else HandlerNotFound)(
        f"{lead} a model in {folder}: model.pt, a single {', '.join(_SUFFIXES)} file, or "
        f"transformers' config.json; found {list_files(folder)}."
    )


def moves_whole(module: Any) -> bool:
    """`to` moves parameters and buffers, but not the constants of a frozen or traced module."""
    graph = module.inlined_graph
    movable = {name.rpartition(".")[2] for name in module.state_dict()}
    return not any(
        "Tensor" in str(node.output().type())
        and (node.kind() == "prim::Constant" or node.s("name") not in movable)
        for kind in ("prim::Constant", "prim::GetAttr")
        for node in graph.findAllNodes(kind)
    )


def _open(path: Path) -> ModelFile:
    """The contents tell the formats apart. Their suffixes do not."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except zipfile.BadZipFile:
        with path.open("rb") as file:
            head = file.read(40)
        if head.startswith(b"version https://git-lfs"):
            raise LoadError(f"{path} is a Git LFS pointer, not the weights.") from None
        if not head.startswith(b"\x80"):  # What torch.save wrote before version 1.6.
            raise LoadError(f"{path} is cut short, or is not a saved model.") from None
        names = []
    if any("data/aotinductor/" in name for name in names):
        return _Compiled(path)
    if any(
        name.endswith(("/archive_format", "serialized_exported_program.json")) for name in names
    ):
        return _Exported(path)
    if any(name.endswith("/constants.pkl") for name in names):
        return _TorchScript(path)
    raise LoadError(
        f"{path} was written by torch.save, so it needs the model's code. Add a code/inference.py "
        "with a model_fn, or save the model with torch.export.save or torch.jit.save."
    )
