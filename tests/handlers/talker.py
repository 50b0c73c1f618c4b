"""OpenAI's functions, as plain code, beside a predict_fn."""

import os
import time
from pathlib import Path

from stoker_handler import BadInput


def model_fn(model_dir):
    return []


def chat_fn(request, model):
    model[:] = request["messages"][-1]["content"].split()  # Like llama.cpp, it has one state.
    for word in model:
        if word == "refuse":
            raise BadInput("`messages` will not do.")
        if word == "fail":
            raise RuntimeError("out of words")
        if word == "crash":
            os._exit(1)
        while word == "forever":
            time.sleep(0.005)
            yield "and on "
        yield word + " "


def embed_fn(texts, model):
    if texts[0].startswith("/"):
        Path(texts[0]).touch()
        while Path(texts[0]).exists():
            time.sleep(0.005)
    if "fail" in texts:
        raise RuntimeError("no such row")
    return [[len(text), len(texts)] for text in texts]


def input_fn(body, content_type):
    return body


def predict_fn(data, model):
    return {"own": data}
