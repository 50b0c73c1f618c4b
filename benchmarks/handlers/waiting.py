"""Waits for as many seconds as its body says, as a handler does that fetches its input."""

import asyncio
import os
import time


def model_fn(model_dir):
    return None


async def as_a_task(model, body, content_type, accept):
    try:
        await asyncio.sleep(float(body))
    except asyncio.CancelledError:
        print("cancelled at", time.monotonic())
        raise
    return b"done"


def on_a_thread(model, body, content_type, accept):
    time.sleep(float(body))
    return b"done"


transform_fn = on_a_thread if os.environ.get("PLAIN") else as_a_task
