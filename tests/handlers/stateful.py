"""Keeps state as ordinary handlers do, with no thought for being interrupted.

$STATE names the kind, and $OUT is a folder that outlives workers. A body is JSON with a `token`,
which is the right answer, and may have what tests/handlers/helped.py's `work` takes.
"""

import json
import os
import sqlite3
import tempfile
import time
from functools import cache
from pathlib import Path

KIND, OUT = os.environ["STATE"], Path(os.environ["OUT"])
keys, values, weights = [], [], None


def work(order):
    if started := order.get("started"):
        Path(started).touch()
    ends_at = time.monotonic() + order.get("work_s", 0)
    while time.monotonic() < ends_at or not Path(order.get("until", "/")).exists():
        time.sleep(0.001)


def cache_in_two_lists(order, scratch):
    if len(keys) > 100:
        del keys[:50], values[:50]
    if order["token"] not in keys:
        keys.append(order["token"])
        work(order)
        values.append(order["token"])
    return values[keys.index(order["token"])]


def lazy_load(order, scratch):
    global weights
    if weights is None or order.get("work_s"):
        weights = {"scale": 0}
        work(order)
        weights["scale"] = 1
    return order["token"] * weights["scale"]


@cache
def database():
    connection = sqlite3.connect(":memory:")
    connection.executescript("create table accounts (cents); insert into accounts values (0), (0)")
    return connection


def transaction(order, scratch):
    database().execute("update accounts set cents = cents - 1 where rowid = 1")
    work(order)
    database().execute("update accounts set cents = cents + 1 where rowid = 2")
    database().commit()
    return order["token"] + database().execute("select sum(cents) from accounts").fetchone()[0]


def cache_file(order, scratch):
    path = OUT / "table"
    if not path.exists() or order.get("work_s"):
        with path.open("w") as file:
            print(1, file=file, flush=True)
            work(order | {"work_s": min(order.get("work_s", 0), 0.7)})
            print(-1, file=file)
    return order["token"] + sum(map(int, path.read_text().split()))


def scratch_folder(order, scratch):
    with Path(scratch, "upload").open("a") as upload:
        upload.write(str(order["token"]))
        work(order)
    token = int(Path(scratch, "upload").read_text())
    Path(scratch, "upload").unlink()
    return token


def model_fn(model_dir):
    return tempfile.mkdtemp() if KIND == "scratch_folder" else None


def transform_fn(scratch, body, content_type, accept):
    return {"token": globals()[KIND](json.loads(body), scratch), "pid": os.getpid()}
