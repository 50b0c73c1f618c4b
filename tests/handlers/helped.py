"""Hands each request's text to a helper, as real handlers do, and answers with what comes back.

$HELPER names the kind. None of them matches answers to requests, so any can give one caller
another's answer if it is interrupted and then trusted. A body is JSON with a `token`, and may have
`work_s`, the path `started` to create, and the path `until` to wait for.
"""

import json
import multiprocessing
import os
import queue
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from tqdm import tqdm

KIND = os.environ.get("HELPER")
broken_by = None


def work(line):
    order = json.loads(line)
    if started := order.get("started"):
        Path(started).touch()
    ends_at = time.monotonic() + order.get("work_s", 0)
    while time.monotonic() < ends_at or not Path(order.get("until", "/")).exists():
        time.sleep(0.001)
    return order["token"]


def in_background(function):
    threading.Thread(target=function, daemon=True).start()


def thread_pool():
    pool, results = ThreadPoolExecutor(1), []

    def ask(line):
        pool.submit(lambda: results.append(work(line))).result()
        return results.pop(0)

    return ask


def queues():
    inbox, outbox = queue.Queue(), queue.Queue()
    in_background(lambda: [outbox.put(work(line)) for line in iter(inbox.get, None)])
    return lambda line: inbox.put(line) or outbox.get()


def _impatient(wait):
    inbox, outbox = queue.Queue(), queue.Queue()
    in_background(lambda: [outbox.put(work(line)) for line in iter(inbox.get, None)])
    return lambda line: inbox.put(line) or wait(outbox)


def queues_with_a_timeout():
    return _impatient(lambda outbox: outbox.get(timeout=CONTEXT.remaining_s))


def queues_that_poll():
    def wait(outbox):
        while outbox.empty():
            if CONTEXT.cancelled:
                return None
            time.sleep(0.001)
        return outbox.get()

    return _impatient(wait)


def over_lines(reader, writer):
    def ask(line):
        print(line, file=writer, flush=True)
        return reader.readline().strip()

    return ask


def child_on_a_pipe():
    child = subprocess.Popen([sys.executable, __file__], stdin=-1, stdout=-1, text=True)
    return over_lines(child.stdout, child.stdin)


def forked_child():
    ours, theirs = multiprocessing.Pipe()

    def serve():
        for line in iter(theirs.recv, None):
            theirs.send(work(line))

    multiprocessing.get_context("fork").Process(target=serve, daemon=True).start()
    return lambda line: ours.send(line) or ours.recv()


def socket_to_a_service():
    stream = socket.create_connection(("127.0.0.1", int(os.environ["SERVICE_PORT"]))).makefile("rw")
    return over_lines(stream, stream)


def lock_without_finally():
    lock = threading.Lock()

    def ask(line):
        lock.acquire()
        token = work(line)
        lock.release()
        return token

    return ask


def progress_bars():
    served = tqdm(desc="Served", mininterval=0)
    guard = threading.Semaphore()

    def ask(line):
        served.update()
        ends_at = time.monotonic() + json.loads(line).get("work_s", 0)
        while time.monotonic() < ends_at:
            for _ in tqdm(range(50), file=sink):
                with guard:
                    pass
        return work(json.dumps(json.loads(line) | {"work_s": 0}))

    sink = Path(os.devnull).open("w")  # noqa: SIM115
    return ask


@cache
def helper():
    return globals()[KIND]()


def model_fn(model_dir, context):
    global CONTEXT
    CONTEXT = context
    if not os.environ.get("HELPER_IS_LAZY"):
        helper()


def transform_fn(model, body, content_type, accept):
    global broken_by
    order = json.loads(body)
    if broken_by := broken_by or order.get("breaks_worker"):
        time.sleep(3600 if broken_by == "hang" else 0)
        raise RuntimeError("an earlier request broke this worker")
    if not order.get("streams"):
        return {"token": helper()(body), "pid": os.getpid()}
    return ({"token": helper()(body)} for _ in range(10**9))


if __name__ == "__main__":
    for line in sys.stdin:
        print(work(line), flush=True)
