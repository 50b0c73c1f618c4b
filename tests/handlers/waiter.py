"""A handler that waits, as its body says. WAITER picks `async def` or plain functions."""

import asyncio
import ctypes
import json
import os
import threading
import time
from pathlib import Path

import torch

from stoker_handler import BadInput

kept, ticks = [], []


def model_fn(model_dir):
    return torch.nn.Linear(2, 2)


def input_fn(body, content_type, context):
    order = json.loads(body)
    context.name = order.get("name")
    return order


def mark(order, name):
    if name in order:
        Path(order[name]).touch()


def is_held(order):
    return "until" in order and not Path(order["until"]).exists()


def block(order):
    mark(order, "started")
    while is_held(order):
        time.sleep(0.005)  # blocks


async def wait(order):
    mark(order, "started")
    while is_held(order):
        await asyncio.sleep(0.005)  # waits


def answer(order, model, context):
    print("printed for", order.get("name"))
    kept.append(torch.ones(order.get("leak_mb", 0) * 2**18))
    match order["do"]:
        case "crash":
            ctypes.string_at(0)
        case "raise":
            raise RuntimeError("on purpose")
        case "refuse":
            raise BadInput("on purpose")
    output = model(torch.ones(2))
    return {
        "pid": os.getpid(),
        "thread": threading.get_ident(),
        "name": context.name,
        "request_id": context.request_id,
        "dtype": str(output.dtype),
        "has_graph": output.requires_grad,
        "ticks": len(ticks),
    }


async def tick():
    while True:
        ticks.append(None)
        await asyncio.sleep(0.005)


async def words(order):
    try:
        yield "first "
        await wait(order)
        yield "last"
    finally:
        await asyncio.sleep(0)
        mark(order, "ended")


@torch.inference_mode()
async def in_inference_mode(order, model, context):
    await wait(order)
    return await asyncio.to_thread(answer, order, model, context)


async def predict_as_a_task(order, model, context):
    if order["do"] == "stream":
        return words(order)
    try:
        match order["do"]:
            case "autocast":
                with torch.autocast("cpu"), torch.no_grad():
                    await wait(order)
                    return answer(order, model, context)
            case "decorated":
                return await in_inference_mode(order, model, context)
            case "thread":
                await asyncio.to_thread(block, order)
                await asyncio.sleep(3600)
            case "shield":
                with context.shield():
                    await wait(order)
                    mark(order, "finished")
                await asyncio.sleep(3600)
            case "write":
                with Path(order["file"]).open("w") as file:
                    await wait(order)
                    file.write("whole")
                await asyncio.sleep(3600)
            case "block":
                block(order)
            case "tick":
                kept.append(asyncio.create_task(tick()))
        await wait(order)
        return answer(order, model, context)
    finally:
        mark(order, "ended")


def predict_on_a_thread(order, model, context):
    try:
        if order["do"] == "poll":
            mark(order, "started")
            while not context.cancelled:
                time.sleep(0.005)
        with torch.autocast("cpu", enabled=order["do"] == "autocast"):
            block(order)
            return answer(order, model, context)
    finally:
        mark(order, "ended")


if os.environ.get("WAITER") == "threads":
    torch.set_grad_enabled(False)
    predict_fn = predict_on_a_thread
else:
    predict_fn = predict_as_a_task
