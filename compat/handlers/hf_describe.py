import subprocess
from pathlib import Path


def model_fn(model_dir):
    child = subprocess.run(["python", "-c", "import inference"], cwd="/", check=False)
    return {"child_imports": not child.returncode, "in_model_dir": Path().samefile(model_dir)}


def predict_fn(data, model):
    if isinstance(data, dict) and "fail" in data:
        raise RuntimeError("asked to")
    inputs = data["inputs"] if isinstance(data, dict) else data
    shown = inputs if isinstance(inputs, str | list) else getattr(inputs, "size", None)
    return {"is_bytes": isinstance(inputs, bytes | bytearray), "shown": shown, **model}
