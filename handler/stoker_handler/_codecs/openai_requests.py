"""Reading OpenAI's requests. A refusal that is about one option opens with its name."""

import re
from collections.abc import Container
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from stoker_handler._errors import BadInput
from stoker_handler._protocol import HandlerRequest

_T = TypeVar("_T")
_Count = Annotated[int, Meta(ge=1, lt=2**31)]
_Stop = Annotated[str, Meta(max_length=1000)]
# With one of these values, an option asks for nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "repetition_penalty": (1,),
    **dict.fromkeys(("tools", "functions", "suffix", "logit_bias"), ("", [], {})),
    **dict.fromkeys(("logprobs", "top_logprobs", "echo"), (0,)),
    **dict.fromkeys(("frequency_penalty", "presence_penalty"), (0,)),
}
_COUNTS = {"max_tokens", "max_completion_tokens", "top_k", "seed", "dimensions"}
_BOOKKEEPING = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "parallel_tool_calls"),
    *("prompt_cache_key", "prompt_cache_retention"),
}
# What one piece of text cannot answer.
BEYOND_TEXT = {
    *("n", "best_of", "tools", "tool_choice", "functions", "function_call", "web_search_options"),
    *("logprobs", "top_logprobs", "modalities", "audio", "echo", "suffix"),
}


class _Part(msgspec.Struct):
    type: str
    text: str | None = None


class _Message(msgspec.Struct):
    role: str
    content: str | list[_Part] | None = None


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class ChatOptions(msgspec.Struct):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    model: str = ""
    stream: bool = False
    stream_options: _StreamOptions = msgspec.field(default_factory=_StreamOptions)
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=64)] = ""
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None
    seed: int | None = None


class _EmbeddingOptions(msgspec.Struct):
    input: Annotated[list[str], Meta(min_length=1)]
    model: str = ""
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: _Count | None = None


@dataclass
class Chat:
    """A completion is a chat of one message, which also has a `prompt`."""

    body: dict[str, Any]  # As `chat_fn` gets it.
    options: ChatOptions
    is_completion: bool
    others: list[str]  # Options outside `options` that ask for something.
    is_among_others: bool = False  # In a batch.

    def refuse(self, names: Container[str]) -> None:
        _refuse([name for name in self.others if name in names])


@dataclass
class Embeddings:
    options: _EmbeddingOptions
    request: HandlerRequest
    token_count: int | None = None
    rows: Any = None


def read_chat(value: Any, *, is_completion: bool) -> Chat:
    body = _tidied(value)
    if is_completion:
        texts = _texts(body, "prompt")
        if len(texts) != 1:
            raise BadInput("`prompt` must be one text. Send each in a request of its own.")
        body |= {"prompt": texts[0], "messages": [{"role": "user", "content": texts[0]}]}
        if body.get("logprobs", False) is not False:  # A count, and even 0 asks for some.
            body["logprobs"] = True
    options = _convert(body, ChatOptions)
    if options.max_completion_tokens:
        options.max_tokens = body["max_tokens"] = options.max_completion_tokens
    for message, sent in zip(options.messages, body["messages"], strict=True):
        if (parts := message.content) is None and message.role != "assistant":
            raise BadInput("`messages` has one with no `content`.")
        if isinstance(parts, list) and all(part.type == "text" for part in parts):
            texts = [part.text for part in parts if part.text is not None]
            if len(texts) < len(parts):
                raise BadInput("`messages` has a part of the type text with no `text`.")
            sent["content"] = "\n".join(texts)
    known = (*options.__struct_fields__, *(["prompt"] if is_completion else []))
    return Chat(body, options, is_completion, _others(body, known))


def read_embeddings(value: Any, request: HandlerRequest) -> Embeddings:
    body = _tidied(value)
    options = _convert(body | {"input": _texts(body, "input")}, _EmbeddingOptions)
    _refuse(_others(body, options.__struct_fields__))
    return Embeddings(options, request)


def _tidied(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise BadInput("The body must be a JSON object.")
    try:
        msgspec.json.encode(value)
    except UnicodeEncodeError:
        raise BadInput("The body has half of a surrogate pair, which is no character.") from None
    for name in value.keys() & _COUNTS:
        if type(value[name]) is float and value[name].is_integer():
            value[name] = int(value[name])  # JSON does not tell 5.0 from 5.
    return {name: option for name, option in value.items() if option is not None}


def _texts(body: dict[str, Any], name: str) -> list[str]:
    texts = body.get(name)
    texts = texts if isinstance(texts, list) else [texts]
    if not all(isinstance(text, str) for text in texts):
        raise BadInput(f"`{name}` must be text, or a list of texts. Token ids are not read.")
    return texts


def _convert(body: dict[str, Any], kind: type[_T]) -> _T:
    try:
        return msgspec.convert(body, kind)
    except msgspec.ValidationError as error:
        name = re.search(r"at `\$\.(\w+)|field `(\w+)`$", str(error))
        subject = f"`{name[1] or name[2]}`" if name else "The body"
        raise BadInput(f"{subject} is not valid: {error}.") from None


def _others(body: dict[str, Any], known: Container[str]) -> list[str]:
    return [
        name
        for name, value in body.items()
        if not (name in known or name in _BOOKKEEPING or value in _NEUTRAL.get(name, ()))
    ]


def _refuse(names: list[str]) -> None:
    if names:
        listed = ", ".join(f"`{name[:64]}`" for name in names[:16])
        raise BadInput(f"{listed} would change the answer, and cannot be honoured by this model.")
