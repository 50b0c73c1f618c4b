"""The sam2 example over 30 images of up to 12 megapixels, with every fifth call abandoned.

Run it with `make bench-sam2`, adding ARGS="--photos FOLDER" to use photographs of your own.
With --leak, the handler keeps every mask on its device, which is meant for a GPU.
"""

import argparse
import io
import random
import shutil
import sys
import tempfile
import time
from itertools import cycle
from pathlib import Path

from PIL import Image

from benchmarks.common import heading, machine, row
from stoker.cli._options import EXAMPLES
from tests.harness import PHOTO, Server

MEGAPIXELS = [0.3, 1, 2, 5, 8, 12] * 5
# As a handler does that keeps the full-size masks of each image, to answer clicks on it later.
LEAK = """
KEPT, segment = [], predict_fn

@torch.inference_mode()
def predict_fn(prompt, model):
    image, regions = segment(prompt, model)
    logits = torch.stack([region.logits for region in regions] * 3).to(model.device)
    KEPT.append(functional.interpolate(logits[None], (image.height, image.width)))
    return image, regions
"""


def jpeg(path, megapixels):
    with Image.open(path) as image:
        scale = (megapixels * 1e6 / (image.width * image.height)) ** 0.5
        resized = image.convert("RGB").resize([round(side * scale) for side in image.size])
    file = io.BytesIO()
    resized.save(file, "JPEG")
    return file.getvalue()


def serve(folder, leaks):
    shutil.copytree(EXAMPLES / "sam2" / "code", folder / "code")
    with (folder / "code" / "inference.py").open("a") as script:
        script.write(LEAK * leaks)
    return Server(folder, device="auto", workers=1, deadline_s=600).wait_ready()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, help="A folder of photographs, to be resized.")
    parser.add_argument("--leak", action="store_true", help="Keep every mask, and abandon no call.")
    options = parser.parse_args()
    folder = options.photos
    photos = sorted(folder.iterdir()) if folder else [PHOTO]
    sizes = random.Random(1).sample(MEGAPIXELS, len(MEGAPIXELS))
    print(f"{machine()}; {len(photos)} photographs.\n")
    heading("Call", "Megapixels", "Status", "Worker", "Host MB after", "Host peak MB", "CUDA MB")
    failed, resting_mb = 0, []
    with tempfile.TemporaryDirectory() as scratch, serve(Path(scratch), options.leak) as server:
        for number, (megapixels, photo) in enumerate(zip(sizes, cycle(photos)), start=1):
            accept = "image/png" if number % 2 else "application/json"
            call = server.send(jpeg(photo, megapixels), "image/jpeg", headers={"Accept": accept})
            if number % 5 or options.leak:
                status = call.reply().status
                failed += status != 200
            else:  # Leave a third of the way through.
                time.sleep(server.events("request")[-1]["total_ms"] / 3000)
                call.leave()
                status = "abandoned"
            (worker,) = server.wait_ready().workers()
            memory = [
                worker["memory"].get(key, "")
                for key in ("host_mb", "host_peak_mb", "cuda_reserved_mb")
            ]
            resting_mb.append(memory[0])
            row(number, megapixels, status, worker["id"], *memory)
    drift_mb = max(resting_mb[15:]) - max(resting_mb[:15])
    recycles = len(server.events("worker_recycled"))
    print(f"\n{failed} calls failed, with {recycles} recycles.")
    print(f"Host memory drifted by {drift_mb:+.1f} MB from half to half.")
    sys.exit(bool(failed) or (not recycles if options.leak else drift_mb > 50))


if __name__ == "__main__":
    main()
