"""A handler that waits, as its body says. WAITER picks `async def` or plain functions."""

import asyncio
import ctypes
import json
import os
import threading
import time
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import torch
import uvloop

from stoker_handler import BadInput

kept, ticks = [], []
shared = SimpleNamespace(lock=asyncio.Lock(), connection=None, jobs=None, context=None)


def model_fn(model_dir):
    return torch.nn.Linear(2, 2)


def input_fn(body, content_type, context):
    order = json.loads(body)
    shared.context = context  # As TorchServe's handlers do.
    shared.context.name = order.get("name")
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
        "name": (shared.context if order.get("is_stored") else context).name,
        "request_id": context.request_id,
        "dtype": str(output.dtype),
        "autocast_dtype": str(torch.get_autocast_dtype("cpu")),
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


async def echo(reader, writer):
    while line := await reader.readline():
        await wait(json.loads(line))
        writer.write(line)


async def exchange(order):
    """With a service, on the one connection that all requests share."""
    async with shared.lock:
        if not shared.connection:
            kept.append(service := await asyncio.start_server(echo, "127.0.0.1"))
            shared.connection = await asyncio.open_connection(*service.sockets[0].getsockname())
        reader, writer = shared.connection
        writer.write(json.dumps(order).encode() + b"\n")
        return json.loads(await reader.readline())


async def serve_jobs():
    while True:
        order, future = await shared.jobs.get()
        await wait(order)
        future.set_result(order)


async def hand_over(order):
    if not shared.jobs:
        shared.jobs = asyncio.Queue()
        kept.append(asyncio.create_task(serve_jobs()))
    shared.jobs.put_nowait((order, future := asyncio.get_running_loop().create_future()))
    return await future


pending = {}


async def share(order):
    """Callers with one key await one result."""

    async def work_it_out():
        await wait(order)
        pending[order["key"]].set_result(None)

    if order["key"] not in pending:
        pending[order["key"]] = asyncio.get_running_loop().create_future()
        kept.append(asyncio.create_task(work_it_out()))
    await pending[order["key"]]
    return order


async def in_a_task(function, *arguments):
    return function(*arguments)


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
                with torch.autocast("cpu", torch.float16), torch.no_grad():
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
            case "exchange":
                return await exchange(order)
            case "share":
                return await share(order)
            case "hand_over":
                return await hand_over(order)
            case "refuse" | "group":
                await wait(order)
                async with asyncio.TaskGroup() as group:
                    task = group.create_task(in_a_task(answer, order, model, context))
                return task.result()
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
        with torch.autocast("cpu", torch.float16) if order["do"] == "autocast" else nullcontext():
            block(order)
            return answer(order, model, context)
    finally:
        mark(order, "ended")


asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())
if os.environ.get("WAITER") == "threads":
    torch.set_grad_enabled(False)
    predict_fn = predict_on_a_thread
else:
    predict_fn = predict_as_a_task
