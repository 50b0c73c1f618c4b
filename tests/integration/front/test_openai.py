"""OpenAI's own client, against a script and against a chat model with no script."""

import json
import select
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.harness import PATIENCE_S, make_model, wait_for
from tests.text_models import Direct, Watched, ask, tiny_model, user

JSON = "application/json"
either_way = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client's word for completions.


def client_of(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", timeout=PATIENCE_S)


def pid_of(server):
    def ready():
        return [w["pid"] for w in server.workers() if w["state"] in ("idle", "busy")]

    return wait_for(ready, "a worker")[0]


@pytest.fixture(scope="module")
def scripted(serve_for_module):
    return serve_for_module("talker")


@pytest.fixture(scope="module")
def client(scripted):
    with client_of(scripted) as client:
        yield client


@either_way
@pytest.mark.parametrize("prompt", ["a b é", user("a b é")], ids=["completion", "chat"])
def test_a_chat_fn_answers_on_both_routes(client, prompt, stream):
    assert ask(client, prompt, None, stream=stream) == ("a b é ", "stop")


def test_the_clients_stream_helper_puts_a_message_together(client):
    with client.chat.completions.stream(model="any", messages=user("a b")) as stream:
        reply = stream.get_final_completion()
    assert (reply.model, reply.choices[0].message.role) == ("any", "assistant")
    assert reply.choices[0].message.content == "a b "


def test_the_model_is_listed_for_openai_and_kserve(scripted, client):
    assert [each.id for each in client.models.list()] == scripted.get("/v1/models").json["models"]
    assert len(client.models.list().data) == 1


def test_invocations_serves_openais_requests_and_the_scripts_own(scripted):
    def post(**body):
        return scripted.post(json.dumps(body), JSON)

    assert post(messages=user("hi")).json["choices"][0]["message"]["content"] == "hi "
    assert post(messages=user("hi"), stream=True).body.endswith(b"\n\ndata: [DONE]\n\n")
    assert post(model="", input="four").json["data"][0]["embedding"] == [4, 1]
    assert post(input="four").json == {"own": '{"input": "four"}'}


@either_way
def test_a_refusal_has_openais_shape(client, stream):
    for text, options, name in [("refuse", {}, "messages"), ("hi", {"n": 2}, "n")]:
        with pytest.raises(openai.BadRequestError) as refusal:
            ask(client, user(text), None, stream=stream, **options)
        error = refusal.value
        assert (error.type, error.code, error.param) == ("invalid_request_error", "bad_input", name)
        assert error.request_id == error.body["request_id"]


def test_the_fronts_own_errors_have_that_shape_too(scripted):
    assert scripted.get("/v1/embeddings").error["type"] == "invalid_request_error"


@pytest.mark.parametrize(("word", "code"), [("fail", "handler_error"), ("crash", "worker_died")])
def test_a_failure_is_not_retried_and_in_mid_stream_is_an_event(scripted, client, word, code):
    with pytest.raises(openai.InternalServerError) as failure:
        ask(client, user(word), None)
    assert failure.value.response.request.headers["x-stainless-retry-count"] == "0"
    chunks = client.chat.completions.create(model="", messages=user(f"a {word}"), stream=True)
    assert next(chunks).choices[0].delta.content == "a "
    with pytest.raises(openai.APIError) as late_failure:
        next(chunks)
    assert failure.value.code == late_failure.value.code == code


def test_a_caller_that_presses_stop_costs_no_worker(scripted, client):
    ask(client, user("a"), None)
    pid = pid_of(scripted)
    with client.chat.completions.create(model="", messages=user("forever"), stream=True) as chunks:
        next(chunks)
    with pytest.raises(openai.InternalServerError, match="504"):
        hurry = {"X-Amzn-SageMaker-Custom-Attributes": "deadline_ms=200"}
        ask(client, user("forever"), None, extra_headers=hurry)
    ask(client, user("a"), None)
    assert pid_of(scripted) == pid


def test_embeddings_share_a_call_and_each_caller_gets_its_own_rows(scripted, client, tmp_path):
    def embed(texts, **options):
        return [
            each.embedding
            for each in client.embeddings.create(model="", input=texts, **options).data
        ]

    gate = tmp_path / "gate"
    with ThreadPoolExecutor(5) as pool:
        pool.submit(embed, str(gate))
        wait_for(gate.exists)
        calls = [
            pool.submit(embed, ["a", "bb"]),
            pool.submit(embed, "ccc", encoding_format="float"),
            pool.submit(ask, client, user("hi"), None),
        ]
        scripted.wait_queue(3)
        endless = scripted.send(json.dumps({"messages": user("forever")}), JSON)
        scripted.wait_queue(4)
        gate.unlink()
        assert [call.result() for call in calls] == [[[1, 3], [2, 3]], [[3, 3]], ("hi ", "stop")]
        assert not select.select([endless.connection.sock], [], [], 0)[0]  # None waited for it.
        endless.leave()


def test_plain_chats_in_a_batch_run_one_after_another(scripted, client, tmp_path):
    gate, texts = tmp_path / "gate", ["a b c ", "d e f ", "g h i "]
    with ThreadPoolExecutor(4) as pool:
        pool.submit(client.embeddings.create, model="", input=str(gate))
        wait_for(gate.exists)
        calls = [pool.submit(ask, client, user(text), None, stream=True) for text in texts]
        scripted.wait_queue(3)
        gate.unlink()
        assert [call.result()[0] for call in calls] == texts


def test_in_a_store_the_request_names_its_model(serve, tmp_path):
    make_model(tmp_path / "talker", "talker")
    with client_of(serve(tmp_path, multi_model=True)) as client:
        for size in (1, 3_000_000):
            assert client.embeddings.create(model="talker", input="x" * size).data[0].embedding == [
                size,
                1,
            ]
        assert [each.id for each in client.models.list()] == ["talker"]
        for name, refusal in (("", openai.BadRequestError), ("other", openai.NotFoundError)):
            with pytest.raises(refusal):
                client.embeddings.create(model=name, input="x")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("checkpoint"))


@pytest.fixture(scope="module")
def direct(checkpoint):
    return Direct(checkpoint)


@pytest.fixture(scope="module")
def watched(checkpoint, tmp_path_factory):
    return Watched(checkpoint, tmp_path_factory.mktemp("watched"))


@pytest.fixture(scope="module")
def scriptless(serve_for_module, watched):
    return serve_for_module(watched.model, environ=watched.environ, kv_cache_tokens=1024, threads=1)


@pytest.fixture(scope="module")
def chat(scriptless):
    with client_of(scriptless) as client:
        yield client


@either_way
def test_chats_get_transformers_own_text_and_counts_among_others(chat, direct, stream):
    prompts = [*(user(f"Say {number}" * number) for number in range(1, 6)), user("j"), "Once"]
    expected = [direct(prompt, 60) for prompt in prompts]
    assert {reason for _, reason, *_ in expected} == {"stop", "length"}
    with ThreadPoolExecutor(8) as pool:
        sampled = pool.submit(ask, chat, prompts[0], 60, temperature=2)
        assert list(pool.map(lambda each: ask(chat, each, 60, stream=stream), prompts)) == expected
        assert sampled.result() != expected[0]


def test_the_pipeline_still_answers_beside_them(scriptless, direct):
    body = {"inputs": "Once", "parameters": {"do_sample": False, "max_new_tokens": 5}}
    (answer,) = scriptless.post(json.dumps(body), JSON).json
    assert answer["generated_text"] == "Once" + direct("Once", 5)[0]
    assert scriptless.event("preloaded")["stage"] == "model"


def test_a_prompt_that_is_too_long_is_refused_not_cut(chat):
    with pytest.raises(openai.BadRequestError, match="1024 tokens") as refusal:
        ask(chat, user("x" * 1024), None, stream=True)
    assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "messages")


def test_a_route_that_the_model_cannot_serve_says_what_it_needs(chat):
    with pytest.raises(openai.NotFoundError, match="embed_fn"):
        chat.embeddings.create(model="", input="a")


def test_stop_ends_a_generation_on_the_same_worker(scriptless, chat, direct, watched):
    endless = {"model": "", "messages": user("f"), "temperature": 0, "max_tokens": 900}
    assert direct(user("f"), 900)[1] == "length"
    pid, before = pid_of(scriptless), len(watched.steps())
    (watched.folder / "slow").touch()
    with chat.chat.completions.create(**endless, stream=True) as chunks:
        next(chunks)
        other = chat.chat.completions.create(**endless | {"max_tokens": 9}, stream=True)
    text = "".join(each.choices[0].delta.content or "" for each in other)
    assert text == direct(user("f"), 9)[0]
    hurry = {"X-Amzn-SageMaker-Custom-Attributes": "deadline_ms=200"}
    for_pipeline = {"inputs": "a", "parameters": {"min_new_tokens": 900, "max_new_tokens": 900}}
    for body in (endless, for_pipeline):
        assert scriptless.post(json.dumps(body), JSON, headers=hurry).status == 504
    wait_for(lambda: ask(chat, user("a"), 3) and watched.steps()[-1][1] == 1, "a chat to be alone")
    (watched.folder / "slow").unlink()
    assert len(watched.steps()) - before < 900 and pid_of(scriptless) == pid


@pytest.mark.parametrize("how", ["raise", "exit"])
def test_a_worker_whose_engine_has_died_is_replaced(scriptless, chat, direct, watched, how):
    pid = pid_of(scriptless)
    watched.fail_next_step(how)
    with pytest.raises(openai.InternalServerError, match="generation thread"):
        ask(chat, user("a"), 5)
    assert ask(chat, user("a"), 5) == direct(user("a"), 5)
    assert pid_of(scriptless) != pid


def test_an_engine_that_dies_at_every_chat_fails_the_ping(scriptless, chat, watched):
    """It comes last, since it leaves the server dead."""
    (watched.folder / "broken").touch()
    with pytest.raises(openai.InternalServerError):
        ask(chat, user("a"), 5)
    wait_for(lambda: scriptless.ping() == 503, "/ping to fail")
    assert "generation thread" in scriptless.event("start_failed")["message"]
