"""The time and the peak memory of reading each kind of body, at two sizes ten times apart.

The larger is at the default limit: 30 MB, or 64 megapixels. Each is read in a fork of its own.
"""

import io
import json
import multiprocessing
import re
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from stoker_handler import BadInput
from stoker_handler._codecs.forms import URL_ENCODED, by_name, form_fields
from stoker_handler._dialects.huggingface import HuggingFaceDefaults
from stoker_handler._dialects.pytorch import PyTorchDefaults
from stoker_handler._dialects.script import Script
from tests.local_handler import CSV, JSON, JSON_LINES, NPY, npy, request

SIZE_BYTES, PIXELS = 30_000_000, 64_000_000
ROW = ",".join(f"{number:.4f}" for number in np.random.default_rng(0).random(20))


def repeated(unit, start="", end=""):
    return lambda scale: (start + unit * int(scale * SIZE_BYTES / len(unit)) + end).encode()


def image(mode, format):
    def make(scale):
        side, stream = int((scale * PIXELS) ** 0.5), io.BytesIO()
        Image.linear_gradient("L").resize((side, side)).convert(mode).save(stream, format)
        return stream.getvalue()

    return make


BODIES = {
    "CSV, 20 columns": (CSV, repeated(ROW + "\n")),
    "CSV, semicolons": (CSV, repeated(ROW.replace(",", ";").replace(".", ",") + "\n")),
    "CSV, one digit a line": (CSV, repeated("1\n")),
    "CSV, one line": (CSV, repeated("10,", end="1")),
    "CSV, one bad field": (CSV, repeated("1", end="x,2")),
    "CSV of text": (CSV, repeated("A joy to watch.\n", "inputs\n")),
    "JSON, 20 columns": (JSON, repeated(f"[{ROW}],", "[", f"[{ROW}]]")),
    "JSON, text among numbers": (JSON, repeated("[1],", "[", json.dumps(["a" * 60_000]) + "]")),
    "JSON Lines, 20 columns": (JSON_LINES, repeated(f"[{ROW}]\n")),
    "NPY": (NPY, lambda scale: npy(np.ones(int(scale * SIZE_BYTES / 4), np.float32))),
    "Form": (URL_ENCODED, repeated("%41", "data=")),
    "JPEG": ("image/jpeg", image("RGB", "JPEG")),
    "PNG with alpha": ("image/png", image("RGBA", "PNG")),
}


def memory_mb(name):
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(name, body):
    content_type, script = BODIES[name][0], Script()
    script["model_fn"] = print
    kind = HuggingFaceDefaults if name == "CSV of text" else PyTorchDefaults
    defaults, sent = kind(Path(tempfile.gettempdir()), script), request(body, content_type)
    Path("/proc/self/clear_refs").write_text("5")
    before_mb, started_at = memory_mb("VmRSS"), time.perf_counter()
    with suppress(BadInput):
        by_name(form_fields(sent.body, content_type)) if name == "Form" else defaults.read(sent)
    return time.perf_counter() - started_at, memory_mb("VmHWM") - before_mb


def main():
    print("| Body | A tenth of the limit | At the limit |\n|---|---|---|")
    for name, (_, make) in BODIES.items():
        cells = []
        for scale in (0.1, 1):
            with multiprocessing.get_context("fork").Pool(1) as pool:
                took_s, peak_mb = pool.apply(measure, (name, make(scale)))
            cells.append(f"{took_s:.2f} s, {peak_mb:,.0f} MB")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
