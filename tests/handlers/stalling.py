"""A handler that stalls as its body says. STALLING=async picks `async def` functions."""

import asyncio
import ctypes
import os
import threading
import time

kept = []


def model_fn(model_dir):
    return None


def work(order):
    kept.append(os.urandom(order.get("leak_kb", 0) * 1024))
    time.sleep(order.get("sleep_s", 0))  # sleeps
    # Unlike Python's own sleep, these end early with -1 if a signal comes.
    native = ctypes.CDLL(None).usleep(order.get("native_us", 0))  # native
    with_gil = ctypes.PyDLL(None).usleep(order.get("with_gil_us", 0))  # keeps the GIL
    time.sleep(order.get("work_s", 0))  # works
    return {"results": [native, with_gil], "threads": threading.active_count()}


def words(order):
    for pause_s in order["pauses_s"]:
        time.sleep(pause_s)  # pauses
        yield "word"


async def async_words(order):
    for pause_s in order["pauses_s"]:
        await asyncio.sleep(pause_s)  # awaits a word
        yield "word"


def predict(order, model):
    return words(order) if "pauses_s" in order else work(order)


async def async_predict(order, model):
    await asyncio.sleep(order.get("await_s", 0))  # awaits
    return async_words(order) if "pauses_s" in order else work(order)


def predict_batch(orders, model):
    return [predict(order, model) for order in orders]


async def async_predict_batch(orders, model):
    return [await async_predict(order, model) for order in orders]


is_async = "async" in os.environ.get("STALLING", "")
predict_fn = async_predict if is_async else predict
if "batch" in os.environ.get("STALLING", ""):
    batch_predict_fn = async_predict_batch if is_async else predict_batch
