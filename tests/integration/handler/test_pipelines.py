"""Real transformers models with no script, beside direct calls. The first run downloads them."""

import base64
import json
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from PIL import Image

from stoker_handler._errors import LoadError
from tests.harness import PHOTO
from tests.local_handler import CSV, JSON, JSON_LINES, Local, request, write_files

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TEXTS = ["A joy.", "It was neither as long nor as dull as I had feared, but it came close.", "No."]


def download(name):
    return Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.safetensors"]))


def direct(task, folder):
    from transformers import pipeline

    return pipeline(task, model=str(folder), device="cpu")


def approximately(labels):
    return [each | {"score": pytest.approx(each["score"], abs=1e-4)} for each in labels]


@pytest.fixture(scope="module")
def classify():
    return direct("text-classification", download(SENTIMENT))


@pytest.fixture(scope="module")
def sentiment():
    return Local(download(SENTIMENT), batch_size=8)


@pytest.fixture(scope="module")
def resnet():
    return Local(download("microsoft/resnet-50"), batch_size=8)


def test_a_hub_model_is_served_from_its_variables_and_pre_forked(serve, tmp_path, classify):
    server = serve(tmp_path, environ={"HF_MODEL_ID": SENTIMENT, "HF_TASK": "text-classification"})
    preloaded = server.event("preloaded")
    assert (preloaded["dialect"], preloaded["stage"]) == ("huggingface", "model")
    reply = server.post(json.dumps({"inputs": TEXTS}), JSON)
    assert reply.json == approximately(classify(TEXTS))
    assert reply.json[0]["label"] == "POSITIVE"


def test_parameters_csv_and_lines_reach_the_pipeline(sentiment, classify):
    answer = sentiment.post({"inputs": TEXTS[0], "parameters": {"top_k": 2}})
    assert answer.json == approximately(classify(TEXTS[0], top_k=2))
    table = sentiment.post("inputs\nA joy.\nNo.", CSV, CSV).body.decode().splitlines()
    assert [row.split(",")[0] for row in table] == ["label", "POSITIVE", "NEGATIVE"]
    lines = sentiment.post("\n".join(json.dumps({"inputs": text}) for text in TEXTS), JSON_LINES)
    assert list(map(json.loads, lines.body.splitlines())) == [
        approximately(classify(text)) for text in TEXTS
    ]


@pytest.mark.parametrize("parameters", [{}, {"top_k": None}])
def test_a_batch_is_one_pass_with_the_same_answers(sentiment, classify, parameters):
    requests = [request({"inputs": text, "parameters": parameters}) for text in TEXTS]
    with torch.profiler.profile() as profile:
        answers = sentiment.batch(*requests)
    assert [event.name for event in profile.events()].count("aten::embedding") == 2
    assert [each.json for each in answers] == [
        approximately(classify(text, **parameters)) for text in TEXTS
    ]


@pytest.mark.parametrize("task", ["token-classification", "fill-mask"])
def test_the_other_batched_tasks_answer_as_they_do_alone(monkeypatch, task):
    """Their heads are untrained on these weights, which a comparison does not mind."""
    monkeypatch.setenv("HF_TASK", task)
    torch.manual_seed(0)
    model = Local(download(SENTIMENT), batch_size=8)
    bodies = [{"inputs": f"{text} [MASK]"} for text in TEXTS]
    alone = [model.post(body).json for body in bodies]
    assert all(alone)
    assert [each.json for each in model.batch(*map(request, bodies))] == [
        *map(approximately, alone)
    ]


@pytest.mark.parametrize("body", [{"inputs": "word " * 600}, {"inputs": 5}, {"input": "x"}, {}])
def test_an_input_that_the_pipeline_cannot_take_fails_alone(sentiment, body):
    answers = sentiment.batch(request(body), request({"inputs": "Good."}))
    assert [answer.status for answer in answers] == [400, 200]


def test_resnet_names_what_is_in_a_photograph(resnet):
    expected = direct("image-classification", download("microsoft/resnet-50"))(Image.open(PHOTO))
    assert expected[0]["label"] == "espresso"
    as_body = request(PHOTO.read_bytes(), "image/jpeg")
    as_text = request({"inputs": base64.b64encode(PHOTO.read_bytes()).decode()})
    answers = [*resnet.batch(as_body), *resnet.batch(as_body, as_text)]
    assert [answer.json for answer in answers] == [approximately(expected)] * 3


@pytest.mark.parametrize("inputs", [str(PHOTO), [str(PHOTO)], {"image": str(PHOTO)}])
def test_a_caller_cannot_make_the_pipeline_open_a_path(resnet, inputs):
    answer = resnet.post({"inputs": inputs})
    assert answer.status == 400
    assert "URLs and paths are not opened" in answer.message


@pytest.mark.parametrize(
    ("architecture", "task", "message"),
    [
        ("BertModel", "", "BertModel, does not tell the task. Set HF_TASK"),
        ("BertModel", "text-clasification", "Unknown task.*text-classification"),
        ("BertForQuestionAnswering", "", "no question-answering pipeline.*transformers<5"),
    ],
)
def test_a_task_that_cannot_be_served_is_explained(
    tmp_path, monkeypatch, architecture, task, message
):
    monkeypatch.setenv("HF_TASK", task)
    write_files(tmp_path, {"config.json": json.dumps({"architectures": [architecture]})})
    with pytest.raises(LoadError, match=message):
        Local(tmp_path)
