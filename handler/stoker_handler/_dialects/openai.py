"""OpenAI's requests, on their way to `chat_fn`, `embed_fn` or a model with no script, and back."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import takewhile
from typing import Any

from stoker_handler._awaiting import is_async, pause, resolved
from stoker_handler._calls import Call
from stoker_handler._codecs.json_ import read_json
from stoker_handler._codecs.openai_replies import ChatReply, as_rows, write_embeddings
from stoker_handler._codecs.openai_requests import (
    BEYOND_TEXT,
    Chat,
    Embeddings,
    read_chat,
    read_embeddings,
)
from stoker_handler._context import Context
from stoker_handler._dialects.chat_model import ChatModel
from stoker_handler._dialects.defaults import Defaults
from stoker_handler._dialects.sagemaker import ScriptHandler
from stoker_handler._dialects.script import Script
from stoker_handler._dialects.sentences import EMBEDDINGS, SIMILARITY
from stoker_handler._dialects.snapshots import snapshot
from stoker_handler._errors import BadInput
from stoker_handler._media_types import JSON, bare_type, is_json
from stoker_handler._protocol import OPENAI_FUNCTIONS, HandlerRequest, Result, WholeBody

_DEFAULT_BATCH_SIZE = 32
_GATHER_S = 0.001  # For the loop to take in the requests that have arrived.
_PREDICTS = {"predict_fn", "batch_predict_fn", "transform_fn", "input_fn", "output_fn"}
_GENERATION = "text-generation"
_KEYS = {"messages": "chat", "prompt": "complete", "input": "embed"}


def functions_for_openai(script: Script, defaults: Defaults) -> set[str]:
    """Those that the script has, or that a model with no script stands in for."""
    if script:
        return script.keys() & OPENAI_FUNCTIONS.values()
    stand_ins = {_GENERATION: {"chat_fn"}, EMBEDDINGS: {"embed_fn"}, SIMILARITY: {"embed_fn"}}
    return stand_ins.get(defaults.task, set())


class OpenAIHandler(ScriptHandler):
    def __init__(self, script: Script, defaults: Defaults) -> None:
        super().__init__(script, defaults)
        self._functions = functions_for_openai(script, defaults)
        self._has_no_other_way = bool(script) and not script.keys() & _PREDICTS
        # One that takes the context could not tell whose session or headers go with which text.
        self._batches_embeddings = "embed_fn" in self._functions - script.takes_context
        self._chats_may_overlap = not script or is_async(script.get("chat_fn"))
        self._chat_model: ChatModel | None = None
        self._gatherer: _Gatherer | None = None

    def batch_size(self, requested: int | None) -> int:
        if not self._batches_embeddings:
            return super().batch_size(requested)
        size = requested or _DEFAULT_BATCH_SIZE
        if self._script and self._chats_may_overlap:
            # The worker's batches run one at a time, and async chats should not.
            self._gatherer, size = _Gatherer(size), 1
        return size

    def load(self, context: Context) -> None:
        super().load(context)
        if not self._script and "chat_fn" in self._functions:
            self._chat_model = ChatModel(self._model)
            self._defaults.is_async = True

    def check_health(self, context: Context) -> None:
        super().check_health(context)
        if self._chat_model:
            self._chat_model.check_health()

    def decode(self, request: HandlerRequest, context: Context) -> Any:
        operation, value = self._recognise(request)
        if not operation:
            return super().decode(request, context)
        if operation == "embed":
            embeddings = read_embeddings(value, request)
            if not self._script:
                embeddings.token_count = self._model.count_tokens(embeddings.options.input)
            return embeddings
        chat = read_chat(value, is_completion=operation == "complete")
        # A caller will parse the text that it asked for, so a script must at least look this up.
        chat.refuse(BEYOND_TEXT | ({"response_format"} - self._script.outline.keys))
        return chat

    def _recognise(self, request: HandlerRequest) -> tuple[str | None, Any]:
        """On a route that is not OpenAI's, the body's keys tell."""
        content_type = request.header("Content-Type")
        if function := OPENAI_FUNCTIONS.get(request.operation):
            if function not in self._functions:
                return None, None
            return request.operation, read_json(request.body, content_type)
        keys = [key for key in _KEYS if OPENAI_FUNCTIONS[_KEYS[key]] in self._functions]
        value = None
        if self._has_no_other_way:
            value = read_json(request.body, content_type)
        elif is_json(bare_type(content_type)) and request.operation != "infer":
            with suppress(BadInput):
                value = read_json(request.body, content_type)
        if isinstance(value, dict) and (self._script or "inputs" not in value):
            for key in filter(value.__contains__, keys):
                # Many a script has a `prompt` or an `input` of its own. OpenAI's come with a model.
                is_its_own = self._script.keys() & _PREDICTS and "model" not in value
                if key == "messages" or not is_its_own:
                    return _KEYS[key], value
        if self._has_no_other_way:
            raise BadInput(f"Send OpenAI's request, as a JSON object with `{'` or `'.join(keys)}`.")
        return None, None

    def predict(self, data: Any, context: Context) -> Any:
        if type(data) is Chat:
            return data  # It is generated as its reply is written.
        if type(data) is Embeddings:
            if self._gatherer:
                self._gatherer.join(data, partial(self._embed, context=context))
            else:
                self._embed([data], context)
            return data
        if self._chat_model:
            context._runtime.enter_step("predict_fn")
            return self._chat_model.call_pipeline(data, lambda: context.cancelled)
        return super().predict(data, context)

    def predict_batch(self, items: list[Any], context: Context) -> Sequence[Any]:
        results, requests = list(items), context._requests
        for chat in (item for item in items if type(item) is Chat):
            chat.is_among_others = len(items) > 1
        others = [i for i, item in enumerate(items) if type(item) not in (Embeddings, Chat)]
        embeddings = [item for item in items if type(item) is Embeddings]
        if embeddings and self._batches_embeddings:
            self._embed(embeddings, context)
        else:
            for each in embeddings:
                self._embed([each], context)
        if others and "batch_predict_fn" in self._script:
            with Call([requests[index] for index in others], is_batch=True) as call:
                made = super().predict_batch([items[i] for i in others], context._for(call))
            for index, prediction in zip(others, made, strict=True):
                results[index] = prediction
            return results
        for index in others:
            try:
                with Call([requests[index]]) as call:
                    results[index] = snapshot(self.predict(items[index], context._for(call)))
            except Exception as error:  # A predict_fn need not be safe to run twice.
                results[index] = error
        return results

    def _embed(self, batch: list[Embeddings], context: Context) -> None:
        texts = [text for each in batch for text in each.options.input]
        count = len(texts)
        context._runtime.enter_step("embed_fn")
        with Call([each.request for each in batch], is_batch=len(batch) > 1) as call:
            made = (
                self._call("embed_fn", context._for(call), texts, self._model)
                if self._script
                else self._model.embed(texts)
            )
            rows = iter(as_rows(made, count))
        for each in batch:
            each.rows = [next(rows) for _ in each.options.input]

    def encode(self, prediction: Any, request: HandlerRequest, context: Context) -> Result:
        if type(prediction) is Embeddings:
            request.set_reply_header("Content-Type", JSON)
            return write_embeddings(prediction, context.model_name)
        # A generator that did not ask to run beside others may keep its state in the model.
        is_chat = type(prediction) is Chat
        request.takes_turns = self._chats_may_overlap if is_chat else self.always_batches
        if not is_chat:
            return super().encode(prediction, request, context)
        reply = ChatReply(
            prediction, self._chat(prediction, context), request.id, context.model_name
        )
        if prediction.options.stream:
            request.set_reply_header("Content-Type", "text/event-stream")
            request.set_reply_header("Cache-Control", "no-cache")
            request.set_reply_header("X-Accel-Buffering", "no")  # Or nginx holds the events back.
            return reply.events()
        request.set_reply_header("Content-Type", JSON)

        def whole() -> Iterator[bytes]:
            with closing(reply.texts()) as texts:
                text = "".join(takewhile(lambda _: not context.cancelled, texts))
            yield WholeBody(reply.whole(text))

        # Made in its turn among the streams, it keeps no earlier reply of its batch waiting.
        return whole() if prediction.is_among_others else bytes(next(whole()))

    def _chat(self, chat: Chat, context: Context) -> Iterator[Any]:
        if chat.is_among_others and context.cancelled:  # While it waited for their chats.
            return
        context._runtime.enter_step("chat_fn")
        if self._chat_model:
            yield from self._chat_model(chat)
            return
        answer = self._call("chat_fn", context, chat.body, self._model)
        yield from answer if isinstance(answer, Iterator | list | tuple) else [answer]


class _Gatherer:
    """Batches embeddings among async tasks: whichever has the turn embeds for those that wait."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._waiting: list[Embeddings] = []
        self._turn = asyncio.Semaphore()

    def join(self, own: Embeddings, embed: Callable[[list[Embeddings]], None]) -> None:
        self._waiting.append(own)
        try:
            pause(_GATHER_S)
            resolved(self._turn.acquire())
        finally:
            self._waiting = [each for each in self._waiting if each is not own]
        try:
            if own.rows is None and (others := self._waiting[: self._size - 1]):
                del self._waiting[: len(others)]
                with suppress(Exception):  # Each then tries alone, in its own turn.
                    embed([own, *others])
            if own.rows is None:
                embed([own])
        finally:
            self._turn.release()
