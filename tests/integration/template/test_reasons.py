"""What keeps a load from being forked, and what the reason then tells its author."""

import subprocess
import sys

import pytest

from tests.local_handler import write_files

TOKENIZES = """
    import os
    from tokenizers import Tokenizer, models
    def model_fn(model_dir):
        words = Tokenizer(models.WordLevel({"?": 0, "yes": 1}, unk_token="?"))
        return words, words.encode_batch(["yes"])[0].ids
    def transform_fn(model, body, content_type, accept):
        same = [each.ids == model[1] for each in model[0].encode_batch(["yes", "no"] * 50)]
        return [sum(same), os.environ.get("TOKENIZERS_PARALLELISM")]
"""


def test_a_load_that_tokenizes_is_forked_and_its_workers_keep_the_users_choice(serve, tmp_path):
    write_files(tmp_path, {"inference.py": TOKENIZES})
    server = serve(tmp_path, environ={"TOKENIZERS_PARALLELISM": "true"})
    assert server.event("preloaded")["stage"] == "model"
    assert server.post(b"").json == [50, "true"]


INSPECTS = """
import os, runpy, sys
from stoker.template.loading._fork_safety import ForkInspector
for name in sys.argv[2:]:
    if not os.fork():
        inspector, kept = ForkInspector(sys.argv[1]), []
        inspector.watch(lambda: kept.append(runpy.run_path(f"{sys.argv[1]}/{name}.py")))
        print(inspector.find_taint(), flush=True)
        os._exit(0)
    os.wait()
"""
LEFTOVERS = {
    "thread": "import threading, time\nthreading.Thread(target=time.sleep, args=[9]).start()",
    "socket": "import socket\nkept = socket.socket()",
    "loop": "import asyncio\nkept = asyncio.new_event_loop()",
    "process": "import subprocess\nkept = subprocess.Popen('cat', stdin=subprocess.PIPE)",
    "lock": "import multiprocessing\nkept = multiprocessing.get_context('fork').Lock()",
    "native": "import os, tokenizers as t\nos.environ['TOKENIZERS_PARALLELISM'] = 'true'\n"
    "t.Tokenizer(t.models.BPE()).encode_batch(['a'])",
}


@pytest.fixture(scope="module")
def reasons(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_files(folder, {f"{name}.py": source for name, source in LEFTOVERS.items()})
    command = [sys.executable, "-c", INSPECTS, folder, *LEFTOVERS]
    lines = subprocess.check_output(command, text=True).splitlines()
    return dict(zip(LEFTOVERS, lines, strict=True))


@pytest.mark.parametrize("name", LEFTOVERS)
def test_a_reason_names_the_line_or_the_library_and_a_cure(reasons, name):
    origin = "tokenizers" if name == "native" else f"{name}.py:2"
    assert f", from {origin}; " in reasons[name]
    assert "on first use" in reasons[name]
