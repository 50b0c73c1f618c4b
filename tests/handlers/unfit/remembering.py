"""Gets one thing wrong about earlier calls, or leaves something behind, as the body says."""

import json
import os
import tempfile
import threading
import time
from pathlib import Path

cache, kept = {}, []


def model_fn(model_dir):
    return model_dir


def transform_fn(model_dir, body, content_type, accept):
    data = json.loads(body)
    time.sleep(data.get("sleep_s", 0.02))
    score = data["n"] / 3 + float(os.environ.get("DRIFT", 0))
    if data.get("cached"):
        score = cache.setdefault(len(body), score)
    if data.get("untidy"):
        kept.append(tempfile.mkstemp())
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        Path(model_dir, f"{len(kept)}.log").touch()
    return {"score": score}
