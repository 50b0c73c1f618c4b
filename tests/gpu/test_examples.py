"""The examples and a hub model, on the simulated GPU and on the CPU. They download weights."""

import json

import pytest

from stoker.cli._options import EXAMPLES
from tests.harness import PATIENCE_S, PHOTO
from tests.local_handler import JSON

pytestmark = pytest.mark.cuda


@pytest.fixture
def answers(serve, simulated_gpus):
    def on_each_device(model, body, content_type, **environ):
        environs = (environ | simulated_gpus().environ, environ)
        servers = [serve(model, environ=e, deadline_s=PATIENCE_S, wait=False) for e in environs]
        replies = [server.wait_ready().post(body, content_type) for server in servers]
        assert [reply.status for reply in replies] == [200, 200], replies
        assert servers[0].event("preloaded")["stage"] == "model"
        on_gpu, on_cpu = (server.wait_ready().workers()[0]["memory"] for server in servers)
        assert (on_gpu["cuda_peak_mb"] > 1, "cuda_peak_mb" in on_cpu) == (True, False)
        return replies

    return on_each_device


@pytest.mark.parametrize("example", ["segment", "sam2"])
def test_an_example_finds_the_same_regions(answers, example):
    on_gpu, on_cpu = answers(EXAMPLES / example, PHOTO.read_bytes(), "image/jpeg")
    assert len(on_cpu.json["regions"]) > 3
    assert on_gpu.json == on_cpu.json


def test_generate_writes_the_same_text(answers):
    question = json.dumps({"prompt": "What is the capital of France?", "max_new_tokens": 8})
    on_gpu, on_cpu = answers(EXAMPLES / "generate", question, JSON)
    assert b"Paris" in on_gpu.body
    assert on_gpu.body == on_cpu.body


def test_a_hub_model_gives_the_same_labels(answers, tmp_path):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    body = json.dumps({"inputs": ["A joy.", "No."]})
    on_gpu, on_cpu = answers(tmp_path, body, JSON, HF_MODEL_ID=name, HF_TASK="text-classification")
    assert on_gpu.json == [e | {"score": pytest.approx(e["score"], abs=1e-5)} for e in on_cpu.json]
