"""Tiny language and sentence models with no script, beside direct calls of their libraries."""

import sys

import numpy as np
import pytest

from stoker.cli._options import EXAMPLES
from stoker_handler._errors import LoadError
from tests.local_handler import Local, request
from tests.text_models import Direct, tiny_model, user

TEXTS = ["red", "a blue sky", "é"]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return Local(tiny_model(tmp_path_factory.mktemp("llama")))


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ({"presence_penalty": 1}, "`presence_penalty`"),
        ({"min_p": 0.1}, "`min_p`"),
        ({"seed": 1, "temperature": 1}, "`seed`"),
        ({"max_tokens": 2048}, "`max_tokens` is 2048"),
        ({"messages": user("x" * 10**6)}, "fewer than 2048 tokens"),
        ({"messages": user([{"type": "image_url"}])}, "only the text"),
        ({"messages": [{**user("a")[0], "function_call": {"name": "f"}}]}, "only the text"),
        ({"messages": user("refuse")}, "do not suit the model: No."),
        ({"messages": user("<stranger>")}, "the model does not"),
        ({"messages": user("\ud800")}, "surrogate"),
    ],
    ids=range(10),
)
def test_a_chat_that_cannot_be_answered_rightly_is_refused(llama, option, words):
    answer = llama.post({"messages": user("a")} | option)
    assert answer.status == 400 and words in answer.message


def test_a_stop_sequence_ends_the_count_too(llama):
    body = {"messages": user("a"), "max_tokens": 30, "seed": 1}
    text = llama.post(body).json["choices"][0]["message"]["content"]
    stop = next(each for each in text if each.isascii())
    reply = llama.post(body | {"stop": stop}).json
    assert reply["choices"][0]["message"]["content"] == text.partition(stop)[0]
    assert reply["usage"]["completion_tokens"] < 30


def test_a_completion_reads_on_from_a_prompt_that_ends_in_sentencepieces_bytes(llama, monkeypatch):
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer(models.BPE({f"<0x{byte:02X}>": byte for byte in range(256)}, []))
    core.decoder = decoders.ByteFallback()
    chat_model = llama.handler._chat_model
    monkeypatch.setattr(chat_model, "_tokenizer", PreTrainedTokenizerFast(tokenizer_object=core))
    tokens = chat_model._lead_in(list("日本語の".encode()))
    assert chat_model._decode([*tokens, *"本".encode()]).endswith("語の本")


@pytest.mark.parametrize(
    ("options", "prompt", "why"),
    [
        ({"generation": {"repetition_penalty": 5.0}}, user("a"), "ignore repetition_penalty"),
        ({"kind": "bloom"}, user("a"), "this model's attention"),
        ({"template": None}, "Once", ""),
    ],
)
def test_other_models_generate_one_at_a_time(tmp_path, caplog, options, prompt, why):
    model = Local(tiny_model(tmp_path, **options))
    model.handler.check_health(model.context)
    reply = model.post({"messages" if why else "prompt": prompt, "max_tokens": 30}).json
    choice, usage = reply["choices"][0], reply["usage"]
    text = choice["message"]["content"] if why else choice["text"]
    got = text, choice["finish_reason"], usage["prompt_tokens"], usage["completion_tokens"]
    assert got == Direct(tmp_path)(prompt, 30) and why in caplog.text


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("bert"), "bert", None, max_position_embeddings=16)


def test_a_sentence_model_embeds_as_its_library_does_and_cuts_nothing(bert, tmp_path):
    from sentence_transformers import SentenceTransformer

    direct = SentenceTransformer(str(bert), prompts={"q": "q: "}, default_prompt_name="q")
    direct.save(str(tmp_path), create_model_card=False)
    bodies = [{"input": TEXTS}, {"input": ["a", "x" * 14]}, {"input": "x" * 13}, {"inputs": "red"}]
    three, too_long, longest, toolkits = Local(tmp_path).batch(*map(request, bodies))
    rows = [each["embedding"] for each in three.json["data"]]
    assert np.allclose(rows, direct.encode(TEXTS), atol=1e-4)
    assert (three.json["usage"]["total_tokens"], longest.json["usage"]["total_tokens"]) == (24, 16)
    assert too_long.message.startswith("`input` 1 has over 16 tokens")
    assert np.allclose(toolkits.json["embeddings"], rows[0], atol=1e-4)


def test_sentence_similarity(bert, monkeypatch):
    monkeypatch.setenv("HF_TASK", "sentence-similarity")
    model = Local(bert)
    scores = model.post({"inputs": {"source_sentence": "red", "sentences": TEXTS}}).json
    assert [score > 0.9999 for score in scores["similarities"]] == [True, False, False]
    for inputs in ("red", {"source_sentence": "red", "sentences": []}, {"sentences": [1]}):
        assert model.post({"inputs": inputs}).status == 400


def test_sentence_ranking(bert, monkeypatch):
    monkeypatch.setenv("HF_TASK", "sentence-ranking")
    model = Local(bert)
    scores = model.post({"inputs": [["red", text] for text in TEXTS]}).json["scores"]
    assert model.post({"inputs": ["red", "red"]}).json == {"scores": pytest.approx(scores[0], 1e-4)}
    ranks = model.post({"inputs": {"query": "red", "texts": TEXTS, "return_documents": True}}).json
    assert ranks == [
        {"index": index, "score": pytest.approx(scores[index], 1e-4), "text": TEXTS[index]}
        for index in np.argsort(scores)[::-1]
    ]
    assert model.post({"inputs": TEXTS}).status == 400


def test_a_missing_library_is_named(bert, monkeypatch):
    monkeypatch.setenv("HF_TASK", "sentence-embeddings")
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.raises(LoadError, match=r"sentence_transformers.*`transformers` extra"):
        Local(bert)


def test_the_example_refuses_what_would_change_its_greedy_text(load):
    script = (EXAMPLES / "generate/code/inference.py").read_text()
    model = load(script + "preload_fn = model_fn = lambda model_dir: (None, None)")
    for penalty, name in ((2, "`repetition_penalty`"), (1, "`max_tokens`")):
        body = {"messages": user("a"), "max_tokens": 9999, "repetition_penalty": penalty}
        assert model.post(body).message.startswith(name)
