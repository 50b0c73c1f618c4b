"""Does whatever a request names: {"do": "spin", "started": PATH, ...}.

Tests follow it through files. It creates `started` on entry, and those actions that take `until`
go on until that file exists, so no test depends on how fast the machine is.
"""

import asyncio
import contextlib
import ctypes
import gc
import json
import logging
import mmap
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

MB = 2**20
LOADED_IN = None
kept = []
watched = []
pools = {}
MAY_LOOK = threading.Event()


def model_fn(model_dir):
    global LOADED_IN
    LOADED_IN = os.getpid()
    return "model"


def input_fn(body, content_type):
    if content_type == "application/json":
        return json.loads(body)
    return {"do": "echo", "body": body}


def predict_fn(order, model, context):
    arguments = dict(order)
    if started := arguments.pop("started", None):
        Path(started).touch()
    return globals()[arguments.pop("do")](context, **arguments)


def output_fn(result, accept):
    return identify(None) if result is None else result


def waiting(until):
    return not (until and Path(until).exists())


# Good behaviour.


def identify(context):
    return {"pid": os.getpid(), "loaded_in": LOADED_IN}


def echo(context, body):
    return body, "application/octet-stream"


def give_bytes(context, size_mb):
    return echo(context, filled(size_mb))


def say(context, text):
    return {"text": text}


def recall(context):
    return {"answer": 42}


def evaluate(context, expression):
    return {"value": eval(expression), "pid": os.getpid()}


def give(context, expression):
    return eval(expression)


def draw(context):
    return {"torch": torch.rand(1).item(), "numpy": np.random.rand(), "python": random.random()}


def sleep(context, seconds=3600):
    time.sleep(seconds)


def wait(context, until=None):
    while waiting(until):
        time.sleep(0.002)


def behave_like_a_script(context):
    received = []
    signal.signal(signal.SIGALRM, lambda *_: received.append("alarm"))
    signal.raise_signal(signal.SIGALRM)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        received.append(pool.apply(abs, (-3,)))
    received.append(asyncio.run(asyncio.sleep(0, "asyncio")))
    return {
        "received": received,
        "is_main_thread": threading.current_thread() is threading.main_thread(),
        "has_gevent": "gevent" in sys.modules,
    }


def fork_and_exit(context, natively=False):
    if not (child := ctypes.PyDLL(None).fork() if natively else os.fork()):
        sys.exit(7)
    return {"status": os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])}


def stream(context, chunks=3, size=0, until=None, fail_at=None, closed=None, progress=None):
    try:
        for index in range(chunks):
            if index == fail_at:
                raise RuntimeError("the stream broke")
            if progress:
                Path(progress).write_text(str(index))
            yield b"x" * size if size else {"index": index}
            if until:
                wait(context, until)
    finally:
        if closed:
            Path(closed).touch()


def unwritable_stream(context):
    yield object()


def modes(context):
    return [
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu"),
    ]


def stream_modes(context, within, chunks):
    with eval(within):
        for _ in range(chunks):
            yield modes(context)


# Work that outlasts its caller.


def spin(context, until=None, finished=None):
    while waiting(until):
        sum(range(1000))
    if finished:
        Path(finished).touch()


def hold_gil(context):
    mutex = ctypes.create_string_buffer(64)
    for _ in range(2):
        ctypes.PyDLL(None).pthread_mutex_lock(mutex)


def swallow(context, trace=None):
    with Path(trace or os.devnull).open("a") as file:
        file.write(f"enter {os.getpid()}\n")
    while True:
        with contextlib.suppress(BaseException):
            while True:
                with contextlib.suppress(BaseException):
                    time.sleep(3600)


def catch_exception(context, tidied, tidying_s=0.25):
    try:
        while True:
            with contextlib.suppress(Exception):
                time.sleep(3600)
    finally:
        time.sleep(tidying_s)  # Long enough for the signal to be sent again.
        Path(tidied).touch()


def fail_when_interrupted(context):
    try:
        time.sleep(3600)
    except BaseException:
        raise RuntimeError("nobody is waiting for this error") from None


def await_cancellation(context):
    while not context.cancelled:
        time.sleep(0.002)


def shielded(context, entered, finished, went_on):
    with context.shield():
        Path(entered).touch()
        await_cancellation(context)
        time.sleep(0.05)
        Path(finished).touch()
    Path(went_on).touch()


def shield_nothing(context, in_a_thread=False):
    if in_a_thread:
        return pool_of(ThreadPoolExecutor).submit(shield_nothing, context).result()
    with context.shield():
        return None


def shielded_stream(context, finished):
    with context.shield():
        yield "first"
        await_cancellation(context)
        yield "nobody reads this"
        Path(finished).touch()


def stream_until_cancelled(context):
    yield "first\n"
    await_cancellation(context)


def shielded_flood_stream(context, finished):
    with context.shield():
        while not context.cancelled:
            yield filled(2)
        Path(finished).touch()


def import_slowly(context, folder):
    sys.path.append(folder)
    sys.modules["__main__"].context = context
    import slow_module  # noqa: F401

    time.sleep(3600)


def log_slowly(context, entered, finished):
    class Slow(logging.Handler):
        def emit(self, record):
            Path(entered).touch()
            await_cancellation(context)
            time.sleep(0.05)
            Path(finished).touch()

    logger = logging.Logger("slow")
    logger.addHandler(Slow())
    logger.error("text")
    time.sleep(3600)


def compile_slowly(context, entered, finished):
    def backend(graph, inputs):
        Path(entered).touch()
        await_cancellation(context)
        time.sleep(0.01)
        Path(finished).touch()
        return graph.forward

    torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
    time.sleep(3600)


def await_for_ever(context, entered):
    async def main():
        Path(entered).touch()
        await asyncio.sleep(3600)

    asyncio.run(main())


def switch_modes(context, entered):
    torch.set_grad_enabled(False)
    torch.autocast("cpu").__enter__()
    Path(entered).touch()
    time.sleep(3600)


def start_thread(context, entered):
    threading.Thread(target=time.sleep, args=(3600,)).start()
    Path(entered).touch()
    time.sleep(3600)


def pool_of(kind):
    return pools.get(kind) or pools.setdefault(kind, kind(1))


def poll_late(context, entered, stopped):
    Path(entered).touch()
    MAY_LOOK.wait()
    await_cancellation(context)
    Path(stopped).touch()


def poll_in_a_thread(context, **paths):
    thread = threading.Thread(target=poll_late, args=(context,), kwargs=paths)
    thread.start()
    thread.join()


def poll_in_a_pool(context, **paths):
    pool_of(ThreadPoolExecutor).submit(poll_late, context, **paths).result()


def ask_the_pool(context):
    cancelled = pool_of(ThreadPoolExecutor).submit(lambda: context.cancelled).result()
    return {"cancelled": cancelled, "pid": os.getpid()}


def start_children(context, pids, then="identify"):
    plain = subprocess.Popen(["sleep", "3600"]).pid
    daemon = subprocess.check_output("setsid sleep 3600 >/dev/null 2>&1 & echo $!", shell=True)
    if not (forked := os.fork()):  # This one holds every descriptor of the worker's.
        os.setsid()
        time.sleep(3600)
    Path(f"{pids}.new").write_text(json.dumps([plain, int(daemon), forked]))
    Path(f"{pids}.new").rename(pids)
    return globals()[then](context)


# Failures.


def fail(context, kind="RuntimeError", text="it broke"):
    raise eval(kind)(text)


def begin_reply_and_fail(context):
    from ts.handler_utils.utils import send_intermediate_predict_response

    send_intermediate_predict_response(["begun"], {0: context.request_id}, "", 200, context)
    fail(context)


def exit_now(context, status=0):
    os._exit(status)


def kill_self(context, name="SIGKILL"):
    os.kill(os.getpid(), signal.Signals[name])


def segfault(context):
    ctypes.string_at(0)


def chatter(context, then="identify"):
    print("printed \x1b[2J", '{"event": "forged"}', sep="\n")
    logging.getLogger("model").info("logged\nover two lines")
    for percent in range(101):
        print(f"\rprogress {percent}%", end="", file=sys.stderr)
    os.write(2, b"\nwritten to fd 2 \xff\nunfinished")
    return globals()[then](context)


def flood(context, lines, size=1000):
    for _ in range(lines):
        print("x" * size)


# Memory.


def filled(size_mb):
    return b"x" * int(size_mb * MB)


def leak(context, size_mb):
    kept.append(filled(size_mb))


def leak_shared(context, size_mb):
    kept.append(mmap.mmap(-1, size_mb * MB))
    kept[-1].write(filled(size_mb))


def grow_to_the_limit(context):
    """It goes on growing at the very brink, however late the front looks, and never passes it."""
    from stoker.system import Cgroup

    cgroup = Cgroup()
    while True:
        if (free_mb := cgroup.free_bytes() // MB) < 5:
            kept.pop().close()
        else:
            kept.append(mmap.mmap(-1, max(2, free_mb // 8) * MB, mmap.MAP_PRIVATE))
            kept[-1][:: mmap.PAGESIZE] = bytes(len(kept[-1]) // mmap.PAGESIZE)
        time.sleep(0.01)


def leak_in_a_child(size_mb):
    pool_of(ProcessPoolExecutor).submit(leak, None, size_mb).result()


def save_in_background(context, until, saved, then="identify"):
    threading.Thread(target=lambda: wait(None, until) or Path(saved).touch()).start()
    return globals()[then](context)


def start_daemon_thread():
    threading.Thread(target=time.sleep, args=(3600,), daemon=True).start()


def write_temporary_file(size_mb):
    with tempfile.NamedTemporaryFile(delete=False) as file:
        file.write(filled(size_mb))


def open_files_in_a_cycle(context, count):
    gc.disable()
    files = [Path(os.devnull).open() for _ in range(count)]  # noqa: SIM115
    files.append(files)


def fill_cache(context, size_mb):
    if not kept:
        leak(context, size_mb)


def spike(context, size_mb):
    """Small blocks in a cycle, which neither Python nor malloc gives back unasked."""
    gc.disable()
    blocks = [filled(0.05) for _ in range(size_mb * 20)]
    blocks.append(blocks)


def run_out_of_memory(context, keep_mb=0):
    buffer = torch.ones(MB)
    watched.append(weakref.ref(buffer))
    leak(context, keep_mb)
    try:
        torch.empty(2**60, dtype=torch.uint8)
    except RuntimeError as error:
        held = error  # A cycle through this frame, which keeps `buffer` alive.
        raise held from None
