"""A transformers language model with no script, in the part of a `chat_fn`."""

import copy
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import Any

from stoker_handler._awaiting import resolved
from stoker_handler._codecs.openai_requests import Chat
from stoker_handler._dialects.engines import (
    GREEDY,
    ContinuousBatching,
    OneAtATime,
    Sampling,
    stop_when,
    why_not_continuous,
)
from stoker_handler._dialects.pipelines import call_pipeline
from stoker_handler._dialects.sentences import MOST_CHARS_PER_TOKEN
from stoker_handler._errors import BadInput, TooLong, bad_input_quoting
from stoker_handler._protocol import KV_CACHE_TOKENS

_COMPLETION_TOKENS = 16  # OpenAI's default.
_LEAST_SAMPLING = 1e-5  # A lower temperature could overflow the scores.
_LEAD_IN_TOKENS = 8
_log = logging.getLogger("stoker")


class ChatModel:
    def __init__(self, pipeline: Any) -> None:
        self._pipeline = pipeline
        self._model = model = pipeline.model
        # The pipeline's own may be in use on another thread.
        self._tokenizer = tokenizer = copy.deepcopy(pipeline.tokenizer)
        self._alone = OneAtATime(model)
        self._shared: ContinuousBatching | None = None
        self._cache_tokens = int(os.environ.get(KV_CACHE_TOKENS, 8192))
        positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        self._context_tokens = min(positions or self._cache_tokens, self._cache_tokens)
        ends = model.generation_config.eos_token_id
        ends = tokenizer.eos_token_id if ends is None else ends
        self._end_ids = [ends] if isinstance(ends, int) else list(ends or ())
        self._is_to_share = bool(tokenizer.chat_template) and not _warn(why_not_continuous(model))
        is_quantized = getattr(model, "is_quantized", False)
        if self._is_to_share and model.device.type == "cpu" and not is_quantized:
            model.float()  # In half precision, a chat's text would depend on its neighbours.

    def check_health(self) -> None:
        """The first check is in the worker, before its memory is measured."""
        if self._is_to_share:
            self._is_to_share = False
            try:
                self._shared = ContinuousBatching(self._model, self._cache_tokens)
            except Exception as error:  # Its interface is new, and differs between versions.
                _warn(f"it raised {error!r}")
            # An engine that would die at every chat must fail the start, and with it /ping.
            list(resolved((self._shared or self._alone).generate([0], 1, [], GREEDY)))
        if self._shared:
            self._shared.check_health()

    def call_pipeline(self, data: Any, is_unwanted: Callable[[], bool]) -> Any:
        """On a thread, or it would hold the chats up."""
        stops = [stop_when(lambda _: is_unwanted())]
        call = partial(call_pipeline, self._pipeline, data, stopping_criteria=stops)
        return resolved(self._alone.run(call))

    def __call__(self, chat: Chat) -> Iterator[Any]:
        chat.refuse(chat.others)
        sampling, ids = self._sampling_for(chat), self._prompt_of(chat)
        room = self._context_tokens - len(ids)
        count = chat.options.max_tokens or min(
            room, _COMPLETION_TOKENS if chat.is_completion else room
        )
        if count > room:
            raise TooLong(
                f"`max_tokens` is {count}, but the prompt has {len(ids)} tokens, and the two may "
                f"have {self._context_tokens} together."
            )
        tokens = self._lead_in(ids) if chat.is_completion else []
        text = self._decode(tokens)
        given_chars, reason = len(text), "length"
        engine = self._shared or self._alone
        with closing(resolved(engine.generate(ids, count, self._end_ids, sampling))) as new:
            for number, token in enumerate(new, 1):
                yield {"usage": {"prompt_tokens": len(ids), "completion_tokens": number}}
                if token in self._end_ids:
                    reason = "stop"
                    continue
                tokens.append(token)
                text = self._decode(tokens)
                whole = text.rstrip("\ufffd")  # A character may take several tokens.
                yield whole[given_chars:]
                given_chars = max(given_chars, len(whole))
        yield {"finish_reason": reason}
        yield text[given_chars:]

    def _lead_in(self, ids: list[int]) -> list[int]:
        """The prompt's end, since some tokenizers drop the space at the start of a text."""
        count = _LEAD_IN_TOKENS
        # Cut inside a character, a run of SentencePiece's bytes is unreadable to its end.
        while count < 2 * _LEAD_IN_TOKENS and self._decode(ids[-count:]).startswith("\ufffd"):
            count += 1
        return ids[-count:]

    def _decode(self, tokens: list[int]) -> str:
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return str(self._tokenizer.decode(tokens, **options))

    def _sampling_for(self, chat: Chat) -> Sampling:
        """What the request leaves out is as in the model's generation_config.json."""
        asked, usual = chat.options, self._model.generation_config
        temperature, top_k, top_p = (
            next(
                each
                for each in (getattr(asked, name), getattr(usual, name), off)
                if each is not None
            )
            for name, off in zip(Sampling._fields, (1, 0, 1), strict=True)
        )
        is_sampled = usual.do_sample or any((asked.temperature, asked.top_k, asked.top_p))
        if not is_sampled or min(temperature, top_p) < _LEAST_SAMPLING:
            return GREEDY
        if asked.seed is not None:
            raise BadInput("`seed` cannot be honoured: all chats draw from one random generator.")
        return Sampling(float(temperature), top_k if top_k > 0 else 2**31 - 1, float(top_p))

    def _prompt_of(self, chat: Chat) -> list[int]:
        name = "prompt" if chat.is_completion else "messages"
        text = chat.body["prompt"] if chat.is_completion else self._render(chat.body["messages"])
        limit, ids = self._context_tokens, []
        is_huge = len(text) > limit * MOST_CHARS_PER_TOKEN
        if not is_huge:
            ids = self._tokenizer.encode(text, add_special_tokens=chat.is_completion)
        if is_huge or len(ids) >= limit:
            advice = " See kv_cache_tokens." if limit == self._cache_tokens else ""
            raise TooLong(f"`{name}` must have fewer than {limit} tokens.{advice}")
        if not ids:
            raise BadInput(f"`{name}` is empty.")
        # An added token that the model has no row for would break the thread that all chats share.
        if max(ids) >= self._model.get_input_embeddings().num_embeddings:
            raise BadInput(
                f"`{name}` has a token that the tokenizer knows, but the model does not."
            )
        return ids

    def _render(self, messages: list[dict[str, Any]]) -> str:
        if not self._tokenizer.chat_template:
            raise BadInput(
                "`messages` need a chat template. This model has none, so use /v1/completions."
            )
        for message in messages:
            if message["role"] == "developer":
                message["role"] = "system"
            calls = message.get("tool_calls") or message.get("function_call")
            is_text = isinstance(message.get("content"), str) and not calls
            if not is_text or message["role"] not in ("system", "user", "assistant"):
                raise BadInput(
                    "`messages` may hold only the text of the system, user and assistant."
                )
        from jinja2 import TemplateError

        try:
            options = {"add_generation_prompt": True, "tokenize": False}
            return str(self._tokenizer.apply_chat_template(messages, **options))
        except TemplateError as error:
            raise bad_input_quoting("`messages` do not suit the model: ", str(error), "") from None


def _warn(reason: str | None) -> bool:
    if reason:
        _log.warning("Chats will run one at a time, without continuous batching: %s.", reason)
    return bool(reason)
