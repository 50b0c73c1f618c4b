"""An inference.py whose request's text picks what goes wrong."""

import ctypes
import os
import time
from pathlib import Path

import torch

LOAD_S = 2
kept = []


def model_fn(model_dir):
    started_at = time.monotonic()
    weights = torch.load(Path(model_dir, "weights.pt"))
    time.sleep(max(0, started_at + LOAD_S - time.monotonic()))
    return weights


def tokens():
    while True:
        time.sleep(0.002)
        yield b"token"


def transform_fn(model, body, content_type, accept, context=None):
    if body == b"stream":
        return tokens(), "text/plain"
    while body == b"poll" and not context.cancelled:
        sum(range(1000))
    if body == b"spin":
        while True:
            sum(range(1000))
    if body == b"hold the GIL":
        mutex = ctypes.create_string_buffer(64)
        for _ in range(2):
            ctypes.PyDLL(None).pthread_mutex_lock(mutex)
    while body == b"swallow":
        try:
            while True:
                try:  # noqa: SIM105
                    time.sleep(60)
                except BaseException:
                    pass
        except BaseException:
            pass
    if body == b"linger":
        time.sleep(0.6)
    if body == b"crash":
        os._exit(1)
    if body == b"leak":
        kept.append(torch.ones(50 * 2**20, dtype=torch.uint8))
    return str(os.getpid()), "text/plain"
