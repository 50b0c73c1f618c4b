"""A process that loads the model as the server would, and describes its tensors and its answer."""

import gc
import hashlib
import random
from collections import deque
from collections.abc import Iterator, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from stoker.ipc import leave, wire
from stoker.template.loading import AfterFork, StagedLoad
from stoker.tools.check._record import Snapshot
from stoker.tools.check._side_process import Order, carry_out_order
from stoker.tools.check._tracer import answer_sample, users_objects
from stoker.worker import Device, Loader

_COVERED = ("_parameters", "_buffers", "_modules")


def take_snapshot(order: Order) -> Snapshot:
    loader, after_fork = Loader(order.load), AfterFork(order.load.threads)
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)  # For weights that the model's files do not give.
    report = StagedLoad(loader, after_fork, lambda report: leave(1)).run()
    if isinstance(report, wire.Tainted):
        return Snapshot(fallback=report.reason)
    gc.unfreeze()
    Device(order.load.device)
    loader.finish()
    tensors = {}
    first_names: dict[int, str] = {}
    for name, tensor in _find_tensors(users_objects(loader)):
        tensors[name] = facts = _describe(tensor)
        if tensor.layout is torch.strided:
            facts["storage"] = first_names.setdefault(tensor.untyped_storage()._cdata, name)
    return Snapshot(tensors, answer_sample(loader, order.sample))


def _describe(tensor: torch.Tensor) -> dict[str, str]:
    facts = {
        "class": type(tensor).__name__,
        "device": tensor.device,
        "type": tensor.dtype,
        "shape": tuple(tensor.shape),
        "autograd flags": (tensor.requires_grad, tensor.is_leaf, tensor.is_inference()),
    }
    if tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_quantized):
        facts["strides"] = (tensor.stride(), tensor.storage_offset())
        flat = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
        facts["values"] = hashlib.sha256(flat.view(-1).view(torch.uint8).numpy().data).hexdigest()
    return {key: str(value) for key, value in facts.items()}


def _find_tensors(roots: Mapping[str, object]) -> Iterator[tuple[str, torch.Tensor]]:
    """Each tensor under every name that it has, so that tied weights show."""
    queue = deque(roots.items())
    seen: dict[int, object] = {}
    while queue:
        name, item = queue.popleft()
        if issubclass(type(item), torch.Tensor):
            yield name, item  # type: ignore[misc]
        elif id(item) not in seen:
            seen[id(item)] = item  # Holding it keeps its id from being reused.
            queue += (
                (f"{name}.{key}", part)
                for key, part in _parts_of(item)
                if not issubclass(type(part), ModuleType | str | bytes | int | float)
            )


def _parts_of(item: Any) -> Iterator[tuple[object, object]]:
    kind = type(item)
    if issubclass(kind, torch.nn.Module):
        yield from item.named_parameters(recurse=False, remove_duplicate=False)
        yield from item.named_buffers(recurse=False, remove_duplicate=False)
        yield from item.named_children()
    if issubclass(kind, dict):
        keys = (key if type(key) in (str, int) else index for index, key in enumerate(item))
        yield from zip(keys, dict.values(item), strict=False)
    elif issubclass(kind, list | tuple | deque):
        yield from enumerate(item)
    elif kind is MethodType:
        yield "self", item.__self__
    elif kind is FunctionType:
        yield from enumerate(gc.get_referents(*(item.__closure__ or ())))
        yield "defaults", item.__defaults__
    if kind.__dictoffset__ and not issubclass(kind, type):
        attributes = list(object.__getattribute__(item, "__dict__").items())
        yield from ((k, v) for k, v in attributes if k not in _COVERED and not k.startswith("__"))


if __name__ == "__main__":
    carry_out_order(take_snapshot)
