import asyncio
import base64
import json
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stoker_handler._awaiting import Bridge, event_loop
from stoker_handler._codecs.openai_replies import ChatReply, as_rows
from stoker_handler._codecs.openai_requests import read_chat
from tests.local_handler import request, torchserve_files
from tests.text_models import user

ECHO = """
import json
def model_fn(model_dir): pass
def chat_fn(request, model): return json.dumps(request)
def embed_fn(texts, model): return [[len(text), 0.5] for text in texts]
"""


def call(model, operation, **body):
    sent = request(body)
    sent.operation = operation
    return model.batch(sent)[0]


@pytest.mark.parametrize(
    ("operation", "option"),
    [
        *(("chat", {name: 2}) for name in ("n", "top_logprobs", "stream", "stop", "messages")),
        ("chat", {"tools": [{"type": "function"}]}),
        ("chat", {"tool_choice": "required"}),
        ("chat", {"response_format": {"type": "json_object"}}),
        ("chat", {"temperature": float("nan")}),
        ("chat", {"max_tokens": 0}),
        ("chat", {"messages": None}),
        ("chat", {"messages": [{"role": "user"}]}),
        ("chat", {"messages": user([{"type": "text", "content": "a"}])}),
        ("complete", {"logprobs": 0}),
        ("complete", {"echo": True}),
        ("complete", {"prompt": ["a", "b"]}),
        ("complete", {"prompt": [1, 2]}),
        ("embed", {"input": [[1, 2]]}),
        ("embed", {"input": []}),
        ("embed", {"dimensions": 1}),
        ("embed", {"encoding_format": "int8"}),
        ("embed", {"normalize": True}),
    ],
    ids=str,
)
def test_an_option_that_is_not_honoured_is_named(load, operation, option):
    body = {"chat": {"messages": user("a")}, "complete": {"prompt": "a"}, "embed": {"input": "a"}}
    answer = call(load(ECHO), operation, **body[operation] | option)
    assert answer.status == 400 and answer.message.startswith(f"`{next(iter(option))}`")


def test_chat_fn_gets_one_spelling_of_the_request(load):
    harmless = {"n": 1, "tools": [], "user": "u", "response_format": {"type": "text"}, "own": 1}
    parts = [{"type": "text", "text": each} for each in "ab"]
    body = {"messages": user(parts), "max_completion_tokens": 5.0, **harmless}
    reply = call(load(ECHO), "chat", **body, top_p=None).json
    seen = json.loads(reply["choices"][0]["message"]["content"])
    assert seen == body | {"messages": user("a\nb"), "max_tokens": 5}


def test_a_script_that_looks_up_response_format_gets_it(load):
    model = load(ECHO.replace("dumps(request)", "dumps(request.get('response_format'))"))
    reply = call(model, "chat", messages=user("a"), response_format={"type": "json_object"}).json
    assert json.loads(reply["choices"][0]["message"]["content"]) == {"type": "json_object"}


def test_async_functions_may_give_the_usage_and_the_reason(load):
    source = """
    def model_fn(model_dir): pass
    async def embed_fn(texts, model): return [[1.5]] * len(texts)
    async def chat_fn(request, model):
        yield "a"
        yield {"finish_reason": "length", "usage": {"prompt_tokens": 2, "completion_tokens": 1}}
    """
    model = load(source)
    reply = model.post({"prompt": "a"}).json
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["total_tokens"]) == ("length", 3)
    (row,) = model.post({"input": "a", "encoding_format": "base64"}).json["data"]
    assert base64.b64decode(row["embedding"]) == np.float32(1.5).tobytes()
    assert "`messages` or `prompt` or `input`" in model.post({"inputs": "a"}).message
    assert model.handler.is_async and model.batch_size == 1


def test_embeddings_are_batched_beside_async_chats_and_fail_alone(load):
    model = load("""
    def model_fn(model_dir): pass
    async def chat_fn(request, model): return ""
    def embed_fn(texts, model): return [[int(text), len(texts)] for text in texts]
    """)

    async def embed(*texts):
        calls = (Bridge().call(partial(model.post, {"input": text})) for text in texts)
        answers = await asyncio.gather(*calls, return_exceptions=True)
        return [type(a) is ValueError or a.json["data"][0]["embedding"] for a in answers]

    assert event_loop().run_until_complete(embed("1", "2", "3")) == [[1, 3], [2, 3], [3, 3]]
    assert event_loop().run_until_complete(embed("1", "x", "3")) == [[1, 1], True, [3, 1]]


@pytest.mark.parametrize("more", ["", "def batch_predict_fn(items, model): return items"])
def test_an_embed_fn_that_takes_the_context_sees_only_its_own_caller(load, more):
    model = load(f"""
    def model_fn(model_dir): pass
    def embed_fn(texts, model, context):
        return [[int(context.get_request_header(0, "Who"))] for _ in texts]
    {more}
    """)
    requests = [request({"model": "", "input": "a"}, headers={"Who": who}) for who in "12"]
    batches = [requests] if model.batch_size > 1 else [[each] for each in requests]
    answers = [answer for batch in batches for answer in model.batch(*batch)]
    assert [each.json["data"][0]["embedding"] for each in answers] == [[1], [2]]


@pytest.mark.parametrize("name", ["embed_fn", "batch_predict_fn"])
def test_a_stored_context_gives_a_batch_nobodys_session(load, name):
    model = load("""
    def model_fn(model_dir, context): return context
    def embed_fn(texts, context): return context.session
    def batch_predict_fn(items, context): return context.session
    def input_fn(body, content_type): return body
    """)
    body = {"model": "", "input": "a"} if name == "embed_fn" else {}
    with pytest.raises(RuntimeError, match="no one session"):
        model.batch(request(body), request(body))


@given(
    st.lists(st.text("ab", max_size=3)), st.lists(st.text("ab", min_size=1, max_size=4), max_size=3)
)
def test_text_ends_at_a_stop_sequence_however_it_is_cut(pieces, stops):
    chat = read_chat({"prompt": "", "stop": stops}, is_completion=True)
    text, whole = "".join(ChatReply(chat, pieces, "id", "model").texts()), "".join(pieces)
    assert whole.startswith(text) and not any(stop in text for stop in stops)
    assert text == whole or whole[len(text) :].startswith(tuple(stops))


@pytest.mark.parametrize("rows", [[[1.0]], [1.0, 2.0], torch.ones(2, 3, 4)])
def test_rows_that_do_not_match_the_texts_are_an_error(rows):
    with pytest.raises(ValueError, match="for 2 texts"):
        as_rows(rows, 2)


@pytest.mark.parametrize(
    "files",
    [
        torchserve_files("def handle(data, context): return data and ['answered']"),
        {
            "inference.py": """
            def model_fn(model_dir): pass
            def chat_fn(text): return text
            def transform_fn(model, body, content_type, accept): return chat_fn('answered')
            """
        },
    ],
    ids=["torchserve", "helper"],
)
def test_other_handlers_keep_their_requests_and_refuse_openais_routes(load, files):
    model = load(files)
    assert call(model, "chat", messages=user("a")).status == 404
    assert model.post({"messages": user("a")}).body == b"answered"
