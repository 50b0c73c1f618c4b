"""Saves each request's text in every way that counts on an orderly exit. $OUT is where."""

import atexit
import gzip
import logging.handlers
import os
import shutil
import tempfile
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

OUT = Path(os.environ["OUT"])
POOL = ThreadPoolExecutor(1)
seen = []


def append(name, text):
    with (OUT / name).open("a") as file:
        file.write(text)


class Buffer(list):
    def __del__(self):
        append("destructor", "".join(self))


def rewrite_summary():
    if (OUT / "summary").exists():
        (OUT / "summary").unlink()
    (OUT / "summary").write_text("".join(seen))


def rewrite_checkpoint():
    shutil.rmtree(OUT / "checkpoint")
    (OUT / "checkpoint").mkdir()
    (OUT / "checkpoint" / seen[-1].strip()).touch()


def model_fn(model_dir):
    needed = [Path(tempfile.gettempdir(), "made at load")]
    needed[0].touch()
    atexit.register(lambda: append("hook", "".join(seen)))
    atexit.register(rewrite_summary)
    (OUT / "checkpoint").mkdir(exist_ok=True)
    atexit.register(rewrite_checkpoint)
    table = (OUT / "table").open("a")
    table.write("header\n")
    logger = logging.Logger("audit")
    logger.addHandler(logging.handlers.MemoryHandler(99, target=logging.FileHandler(OUT / "log")))
    return table, logger, Buffer(), needed


@cache
def archives():
    name = OUT / str(os.getpid())
    return gzip.open(f"{name}.gz", "wt"), zipfile.ZipFile(f"{name}.zip", "w")


def slowly(name, line):
    time.sleep(0.1)
    append(name, line)


def transform_fn(model, body, content_type, accept):
    table, logger, buffer, needed = model
    line = body.decode() + "\n"
    if body == b"start a thread for good":
        threading.Thread(target=time.sleep, args=(3600,)).start()
        atexit.register(time.sleep, 3600)
    table.write(line)
    logger.warning(body.decode())
    buffer.append(line)
    seen.append(line)
    archives()[0].write(line)
    archives()[1].writestr(body.decode(), "")
    POOL.submit(slowly, "pool", line)
    threading.Thread(target=slowly, args=("thread", line)).start()
    return [path.exists() for path in needed]
