"""A batching puppet. An item may carry a `value` to double, or an order for the whole batch."""

import json
import logging
import os

import puppet
import torch
from puppet import model_fn  # noqa: F401

from stoker_handler import BadInput


def input_fn(body, content_type):
    if content_type == "text/broken":
        raise KeyError(content_type)
    if content_type == "application/octet-stream":
        return {"value": torch.frombuffer(body, dtype=torch.uint8).add_(1).item()}  # In place.
    if content_type == "text/chatty":
        print("printed", body.decode())
        logging.info("logged %s", body.decode())
        return {}
    if content_type == "text/forking":
        if child := os.fork():
            os.waitpid(child, 0)
            puppet.predict_fn(json.loads(body), None, None)
        return {}  # The child gets here too.
    return {"value": float(body)} if content_type == "text/plain" else json.loads(body)


def batch_predict_fn(items, model, context):
    if len(items) > min(item.get("fits", len(items)) for item in items):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
    if items[0].get("do") == "give_a_dict":
        return {"labels": [1]}
    results = []
    for item in items:
        value, _ = item.pop("value", 0), item.pop("fits", None)
        if item.get("do") == "refuse":
            results.append(BadInput("this item is no good"))
        elif item.get("do") == "bulky":
            results.append({"batch_size": len(items), "is_bulky": True})
        elif "stream" in item.get("do", ""):
            results.append(puppet.predict_fn(item, model, context))
        else:
            puppet.predict_fn({"do": "identify"} | item, model, context)
            results.append({"double": value * 2, "batch_size": len(items), "pid": os.getpid()})
    return results


def output_fn(result, accept, context):
    if isinstance(result, dict) and result.get("is_bulky") and result["batch_size"] > 1:
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 1.00 GiB.")
    if context.custom_attributes:
        context.custom_attributes = context.custom_attributes
    return (str(result["double"]), accept) if accept == "text/plain" else result
