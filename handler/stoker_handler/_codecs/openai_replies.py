"""Writing OpenAI's replies, whole or as server-sent events."""

import base64
import time
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any

import msgspec
import numpy as np

from stoker_handler._codecs.openai_requests import Chat, Embeddings
from stoker_handler._errors import BadInput


class ChatReply:
    """From pieces of text, among which a dict may give `finish_reason` and `usage`."""

    def __init__(self, chat: Chat, pieces: Iterable[Any], request_id: str, model: str) -> None:
        self._chat = chat
        self._pieces = iter(pieces)
        self._facts: dict[str, Any] = {"finish_reason": "stop", "usage": None}
        self._head = {
            "id": f"{'cmpl' if chat.is_completion else 'chatcmpl'}-{request_id}",
            "created": int(time.time()),
            "model": chat.options.model or model,
        }

    def texts(self) -> Generator[str, None, None]:
        """Up to the first stop sequence. Text that may be the start of one is held back."""
        stop = self._chat.options.stop
        stops, held = list(filter(None, [stop] if isinstance(stop, str) else stop)), ""
        try:
            for piece in self._pieces:
                if isinstance(piece, Mapping) and piece.keys() <= self._facts.keys():
                    self._facts |= piece
                    continue
                if not isinstance(piece, str):
                    raise TypeError(f"chat_fn must give text, not a {type(piece).__name__}")
                held += piece
                if places := [place for each in stops if (place := held.find(each)) >= 0]:
                    held, self._facts["finish_reason"] = held[: min(places)], "stop"
                    break
                cut = min((_start_of(each, held) for each in stops), default=len(held))
                text, held = held[:cut], held[cut:]
                yield text
        finally:
            getattr(self._pieces, "close", lambda: None)()
        yield held

    def whole(self, text: str) -> bytes:
        choice = self._choice("message", {"role": "assistant", "content": text}, is_last=True)
        return self._document("chat.completion", [choice], usage=self._usage())

    def events(self) -> Iterator[bytes]:
        """Nothing goes out before the first piece, so that a refusal still has its own status."""
        role = {"role": "assistant"}
        with closing(self.texts()) as texts:
            for text in texts:
                if text or role:
                    yield self._event([self._choice("delta", role | {"content": text})])
                    role = {}
                else:
                    yield b""  # The work can still be stopped here.
        end = self._event([self._choice("delta", {}, is_last=True)])
        if self._chat.options.stream_options.include_usage and (usage := self._usage()):
            end += self._event([], usage=usage)
        yield end + b"data: [DONE]\n\n"

    def _choice(self, key: str, message: dict[str, str], is_last: bool = False) -> dict[str, Any]:
        said = {"text": message.get("content", "")} if self._chat.is_completion else {key: message}
        reason = self._facts["finish_reason"] if is_last else None
        return {"index": 0, **said, "logprobs": None, "finish_reason": reason}

    def _usage(self) -> dict[str, int] | None:
        if not (usage := self._facts["usage"]):
            return None
        counts = {name: int(usage[name]) for name in ("prompt_tokens", "completion_tokens")}
        return counts | {"total_tokens": sum(counts.values())}

    def _event(self, choices: list[Any], **more: Any) -> bytes:
        return b"data: %b\n\n" % self._document("chat.completion.chunk", choices, **more)

    def _document(self, kind: str, choices: list[Any], **more: Any) -> bytes:
        kind = "text_completion" if self._chat.is_completion else kind
        return msgspec.json.encode({**self._head, "object": kind, "choices": choices, **more})


def _start_of(stop: str, text: str) -> int:
    """Where the longest end of `text` that `stop` begins with starts."""
    places = range(max(0, len(text) - len(stop) + 1), len(text) + 1)
    return next(place for place in places if stop.startswith(text[place:]))


def as_rows(value: Any, count: int) -> list[np.ndarray]:
    """Copies in float32, since the next call may be written into the model's own buffers."""
    if hasattr(value, "detach"):  # One transfer, not one for each row.
        value = value.detach().float().cpu().numpy()
    rows = [np.array(row.tolist() if hasattr(row, "detach") else row, "<f4") for row in value]
    if len(rows) != count or any(row.ndim != 1 for row in rows):
        shapes = sorted({row.shape for row in rows})[:4]
        raise ValueError(f"embed_fn gave {len(rows)} rows, shaped {shapes}, for {count} texts")
    return rows


def write_embeddings(embeddings: Embeddings, model: str) -> bytes:
    options, data = embeddings.options, []
    for index, row in enumerate(embeddings.rows):
        if options.dimensions not in (None, len(row)):
            raise BadInput(f"`dimensions` cannot be honoured: this model gives {len(row)}.")
        if not np.isfinite(row).all():
            raise ValueError(f"The embedding of text {index} holds NaN or an infinity")
        is_packed = options.encoding_format == "base64"
        numbers = base64.b64encode(row.tobytes()).decode() if is_packed else row.tolist()
        data.append({"object": "embedding", "index": index, "embedding": numbers})
    count = embeddings.token_count
    usage = None if count is None else {"prompt_tokens": count, "total_tokens": count}
    return msgspec.json.encode(
        {"object": "list", "model": options.model or model, "data": data, "usage": usage}
    )
