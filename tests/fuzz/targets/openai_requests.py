"""Any body is one of OpenAI's requests, whose reply is JSON, or gets a 400."""

import json
from contextlib import suppress

from stoker_handler._codecs.json_ import read_json
from stoker_handler._codecs.openai_replies import ChatReply, as_rows, write_embeddings
from stoker_handler._codecs.openai_requests import BEYOND_TEXT, read_chat, read_embeddings
from stoker_handler._errors import BadInput
from stoker_handler._protocol import HandlerRequest

_PARTS = [{"type": "text", "text": "a"}, {"type": "text", "text": "b\n\ndata: c"}]
SEEDS = [
    json.dumps(each).encode()
    for each in (
        {"messages": [{"role": "user", "content": _PARTS}], "stop": ["b", ""], "n": 1},
        {"prompt": ["é"], "stream_options": {"include_usage": True}, "max_tokens": 2, "top_p": 0.5},
        {"model": "\ud800", "prompt": "a", "temperature": float("nan"), "logprobs": 0},
        {"input": ["a", "b"], "encoding_format": "base64", "dimensions": 1, "user": None},
    )
]


def check(data):
    for is_completion in (False, True):
        with suppress(BadInput):
            chat = read_chat(read_json(data), is_completion=is_completion)
            chat.refuse(BEYOND_TEXT)
            said = [each.get("content") for each in chat.body["messages"]]
            reply = ChatReply(chat, [each for each in said if isinstance(each, str)], "id", "model")
            *events, last, rest = b"".join(reply.events()).split(b"\n\n")
            assert (last, rest) == (b"data: [DONE]", b"")
            assert all(json.loads(event.removeprefix(b"data: "))["choices"] for event in events)
    with suppress(BadInput):
        embeddings = read_embeddings(read_json(data), HandlerRequest("id", bytearray(), {}))
        count = len(embeddings.options.input)
        embeddings.rows = as_rows([[0.5]] * count, count)
        assert len(json.loads(write_embeddings(embeddings, "model"))["data"]) == count
