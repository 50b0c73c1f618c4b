"""The work that every server is given. Each server's adapter calls these and adds nothing."""

import fcntl
import io
import json
import mmap
import os
import runpy
import time
from pathlib import Path

import numpy as np
import torch


class Noop:
    def decode(self, body):
        return json.loads(body)

    def predict(self, items):
        return items

    def encode(self, result):
        return json.dumps(result).encode()


class Echo(Noop):
    def decode(self, body):
        return body

    encode = decode


class Faulty(Echo):
    """The handler of `make bench-faults`, from a model folder."""

    def __init__(self):
        folder = os.environ["BENCH_MODEL"]
        self.script = runpy.run_path(f"{folder}/code/inference.py")
        self.model = self.script["model_fn"](folder)

    def predict(self, bodies):
        transform = self.script["transform_fn"]
        return [transform(self.model, body, None, None)[0].encode() for body in bodies]


class Mlp(Noop):
    def __init__(self):
        torch.manual_seed(0)
        layers = [each for _ in range(4) for each in (torch.nn.Linear(1024, 1024), torch.nn.ReLU())]
        self.network = torch.nn.Sequential(*layers).to(device())

    def decode(self, body):
        return np.array(json.loads(body), dtype=np.float32)

    @torch.inference_mode()
    def predict(self, rows):
        return self.network(torch.from_numpy(np.stack(rows)).to(device())).argmax(dim=1).tolist()


class MiniLm(Noop):
    def __init__(self):
        from transformers import AutoModel, AutoTokenizer

        name = "sentence-transformers/all-MiniLM-L6-v2"
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.network = AutoModel.from_pretrained(name).to(device()).eval()

    @torch.inference_mode()
    def predict(self, texts):
        tokens = self.tokenizer(texts, padding=True, return_tensors="pt").to(device())
        mask = tokens["attention_mask"][..., None]
        return ((self.network(**tokens).last_hidden_state * mask).sum(1) / mask.sum(1)).tolist()


class ResNet(Noop):
    def __init__(self):
        from transformers import AutoModelForImageClassification as Classifier

        self.network = Classifier.from_pretrained("microsoft/resnet-50").to(device()).eval()

    def decode(self, body):
        from PIL import Image, ImageOps

        image = ImageOps.fit(Image.open(io.BytesIO(body)).convert("RGB"), (224, 224))
        pixels = (np.asarray(image) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
        return pixels.astype(np.float32).transpose(2, 0, 1)

    @torch.inference_mode()
    def predict(self, images):
        batch = torch.from_numpy(np.stack(images)).to(device())
        return self.network(batch).logits.argmax(dim=1).tolist()


class TwoSteps(Noop):
    """10 ms of decoding on a core, then 10 ms on a device that runs one call at a time.

    The device is a lock and a sleep, so that every server can share it among its processes.
    """

    def decode(self, body):
        ends_at = time.thread_time() + 0.01
        while time.thread_time() < ends_at:
            pass
        return json.loads(body)

    def predict(self, items):
        with Path(os.environ["BENCH_FOLDER"], "device").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            started_at = time.perf_counter()
            time.sleep(0.01)
            counters()[DEVICE_S] += time.perf_counter() - started_at
        return items


HANDLER_S, DEVICE_S, BATCHES, ITEMS = range(4)
_counters = []  # Made at the first request, which is after any fork.


def counters():
    """This process's totals, in a file where the benchmark can read them."""
    if not _counters:
        path = Path(os.environ["BENCH_FOLDER"], f"counters-{os.getpid()}")
        path.write_bytes(bytes(32))
        with path.open("r+b") as file:
            _counters.append(memoryview(mmap.mmap(file.fileno(), 32)).cast("d"))
    return _counters[0]


def timed(step, is_prediction=False):
    def call(value):
        started_at, totals = time.perf_counter(), counters()
        result = step(value)
        totals[HANDLER_S] += time.perf_counter() - started_at
        if is_prediction:
            totals[BATCHES] += 1
            totals[ITEMS] += len(value)
        return result

    return call


def device():
    return os.environ["BENCH_DEVICE"]


def load():
    kinds = (Noop, Echo, Faulty, Mlp, MiniLm, ResNet, TwoSteps)
    work = {kind.__name__.lower(): kind for kind in kinds}[os.environ["BENCH_WORKLOAD"]]()
    if os.environ.get("BENCH_FOLDER"):
        work.decode, work.encode = timed(work.decode), timed(work.encode)
        work.predict = timed(work.predict, is_prediction=True)
    return work
