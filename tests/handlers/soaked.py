"""The soak's handler. A body is one line of JSON, the order, and then any payload.

It keeps a journal of its own, so that the checker need not take the server's word for which
process carried a request, or which others shared its job.
"""

import json
import os
import subprocess
import time
import zlib
from pathlib import Path

import puppet
import torch


def model_fn(model_dir):
    if Path(model_dir, "unloadable").exists():
        raise RuntimeError("the model cannot be loaded")
    if torch.cuda.is_available():
        puppet.kept.append(torch.arange(256).cuda())
    return Path(model_dir)


def input_fn(body, content_type):
    return json.loads(body[: body.index(b"\n")]) | {"body_crc": zlib.crc32(body)}


def batch_predict_fn(orders, folder):
    with (folder / "journal").open("a") as journal:
        journal.write(json.dumps([os.getpid(), [order["tag"] for order in orders]]) + "\n")
    for order in orders:
        misbehave(order["kind"], folder)
    if torch.cuda.is_available():  # Each reply then depends on what the GPU gave back.
        crcs = torch.tensor([order["body_crc"] for order in orders], device="cuda")
        torch.empty(orders[0]["tag"] % 400 * puppet.MB, dtype=torch.uint8, device="cuda")
        for order, crc in zip(orders, (crcs + puppet.kept[0][0]).tolist(), strict=True):
            order["body_crc"] = crc
    time.sleep(max(order["work_s"] for order in orders))
    return [chunks(order) if order["is_stream"] else b"".join(chunks(order)) for order in orders]


def output_fn(result, accept):
    return result, "application/octet-stream"


def chunks(order):
    yield b"%d %d\n" % (order["tag"], order["body_crc"])
    for index in range(order["chunks"]):
        yield b"%06x%02x" % (order["tag"], index % 256) * (order["chunk_bytes"] // 8)


def misbehave(kind, folder):
    match kind:
        case "overdue call" | "disconnect":
            time.sleep(1)  # No longer, since a job is not interrupted while others wait for it.
        case "hang holding the GIL":
            puppet.hold_gil(None)
        case "hang swallowing exceptions":
            puppet.swallow(None)
        case "crash":
            os._exit(3)
        case "exception":
            raise RuntimeError("it broke")
        case "leak" if torch.cuda.is_available():
            puppet.kept.append(torch.empty(24 * puppet.MB, dtype=torch.uint8, device="cuda"))
        case "leak":
            puppet.leak(None, 24)
        case "flood of output":
            puppet.flood(None, lines=1500, size=7000)
        case "daemon":
            daemon = subprocess.Popen(["sleep", "1800"], start_new_session=True)
            (folder / "daemons" / f"{daemon.pid} {os.getpid()}").touch()
