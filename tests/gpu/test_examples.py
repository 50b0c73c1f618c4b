"""The examples and a hub model, on the simulated GPU and on the CPU. They download weights."""

import base64
import json

import pytest

from stoker.cli._options import EXAMPLES
from tests.harness import PATIENCE_S, PHOTO
from tests.local_handler import JSON, write_files
from tests.manual import Terminal, blocks, commands

pytestmark = pytest.mark.cuda
SESSION = "X-Amzn-SageMaker-Session-Id"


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


def test_a_click_in_a_session_finds_what_a_whole_request_does(serve, simulated_gpus):
    def call(session_id="NEW_SESSION", **fields):
        return server.post(json.dumps(fields), JSON, headers={SESSION: session_id})

    settings = {"deadline_s": PATIENCE_S, "max_requests": 2}
    server = serve(EXAMPLES / "sam2", environ=simulated_gpus().environ, **settings)
    image, points = base64.b64encode(PHOTO.read_bytes()).decode(), [[290, 150]]
    whole = call(image=image, points=points).json
    session_id = call(image=image, session="open").headers["X-Amzn-SageMaker-New-Session-Id"]
    assert call(session_id, points=[[-1, 0]]).status == 400
    assert [call(session_id, points=points).json for _ in range(2)] == [whole, whole]
    assert call(session_id, session="close").json["regions"] == []
    assert call(session_id, points=points).error["code"] == "session_not_found"


def test_the_manuals_clicks_give_a_picture(serve, tmp_path):
    terminal = Terminal(tmp_path, serve)
    terminal.run("stoker serve --example sam2")  # As `make serve-sam2` does.
    terminal.run_python(blocks("how-to/keep-state-between-calls.md", "python")[1])
    assert (tmp_path / "clicks.png").read_bytes().startswith(b"\x89PNG")


def test_the_manuals_chat_is_answered(serve, tmp_path):
    terminal, page = Terminal(tmp_path, serve), "how-to/serve-openai-clients.md"
    terminal.run(*commands(page))
    assert "Paris" in terminal.run_python(blocks(page, "python")[0])


METAS_PREDICTOR = """
    import hashlib, io, json, os
    import numpy as np
    from PIL import Image
    from sam2.build_sam import build_sam2
    from sam2.sam2_image_predictor import SAM2ImagePredictor

    def model_fn(model_dir):
        return build_sam2("configs/sam2.1/sam2.1_hiera_t.yaml")

    def transform_fn(model, body, content_type, accept, context):
        if content_type == "image/jpeg":
            predictor = context.open_session()["predictor"] = SAM2ImagePredictor(model)
            predictor.set_image(Image.open(io.BytesIO(body)))
            return {}
        predictor = context.session["predictor"]
        masks, scores, logits = predictor.predict(np.array([json.loads(body)]), np.array([1]))
        return {
            "mask": hashlib.sha256(masks.tobytes() + logits.tobytes()).hexdigest(),
            "device": predictor.get_image_embedding().device.type,
            "shares_the_model": predictor.model is model,
        }
"""


def test_metas_predictor_gives_the_same_mask_after_a_recycle(serve, simulated_gpus, tmp_path):
    model = write_files(tmp_path, {"code/inference.py": METAS_PREDICTOR})
    server = serve(model, environ=simulated_gpus().environ, deadline_s=PATIENCE_S, max_requests=3)
    opened = server.post(PHOTO.read_bytes(), "image/jpeg")
    headers = {SESSION: opened.headers["X-Amzn-SageMaker-New-Session-Id"]}
    points = "[290, 150]", "[20, 380]", "[290, 150]"
    before, elsewhere, after = (server.post(each, JSON, headers=headers) for each in points)
    assert before.json == after.json != elsewhere.json
    assert (after.json["device"], after.json["shares_the_model"]) == ("cuda", True)
    workers = [
        server.event("request", request_id=each.request_id)["worker"] for each in (before, after)
    ]
    assert workers[0] != workers[1]
