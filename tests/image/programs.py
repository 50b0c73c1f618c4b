"""The images' own programs and a TorchServe user's files, for tests with or without an engine."""

import json
import os
import sys
import zipfile
from pathlib import Path

from tests.harness import ROOT

PROGRAMS = {
    "stoker-entrypoint": "entrypoint.sh",
    "dockerd-entrypoint.sh": "torchserve/entrypoint.sh",
    "stoker-supervise": "torchserve/supervise",
    "torchserve": "torchserve/torchserve.sh",
}
HANDLER = """
import os, time
from ts.torch_handler.base_handler import BaseHandler

class Sleeper(BaseHandler):
    def initialize(self, context):
        self.initialized = True

    def handle(self, rows, context):
        orders = [row.get("body", row) for row in rows]
        time.sleep(orders[0]["seconds"])
        return [{"pid": os.getpid()} for order in orders]
"""


def path_with_programs(folder):
    folder.mkdir()
    for name, source in PROGRAMS.items():
        (folder / name).symlink_to(ROOT / "image" / source)
    return f"{folder}:{Path(sys.executable).parent}:{os.environ['PATH']}"


def make_store(folder):
    """A model store with sleeper.mar. Gives the line of config.properties that loads it."""
    folder.mkdir(parents=True)
    model = {"modelName": "sleeper", "modelVersion": "1.0", "handler": "sleeper.py"}
    with zipfile.ZipFile(folder / "sleeper.mar", "w") as archive:
        archive.writestr("MAR-INF/MANIFEST.json", json.dumps({"runtime": "python", "model": model}))
        archive.writestr("sleeper.py", HANDLER)
    version = {"defaultVersion": True, "marName": "sleeper.mar", "minWorkers": 2, "maxWorkers": 2}
    snapshot = {"name": "startup.cfg", "modelCount": 1, "models": {"sleeper": {"1.0": version}}}
    return f"model_snapshot={json.dumps(snapshot)}\n"
