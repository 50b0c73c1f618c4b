"""Giving each worker its own random numbers, except where the handler chose a seed."""

import pickle
import random
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch

from stoker.template.loading._patches import Patches
from stoker.worker import find_unfrozen, find_untracked

_TORCHS_DEFAULT_SEED = torch.Generator().initial_seed()
_LARGEST_LIKELY_CHOICE = 2**32


class Randomness:
    """Made in the template before user code runs, to see which generators it leaves unseeded."""

    def __init__(self) -> None:
        self._python_global: random.Random = random.seed.__self__  # type: ignore[attr-defined]
        self._python_unseeded = WeakValueDictionary({id(self._python_global): self._python_global})
        self._python_global_state: tuple[Any, ...] | None = None
        self._numpy_entropy: set[int] = set()
        self._numpy_unseeded: list[Any] = []
        self._is_numpy_global_seeded = False
        # States that were read from an unseeded generator. Restoring one seeds nothing.
        self._unseeded_states: set[int] = set()
        self._torch_mark = secrets.randbits(63)  # Seeding erases it.
        # Only the CPU's. A GPU's generator is made after the fork, with a seed of its own.
        torch.default_generator.manual_seed(self._torch_mark)
        self._libraries_seeds = {_TORCHS_DEFAULT_SEED, *map(_seed_of, _find_generators())}
        self._has_large_seed = False
        self._watch_python()
        self._watch_numpy()

    @contextmanager
    def watching_torch(self) -> Iterator[None]:
        """The search for torch's generators is slow, and needless if none gets a large seed."""
        patches = Patches("")

        def watch(name: str) -> None:
            original = getattr(torch.Generator, name)

            def noting(generator: torch.Generator, *args: Any, **kwargs: Any) -> Any:
                result = original(generator, *args, **kwargs)
                self._has_large_seed |= generator.initial_seed() > _LARGEST_LIKELY_CHOICE
                return result

            patches.replace_method(torch.Generator, name, noting)

        for name in ("seed", "manual_seed", "set_state", "__setstate__", "clone_state"):
            watch(name)
        with patches.cleanups:
            yield

    def inspect(self) -> str | None:
        """Call after each stage of loading. Names a generator that a fork could not set right."""
        generators = _find_generators(self._has_large_seed)
        drawn = self._numpy_entropy
        self._numpy_unseeded = [each for each in generators if _seed_of(each) in drawn]
        for bits in self._numpy_unseeded:
            if pickle.dumps(bits.state) != pickle.dumps(type(bits)(_seed_sequence(bits)).state):
                return "used an unseeded NumPy generator, or gave it a saved state"
        if id(self._python_global) not in self._python_unseeded:
            self._python_global_state = random.getstate()
        # torch keeps no record of whether a seed was chosen or drawn. Of NumPy's, we keep one.
        for each in generators:
            library = "torch" if isinstance(each, torch.Generator) else "NumPy"
            is_known = _seed_of(each) in self._libraries_seeds or (library == "NumPy" and drawn)
            if _seed_of(each) > _LARGEST_LIKELY_CHOICE and not is_known:
                return f"gave a {library} generator a seed that may be random"
        return None

    def reseed(self) -> None:
        """Call in each new worker."""
        if torch.initial_seed() == self._torch_mark:
            torch.default_generator.manual_seed(secrets.randbits(63))
        if not self._is_numpy_global_seeded:
            np.random.seed()
        for bits in self._numpy_unseeded:
            bits.state = type(bits)().state
        for generator in list(self._python_unseeded.values()):
            generator.seed()
        if id(self._python_global) not in self._python_unseeded and self._python_global_state:
            random.setstate(self._python_global_state)

    def _watch_python(self) -> None:
        # Python reseeds the global one after a fork, through the method as it was before this.
        unseeded, seed, setstate = self._python_unseeded, random.Random.seed, random.Random.setstate
        getstate, unseeded_states = random.Random.getstate, self._unseeded_states
        python_global = self._python_global

        @wraps(seed)
        def noting_seed(self: random.Random, a: Any = None, version: int = 2) -> None:
            unseeded.pop(id(self), None)
            if a is None:
                unseeded[id(self)] = self
            seed(self, a, version)

        @wraps(getstate)
        def noting_getstate(self: random.Random) -> Any:
            state = getstate(self)
            if self is python_global and id(self) in unseeded:
                unseeded_states.add(hash(state))
            return state

        @wraps(setstate)
        def noting_setstate(self: random.Random, state: Any) -> None:
            unseeded.pop(id(self), None)
            setstate(self, state)
            if self is python_global and hash(getstate(self)) in unseeded_states:
                unseeded[id(self)] = self

        for method in (noting_seed, noting_getstate, noting_setstate):
            setattr(random.Random, method.__name__, method)
            setattr(random, method.__name__, getattr(python_global, method.__name__))

    def _watch_numpy(self) -> None:
        seed_global, get_state, set_state = np.random.seed, np.random.get_state, np.random.set_state

        def noting_randbits(bits: int) -> int:
            entropy = secrets.randbits(bits)
            self._numpy_entropy.add(entropy)
            return entropy

        def noting_seed(seed: Any = None) -> None:
            self._is_numpy_global_seeded = seed is not None
            seed_global(seed)

        def noting_get_state(legacy: Any = True) -> Any:
            if not self._is_numpy_global_seeded:
                self._unseeded_states.add(hash(pickle.dumps(get_state(legacy=False))))
            return get_state(legacy=legacy)

        def noting_set_state(state: Any) -> None:
            set_state(state)
            now = hash(pickle.dumps(get_state(legacy=False)))
            self._is_numpy_global_seeded = now not in self._unseeded_states

        # A private name. If it moves, unseeded generators cost a stage, and nothing worse.
        if module := getattr(np.random, "bit_generator", None):
            module.randbits = noting_randbits
        np.random.SeedSequence()  # The first entry in our record, if the name is right.
        for function in (noting_seed, noting_get_state, noting_set_state):
            # So that it can still be pickled, as a pool's initializer.
            name = function.__name__.removeprefix("noting_")
            function.__module__, function.__qualname__ = "numpy.random", name
            setattr(np.random, name, function)


def _find_generators(with_torchs: bool = True) -> list[Any]:
    tracked = find_unfrozen((torch.Generator, np.random.BitGenerator))
    untracked = find_untracked(torch.Generator) if with_torchs else []
    return [torch.default_generator, *tracked, *untracked]


def _seed_of(generator: Any) -> int:
    if isinstance(generator, torch.Generator):
        return generator.initial_seed()
    entropy = getattr(_seed_sequence(generator), "entropy", 0)
    return entropy if isinstance(entropy, int) else 0


def _seed_sequence(generator: Any) -> Any:
    return getattr(generator, "seed_seq", None) or getattr(generator, "_seed_seq", None)
