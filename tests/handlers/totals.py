"""Keeps a running total in each session, and whatever else its body asks for."""

import ctypes
import json
import os
import threading
import time
from pathlib import Path

import numpy as np
import torch

from stoker_handler import BadInput


class Predictor:
    """As SAM 2's is: it holds the model, a TorchScript module and a caller's data."""

    def __init__(self, model):
        self.model, self.layer, self.weight = model, model[0], model[0].weight
        self.scale = torch.jit.script(torch.nn.Hardtanh(0.0, 2.0))
        self.features = torch.zeros(4)
        self.view = self.features[:2]
        self.array = np.zeros(4)
        self.tail = self.array[2:]


def model_fn(model_dir):
    return {"net": torch.nn.Sequential(torch.nn.Linear(1000, 1000))}


def input_fn(body, content_type):
    return json.loads(body)


def add_later(session, gate):
    while not Path(gate).exists():
        time.sleep(0.005)
    session["total"] += 100


def predict_fn(order, model, context):
    do = order["do"]
    if do == "open":
        session = context.open_session()
        session["total"] = torch.zeros(1)
        session["ballast"] = torch.ones(order.get("mb", 0) * 2**18)
        if order.get("predictor"):
            session["predictor"] = Predictor(model["net"])
            model["net"].append(torch.nn.LeakyReLU(0.5))  # As a head that is loaded on first use.
            session["head"] = model["net"][-1]
        if "later" in order:
            threading.Thread(target=add_later, args=(session, order["later"]), daemon=True).start()
        if order.get("lock"):
            session["lock"] = threading.Lock()
    if "started" in order:
        Path(order["started"]).touch()
    while "until" in order and not Path(order["until"]).exists():
        time.sleep(0.005)
    if order.get("fail"):
        raise BadInput("on purpose")
    if do == "crash":
        ctypes.string_at(0)
    reply = {} if order.get("is_quiet") else {"pid": os.getpid(), "id": context.session_id}
    with torch.inference_mode():
        session = context.session
    if session is not None:
        session["total"] += order.get("add", 0)
        reply |= {"total": int(session["total"]), "ballast": int(session["ballast"].numel())}
        if predictor := session.get("predictor"):
            net = model["net"]
            predictor.features += 1
            predictor.array += 1
            reply["tail"], reply["head"] = predictor.tail.tolist(), session["head"].negative_slope
            reply["view"] = predictor.scale(predictor.view).tolist()
            reply["is_shared"] = predictor.model is net and predictor.layer is net[0]
            reply["is_shared"] &= predictor.weight is net[0].weight
    if do == "close":
        context.close_session()
    return reply
