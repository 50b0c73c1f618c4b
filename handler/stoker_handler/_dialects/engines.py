"""transformers' two ways of generating, each as a stream of tokens that ends when it is closed."""

import asyncio
import atexit
import itertools
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from stoker_handler._errors import WorkerBroken

_PAGE_TOKENS = 256  # transformers' own.
# A long prompt is read in parts of this size, so that other chats have a step in between.
_STEP_TOKENS = 512
_MOST_IN_A_STEP = 64
_LOOK_S = 0.5
# Of generation_config.json.
_HONOURED = {
    *("do_sample", "temperature", "top_k", "top_p", "max_length", "max_new_tokens"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "use_cache", "cache_implementation"),
    "transformers_version",
}
_NEUTRAL = dict.fromkeys(("repetition_penalty", "typical_p", "num_beams", "length_penalty"), (1,))


class Sampling(NamedTuple):
    temperature: float
    top_k: int
    top_p: float


# Among tokens that tie, top_p keeps the same one each time.
GREEDY = Sampling(1.0, 1, 0.0)


def stop_when(is_over: Callable[[torch.Tensor], bool]) -> Callable[..., torch.Tensor]:
    """One of `generate`'s stopping criteria. `is_over` gets the tokens so far, after each step."""
    return lambda ids, *_, **__: torch.full((len(ids),), is_over(ids), device=ids.device)


class OneAtATime:
    """`generate`, on a thread."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._turn = asyncio.Semaphore()  # A task that held a Lock would not be stopped.

    async def run(self, function: Callable[[], Any]) -> Any:
        async with self._turn:
            return await asyncio.to_thread(function)

    async def generate(
        self, ids: list[int], count: int, end_ids: list[int], sampling: Sampling
    ) -> AsyncIterator[int]:
        loop, is_over = asyncio.get_running_loop(), threading.Event()
        tokens: asyncio.Queue[int | None] = asyncio.Queue()

        def after_step(so_far: torch.Tensor) -> bool:
            loop.call_soon_threadsafe(tokens.put_nowait, int(so_far[0, -1]))
            return is_over.is_set()

        def work() -> None:
            prompt = torch.tensor([ids], device=self._model.device)
            self._model.generate(
                prompt,
                attention_mask=torch.ones_like(prompt),
                max_new_tokens=count,
                eos_token_id=end_ids or None,
                pad_token_id=(end_ids or [0])[0],
                num_beams=1,
                num_return_sequences=1,
                stopping_criteria=[stop_when(after_step)],
                do_sample=sampling is not GREEDY,
                **({} if sampling is GREEDY else sampling._asdict()),
            )

        async with self._turn:
            job = loop.run_in_executor(None, work)
            job.add_done_callback(lambda _: tokens.put_nowait(None))
            try:
                while (token := await tokens.get()) is not None:
                    yield token
            finally:
                is_over.set()
                await job


class ContinuousBatching:
    """Make it after the fork, since it starts a thread."""

    def __init__(self, model: Any, cache_tokens: int) -> None:
        from transformers import ContinuousBatchingConfig, GenerationConfig

        # A request can change only those options that are in use here.
        sampling = {"do_sample": True, "temperature": 0.5, "top_k": 2, "top_p": 0.5}
        options = ContinuousBatchingConfig(
            num_blocks=-(-cache_tokens // _PAGE_TOKENS),  # Or it takes most of the free memory.
            max_batch_tokens=_STEP_TOKENS,
            max_requests_per_batch=_MOST_IN_A_STEP,
            per_request_processors=True,
            auto_switch_to_flash=False,  # That would fetch native code.
        )
        config = GenerationConfig(eos_token_id=-1, **sampling)  # type: ignore[no-untyped-call]
        self._manager = model.init_continuous_batching(config, options)
        if model.device.type == "cpu":
            _skip_sorting_when_greedy(self._manager.logit_processor)
        self._manager.warmup()  # Raises for a model that it cannot run.
        self._numbers = itertools.count()
        # Its thread takes after the one that starts it, and the exit must not wait for it.
        starter = threading.Thread(target=self._manager.start, daemon=True)
        starter.start()
        starter.join()
        atexit.register(self._manager.stop, hard_stop=True)

    def check_health(self) -> None:
        if not self._manager.is_running():
            cause = self._manager.background_thread_status.fatal_error
            raise WorkerBroken("transformers' generation thread has died.") from cause

    async def generate(
        self, ids: list[int], count: int, end_ids: list[int], sampling: Sampling
    ) -> AsyncIterator[int]:
        manager, name = self._manager, str(next(self._numbers))
        latest, has_news, given = None, asyncio.Event(), 0

        def note(result: Any) -> None:
            nonlocal latest
            latest = result
            has_news.set()

        while manager.get_result(timeout=0):  # The last step of a chat that was cancelled.
            pass
        manager.register_result_handler(name, note)
        try:
            self.check_health()
            manager.add_request(
                ids, name, count, streaming=True, eos_token_id=end_ids or -1, **sampling._asdict()
            )
            while True:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_LOOK_S):
                        await has_news.wait()
                has_news.clear()
                if (result := latest) and result.error is not None:
                    raise WorkerBroken(f"transformers' generation thread failed: {result.error}")
                is_finished = result and result.is_finished()
                for token in result.generated_tokens[given:] if result else ():
                    given += 1
                    yield token
                if is_finished:
                    return
                self.check_health()
        finally:
            manager.cancel_request(name)
            manager.output_router.result_handlers.pop(name, None)  # It forgets only at an end.


def _skip_sorting_when_greedy(processors: Any) -> None:
    """top_k and top_p each sort the vocabulary, which on a CPU takes a sixth of a step."""
    process = type(processors).__call__

    def shortcut(self: Any, ids: Any, scores: torch.Tensor, options: torch.Tensor) -> Any:
        # A column for each chat. Its floats are stored as their bits, so only top_k can be 1.
        if not (options[:, : len(scores)] == 1).any(dim=0).all():
            return process(self, ids, scores, options)
        return torch.full_like(scores, -torch.inf).scatter(-1, scores.argmax(-1, keepdim=True), 0)

    processors.__class__ = type("Processors", (type(processors),), {"__call__": shortcut})


def why_not_continuous(model: Any) -> str | None:
    """It would give some models wrong answers without a word."""
    if not hasattr(model, "init_continuous_batching"):
        return "this version of transformers has none"
    if not model.is_backend_compatible() or model.config._attn_implementation == "eager":
        return "it cannot run this model's attention"
    rope = getattr(model.config, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("dynamic", "longrope"):
        return "this model's positions would depend on the longest chat"
    asked = model.generation_config.to_diff_dict()
    for name in sorted(asked.keys() - _HONOURED):
        if asked[name] not in (None, *_NEUTRAL.get(name, (0,))) and not name.startswith("_"):
            return f"it would ignore {name}, in generation_config.json"
    return None
