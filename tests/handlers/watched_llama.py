"""A checkpoint's own model code, which notes each step in a file and can be slow or fail."""

import os
import sys
import threading
import time
from pathlib import Path

from transformers import LlamaForCausalLM

FOLDER = Path(os.environ["WATCH_FOLDER"])


def before_step(embedding, arguments):
    for name, fail in (("raise", lambda: 1 / 0), ("exit", sys.exit)):
        if (FOLDER / name).exists():
            (FOLDER / name).unlink()
            fail()
    if (FOLDER / "broken").exists() and threading.current_thread() is not threading.main_thread():
        raise RuntimeError("every step on a thread fails")
    if (FOLDER / "slow").exists():
        time.sleep(0.05)
    with (FOLDER / "steps").open("a") as steps:
        print(time.monotonic(), arguments[0].numel(), file=steps)


class WatchedLlama(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.model.embed_tokens.register_forward_pre_hook(before_step)
