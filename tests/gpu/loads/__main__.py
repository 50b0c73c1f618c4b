"""For each line of variables on stdin, load the model as far as STAGE, and print its snapshot.

Every load has a fork of this process to itself, so that libraries are imported only once.
"""

import gc
import importlib
import json
import os
import sys
import traceback
from contextlib import suppress
from pathlib import Path

import msgspec
import torch

from stoker.ipc import Load, PreforkStage
from stoker.system import is_cuda_initialised
from stoker.template.loading import fork
from stoker.template.loading.deferral._replay import WentOtherwise
from stoker.tools.check._record import Sample, Snapshot
from stoker.tools.check._side_process import Order
from stoker.tools.check._snapshot import take_snapshot
from tests.gpu.loads.files import write_model_folder


def load_in_a_fork(folder, stage, variables, replies):
    if pid := fork():
        if os.waitpid(pid, 0)[1]:
            replies.write(b"null\n")
        return
    try:
        os.environ.update(variables)
        gpus = (os.environ.get("CUDA_VISIBLE_DEVICES", "0"),)
        load = Load(str(folder), "cuda", stage, 1, 0, None, "pytorch", gpus, 1)
        try:
            snapshot = take_snapshot(Order(load, Sample(b"", {}), 1))
        except WentOtherwise as error:  # A server falls back then.
            snapshot = Snapshot(fallback=str(error))
        replies.write(msgspec.json.encode(snapshot) + b"\n")
        os._exit(0)
    finally:
        traceback.print_exc()
        os._exit(1)


def main():
    folder, replies = Path(sys.argv[1]), os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)
    torch.set_num_threads(1)
    torch.cuda._device_count_nvml = lambda: 1
    write_model_folder(folder)
    for name in ("sentence_transformers", "timm", "transformers.pipelines"):
        with suppress(ImportError):
            importlib.import_module(name)
    assert not is_cuda_initialised()
    gc.freeze()  # As in the template, or every search of the heap would go through those libraries.
    for line in sys.stdin:
        variables = json.loads(line)
        load_in_a_fork(folder, PreforkStage[variables["STAGE"]], variables, replies)


main()
