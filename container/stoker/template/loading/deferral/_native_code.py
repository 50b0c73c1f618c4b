"""Where native code would find a stand-in to be on the host, with no call that torch shows us."""

import _thread
import re
from collections.abc import Callable
from importlib.machinery import ExtensionFileLoader
from types import BuiltinFunctionType, ModuleType
from typing import Any

import torch
from torch.jit._builtins import _register_builtin
from torch.overrides import _get_current_function_mode, _pop_mode_temporarily

from stoker.template.loading.deferral._attempt import PRELOAD, WARM_UP, Attempt
from stoker.template.loading.deferral._layout import leaves
from stoker.template.loading.deferral._storages import Storages
from stoker.template.loading.deferral._tensor_calls import FunctionMode

# As pybind11 writes a function's signature into its docstring.
_TAKES_A_TENSOR = re.compile(r"\(.*(torch\.|at::)Tensor.*\) ->")
_KEPT: list[object] = []


class NativeCode:
    def __init__(self, attempt: Attempt, storages: Storages) -> None:
        self._attempt = attempt
        self._storages = storages

    def install(self) -> None:
        self._answer_type_checks()
        self._hide_the_mode()
        self._guard_extensions()
        guard, holds, cuda = self._guard, self._storages.holds, torch.backends.cuda

        def is_any_held(*_: Any) -> bool:
            return bool(self._storages.size_bytes)

        def would_repack(rnn: torch.nn.Module) -> bool:
            return torch.backends.cudnn.enabled and any(map(holds, rnn.parameters()))

        for script in (torch._C.ScriptFunction, torch._C.ScriptMethod):
            guard(script, "__call__", is_any_held, "runs TorchScript", WARM_UP)
        guard(torch._C, "_freeze_module", is_any_held, "freezes TorchScript", "leave it unfrozen")
        why = "moves an RNN, whose weights cuDNN repacks", PRELOAD
        guard(torch.nn.RNNBase, "flatten_parameters", would_repack, *why)
        for owner in (torch, torch.utils.dlpack):
            guard(owner, "to_dlpack", self._is_given_one, "takes the address of GPU memory")
        for kernel in ("flash", "efficient", "cudnn"):
            guard(cuda, f"can_use_{kernel}_attention", is_any_held, "asks which kernel would run")
        why = "starts a thread with _thread", "use threading"  # It would be outside our modes.
        guard(_thread, "start_new_thread", lambda *_: True, *why)

    def _guard(self, owner: Any, name: str, applies: Callable[..., bool], *why: str) -> None:
        original = getattr(owner, name)

        def guarded(*args: Any, **kwargs: Any) -> Any:
            if applies(*args, *kwargs.values()):
                self._attempt.give_up(*why)
            return original(*args, **kwargs)

        self._attempt.replace(owner, name, guarded)

    def _is_given_one(self, *arguments: Any) -> bool:
        return any(map(self._storages.holds, leaves(arguments)))

    def _answer_type_checks(self) -> None:
        """As in isinstance(weight, torch.cuda.FloatTensor)."""
        metaclass = type(torch.FloatTensor)
        original = vars(metaclass)["__instancecheck__"]

        def is_instance(kind: Any, value: object) -> Any:
            if self._attempt.is_active and self._storages.holds(value):
                return kind.is_cuda and original(getattr(torch, kind.__name__, kind), value)
            return original(kind, value)

        self._attempt.replace_method(metaclass, "__instancecheck__", is_instance)

    def _hide_the_mode(self) -> None:
        """torch's attention layers take other kernels under any function mode, such as ours."""
        original = torch.overrides.has_torch_function

        def has_torch_function(arguments: Any) -> bool:
            if not isinstance(_get_current_function_mode(), FunctionMode):  # type: ignore[no-untyped-call]
                return original(arguments)
            with _pop_mode_temporarily():
                return original(arguments)

        self._attempt.replace(torch.overrides, "has_torch_function", has_torch_function)
        # TorchScript knows it by its identity, which must therefore never be another's.
        _KEPT.append(torch.overrides.has_torch_function)
        _register_builtin(_KEPT[-1], "aten::has_torch_function")

    def _guard_extensions(self) -> None:
        """A C++ extension can read a tensor's device and memory without calling an operator."""
        original = ExtensionFileLoader.exec_module

        def guard_members(owner: Any, module: str) -> None:
            for name, member in list(vars(owner).items()):
                if isinstance(getattr(member, "__func__", member), BuiltinFunctionType):
                    if _TAKES_A_TENSOR.search(getattr(owner, name).__doc__ or ""):
                        what = f"hands a GPU tensor to the extension {module}"
                        self._guard(owner, name, self._is_given_one, what)
                elif _is_defined_in(owner, member):
                    guard_members(member, module)

        def exec_module(loader: ExtensionFileLoader, module: ModuleType) -> None:
            original(loader, module)
            guard_members(module, module.__name__)

        self._attempt.replace(ExtensionFileLoader, "exec_module", exec_module)


def _is_defined_in(owner: Any, member: object) -> bool:
    """Whether it is a submodule or a class of that module."""
    if type(owner) is not ModuleType:
        return False
    if type(member) is ModuleType:
        return member.__name__.startswith(f"{owner.__name__}.")
    return type(member).__name__ == "pybind11_type"
