"""The calls that a load made on the GPU, kept for each worker to replay."""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker.template.loading.deferral._attempt import WARM_UP, Attempt
from stoker.template.loading.deferral._layout import (
    Layout,
    leaves,
    put_in_a_graph,
    substitute,
    tensors_in,
)
from stoker.template.loading.deferral._settings import Settings, read_settings
from stoker.template.loading.deferral._storages import Block, Storages, key_of
from stoker.template.loading.deferral._trial import Args, Function, Kwargs, Trial

# Arguments that will mean the same in a worker.
_CONSTANTS = (
    *(type(None), type(...), int, float, complex, str, slice, np.generic, torch.Tensor),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_CHANGED_BY_AUTOCAST = {"mm", "addmm", "bmm", "baddbmm", "convolution"}


class Place:
    """A tensor on the GPU. A call that is given one tensor twice is given one of these twice."""

    def __init__(self, block: Block, layout: Layout) -> None:
        self.block, self.layout = block, layout


class Step(NamedTuple):
    function: Function
    arguments: tuple[Args, Kwargs]
    results: list[Place | None]  # As the trial foretold them. None for what is not a new tensor.
    settings: Settings
    origin: str


class Recording:
    def __init__(self, attempt: Attempt, storages: Storages) -> None:
        self._attempt = attempt
        self._storages = storages
        self.steps: deque[Step] = deque()
        self.has_shown_strides = False  # Of a computed tensor, whose real ones a kernel chooses.

    def add_seeding(self, seed: Callable[[], None], /, **options: Any) -> None:
        """torch would put it off until CUDA starts, and so out of order with the draws."""
        self.steps.append(Step(seed, ((), {}), [None], {}, self._attempt.where()))

    def add(self, name: str, function: Function, args: Args, kwargs: Kwargs, trial: Trial) -> Any:
        """Returns the call's result, with stand-ins that have no values."""
        self._check(name, (args, kwargs), trial)
        storages, origin = self._storages, self._attempt.where()
        kept = {id(each): self._keep(each) for each in trial.operands}
        for each in trial.written:
            storages.block_of(each).is_known = False
        stand_ins = dict(zip(map(id, trial.twins), trial.operands, strict=True))
        for operand, twin in zip(trial.operands, trial.twins, strict=True):
            if twin.requires_grad and not operand.requires_grad:
                put_in_a_graph(operand)
        made: dict[int, torch.UntypedStorage] = {}
        places = {}
        for each in trial.new_tensors:
            key, layout = key_of(each), Layout.of(each)
            if key not in made:
                made[key] = storages.reserve(each.untyped_storage().nbytes(), origin)
            stand_ins[id(each)] = layout.tensor(made[key])
            places[id(each)] = Place(storages.block_of(stand_ins[id(each)]), layout)
        arguments = substitute((args, kwargs), lambda each: kept.get(id(each), each))
        results = [places.get(id(each)) for each in leaves(trial.result)]
        self.steps.append(Step(function, arguments, results, read_settings(), origin))
        return substitute(trial.result, lambda each: stand_ins.get(id(each)))

    def _check(self, name: str, arguments: tuple[Args, Kwargs], trial: Trial) -> None:
        if torch.is_autocast_enabled() and trial.operators & _CHANGED_BY_AUTOCAST:
            self._attempt.give_up(f"computes under autocast ({name})", WARM_UP)
        pairs = zip(trial.operands, trial.twins, strict=True)
        followed = set(map(id, trial.twins + trial.new_tensors))
        if (
            not all(isinstance(each, _CONSTANTS) for each in leaves(*arguments))
            or not all(map(self._storages.holds, trial.written))
            or any(Layout.of(operand)[:4] != Layout.of(twin)[:4] for operand, twin in pairs)
            or any(id(each) not in followed for each in tensors_in(trial.result))
        ):
            self._attempt.give_up(f"makes a call on the GPU that cannot be replayed ({name})")

    def _keep(self, operand: torch.Tensor) -> Place | torch.Tensor:
        """As it is now, whatever the load goes on to do with it."""
        if self._storages.holds(operand):
            return Place(self._storages.keep(operand), Layout.of(operand))
        storage = self._storages.on_host(operand.nbytes)
        layout = Layout.of(torch.empty_like(operand, device="meta"))
        return layout.view(storage).copy_(operand.detach())
