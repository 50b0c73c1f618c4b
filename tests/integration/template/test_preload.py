"""The template goes as deep as is safe, and its forks behave as if they had loaded the model."""

import json
import random
import subprocess
import sys

import numpy as np
import pytest
import torch

from tests.harness import PATIENCE_S, make_model, wait_for


def test_workers_are_forks_of_one_loaded_model_with_their_own_random_numbers(serve, tmp_path):
    server = serve(workers=2)
    assert server.event("preloaded")["stage"] == "model"
    held = server.occupy(until=tmp_path / "go")
    second, second_draws = server.invoke().json, server.invoke("draw").json
    (tmp_path / "go").touch()
    first = held.reply().json
    server.wait_ready()
    first_draws = server.invoke("draw").json

    assert first["pid"] != second["pid"]
    assert first["loaded_in"] == second["loaded_in"] == server.status()["template"]["pid"]
    assert all(first_draws[name] != second_draws[name] for name in ("torch", "numpy", "python"))


def test_a_fork_inherits_threads_seeds_and_file_positions_without_hanging(serve):
    server = serve("parallel_import", max_requests=1)
    assert server.event("preloaded")["stage"] == "model"
    seeded = {
        "torch": torch.rand(1, generator=torch.Generator().manual_seed(1)).item(),
        "numpy": np.random.RandomState(1).rand(),
        "python": random.Random(1).random(),
    }
    replies = [server.invoke().json for _ in range(3)]
    assert len({reply.pop("pid") for reply in replies}) == 3
    assert replies == [{"mean": 144, "threads": 2, "read": '"""Uses', "draws": seeded}] * 3


GENERATORS = """
import copy, pickle, random, numpy as np, torch
class Sampler(random.Random): pass
LARGE_SEED = 122807528840384100672342137672332424406
def model_fn(model_dir):
    random.seed(); np.random.seed()
    unseeded = [random, np.random, Sampler(), np.random.RandomState()]
    unseeded += [np.random.Generator(np.random.Philox()), *np.random.default_rng().spawn(1)]
    seeded = [random.Random(1), copy.deepcopy(random.Random(2)), np.random.RandomState(3)]
    seeded += [np.random.default_rng(LARGE_SEED), pickle.loads(pickle.dumps(seeded[-1]))]
    return unseeded, seeded, {"own": (%s,)}
def transform_fn(model, body, content_type, accept):
    draws = [[each.random() for each in group] for group in model[:2]]
    return [*draws, torch.rand(1, generator=model[2]["own"][0]).item()]
"""


def draws_of_two_workers(serve, folder, torch_generator):
    (folder / "inference.py").write_text(GENERATORS % torch_generator)
    server = serve(folder, max_requests=1)
    return server.status()["template"], server.post(b"").json, server.post(b"").json


def test_generators_made_at_load_repeat_in_each_worker_only_if_they_were_seeded(serve, tmp_path):
    template, first, second = draws_of_two_workers(
        serve, tmp_path, "torch.Generator().manual_seed(4)"
    )
    assert template["stage"] == "model"
    assert not set(first[0]) & set(second[0])
    assert first[1:] == second[1:]


def test_a_torch_generator_with_a_random_seed_is_made_in_each_worker(serve, tmp_path):
    source = "(lambda each: each.seed() and each)(torch.Generator())"
    template, first, second = draws_of_two_workers(serve, tmp_path, source)
    assert "torch generator" in template["reason"]
    assert first[2] != second[2]


def test_forks_that_die_before_any_answer_cost_a_stage(serve):
    server = serve()
    assert [server.invoke("exit_now").status for _ in range(2)] == [500, 500]
    reply = server.invoke().json
    assert reply["loaded_in"] == reply["pid"]
    wait_for(lambda: server.events("preloaded")[-1].get("cause") == "forks_failed", "the cause")


RESTORES_A_GENERATOR = """
import pickle, random, numpy as np
def model_fn(model_dir):
    pickle.dumps([np.random.seed, random.seed])
    generator = np.random.default_rng()
    generator.bit_generator.state = np.random.default_rng(7).bit_generator.state
    return generator
def transform_fn(generator, body, content_type, accept):
    return [generator.random() == np.random.default_rng(7).random()]
"""


def test_a_generator_that_was_given_a_saved_state_keeps_it(serve, tmp_path):
    (tmp_path / "inference.py").write_text(RESTORES_A_GENERATOR)
    assert serve(tmp_path).invoke().json == [True]


RESTORES_THE_GLOBALS = """
import random, numpy as np, torch
def model_fn(model_dir):
    states = %s
    random.setstate(states[0]); np.random.set_state(states[1]); torch.set_rng_state(states[2])
def transform_fn(model, body, content_type, accept):
    return [random.random(), np.random.rand(), torch.rand(1).item()]
"""
SAVED = "random.Random(7).getstate(), np.random.RandomState(7).get_state(), "
SAVED += "torch.Generator().manual_seed(7).get_state()"
OWN = "random.getstate(), np.random.get_state(), torch.get_rng_state()"


@pytest.mark.parametrize(("states", "repeats"), [(SAVED, True), (OWN, False)], ids=["saved", "own"])
def test_a_restored_global_state_is_kept_unless_it_was_never_seeded(
    serve, tmp_path, states, repeats
):
    (tmp_path / "inference.py").write_text(RESTORES_THE_GLOBALS % states)
    server = serve(tmp_path, max_requests=1)
    draws = zip(server.invoke().json, server.invoke().json, strict=True)
    assert [first == second for first, second in draws] == [repeats] * 3


GOES_STALE = """
import atexit, logging.handlers, os, pathlib
audit = logging.Logger("audit")
audit.addHandler(logging.handlers.RotatingFileHandler("audit", maxBytes=4, backupCount=9))
def model_fn(model_dir):
    pathlib.Path("index").touch()
    atexit.register(os.remove, "index")
def transform_fn(model, body, content_type, accept):
    audit.warning(body.decode())
    return [os.path.exists("index")]
"""


def test_a_stage_whose_files_have_been_removed_or_rotated_is_forked_no_more(serve, tmp_path):
    (tmp_path / "inference.py").write_text(GOES_STALE)
    server = serve(tmp_path, max_requests=1)
    for text in ("one", "two", "six"):
        assert server.post(text).json == [True]
    assert server.status()["template"]["stage"] == "torch"
    assert [(tmp_path / f"audit{end}").read_text() for end in (".2", ".1", "")] == [
        "one\n",
        "two\n",
        "six\n",
    ]
    assert not server.events("start_failed")


def test_a_thread_in_model_fn_moves_only_model_fn_into_the_worker(serve):
    server = serve("thread_in_load")
    (event,) = server.events("preloaded")
    assert event["stage"] == "weights"
    assert event["reason"].startswith("loading the model left threads running (model-helper_0)")
    reply = server.invoke().json
    assert reply["loaded_in"] == reply["pid"]
    assert reply["preloaded_in"] == server.status()["template"]["pid"]


@pytest.mark.parametrize(("preload", "stage"), [("imports", "imports"), ("off", "torch")])
def test_the_preload_setting_caps_the_stage(serve, preload, stage):
    server = serve("thread_in_load", preload=preload)
    assert server.status()["template"]["stage"] == stage
    reply = server.invoke().json
    assert reply["preloaded_in"] == reply["loaded_in"] == reply["pid"]


def test_two_forks_lost_before_any_answer_drop_a_stage(serve):
    server = serve("tied_to_its_pid")
    assert [server.invoke().status for _ in range(3)] == [500, 500, 200]
    assert "two workers" in server.event("preloaded", stage="imports")["reason"]


def test_a_fork_that_fails_its_warm_up_is_tried_without_the_fork(serve, tmp_path):
    (make_model(tmp_path, "tied_to_its_pid") / "warmup").mkdir()
    (tmp_path / "warmup" / "a.json").write_text("{}")
    server = serve(tmp_path)
    assert server.invoke().status == 200
    assert server.status()["template"]["stage"] == "torch"


STAGES = {
    "nothing": ("pass", None),
    "parallel op": ("torch.ones(999, 999) @ torch.ones(999, 999)", None),
    "numpy's pool": ("import numpy as n; n.ones((999, 999)) @ n.ones((999, 999))", None),
    "progress bar": (
        "import tqdm.auto as t; list(t.tqdm(range(3))); t.tqdm.write('', sys.stderr)",
        None,
    ),
    "file being read": ("f = open(sys.executable, 'rb')", None),
    "log file": ("f = open(path, 'a')", None),
    "finished thread": ("threading.Thread(target=time.sleep, args=(0.01,)).start()", None),
    "thread": ("threading.Thread(target=time.sleep, args=(99,), name='t').start()", "(t)"),
    "native thread": (
        "c = ctypes.CDLL(None); c.pthread_create(ctypes.byref(ctypes.c_ulong()), 0, c.pause, 0)",
        "(native ",
    ),
    "socket": ("s = socket.socket()", "socket"),
    "event loop": ("import asyncio; loop = asyncio.new_event_loop()", "open"),
    "lock": ("f = open(path, 'a'); fcntl.flock(f, fcntl.LOCK_EX)", "took a lock"),
    "database": ("import sqlite3; d = sqlite3.connect(path + '.db')", "reading and writing"),
    "cross-process lock": ("import multiprocessing as m; guard = m.Semaphore()", "a lock that"),
    "shared buffer": ("import mmap; buffer = mmap.mmap(-1, 99)", "writable memory"),
    "compressed log": ("import gzip; f = gzip.open(path + '.gz', 'wt')", "compressed file"),
    "scratch file": ("tempfile.NamedTemporaryFile(dir=folder, delete=False).close()", "to itself"),
    "scratch folder": ("d = tempfile.TemporaryDirectory(dir=folder)", "to itself"),
    "removed folder": ("tempfile.TemporaryDirectory(dir=folder).cleanup()", None),
    "named by uuid": ("os.mkdir(f'{folder}/{uuid.uuid4().hex[:8]}')", "to itself"),
    "named by token": ("os.mkdir(f'{folder}/a-{secrets.token_hex(8)}')", "to itself"),
    "named by pid": ("open(f'{folder}/work-{os.getpid()}', 'w').close()", "to itself"),
    "name by pid": ("kept = {'input': f'{folder}/in-{os.getpid()}.wav'}", "chose the name"),
    "name by uuid": ("kept = [pathlib.Path(folder, f'{uuid.uuid4()}.png')]", "chose the name"),
    "name by mktemp": ("kept = tempfile.mktemp('.wav')", "chose the name"),
    "name of a closed file": ("kept = tempfile.NamedTemporaryFile().name", "chose the name"),
    "name of a removed folder": ("with tempfile.TemporaryDirectory() as kept: pass", None),
    "fixed name": ("os.mkdir(f'{folder}/downloads')", None),
    "child": (
        "p = subprocess.Popen(['tail', '-f', '-s0.05', f'--pid={os.getpid()}', os.devnull])",
        "child process",
    ),
}
INSPECT = """
import ctypes, fcntl, json, os, socket, subprocess, sys, threading, time, torch
import pathlib, secrets, tempfile, uuid
from stoker.template.loading._kept_paths import kept_paths
from stoker.template.loading._fork_safety import ForkInspector
from stoker.template.loading._load_files import LoadFiles
from stoker.worker import FileWatch
path, folder = sys.argv[1], os.path.dirname(sys.argv[1])
for name, source in json.loads(sys.argv[2]).items():
    if not os.fork():
        torch.set_num_threads(2)
        inspector, files = ForkInspector("."), LoadFiles(FileWatch(None))
        with files.noting_tokens():
            exec(source)
        taint = inspector.find_taint()
        paths = kept_paths("/none", globals().get("kept"))
        print(json.dumps([name, taint.what if taint else files.inspect(0, paths)]), flush=True)
        os._exit(0)
    os.wait()
"""


@pytest.fixture(scope="module")
def taints(tmp_path_factory):
    sources = json.dumps({name: source for name, (source, _) in STAGES.items()})
    command = [sys.executable, "-c", INSPECT, tmp_path_factory.mktemp("files") / "file", sources]
    return dict(map(json.loads, subprocess.check_output(command, timeout=PATIENCE_S).splitlines()))


@pytest.mark.parametrize("name", STAGES)
def test_the_inspection_finds_what_a_fork_would_break_and_nothing_else(taints, name):
    expected = STAGES[name][1]
    assert taints[name] is None if expected is None else expected in taints[name]


HIDE_PRIVATE_NAMES = """
import sys, numpy.random, torch
del numpy.random.bit_generator, torch.utils._pytree
sys.modules["torch.utils._pytree"] = sys.modules["torch._inductor"] = None
"""


def test_a_worker_starts_though_private_names_of_numpy_and_torch_have_moved(serve, tmp_path):
    script = "import sys\nif 'stoker.template' in sys.orig_argv:\n    exec(%r)"
    (tmp_path / "sitecustomize.py").write_text(script % HIDE_PRIVATE_NAMES)
    server = serve(environ={"PYTHONPATH": str(tmp_path)})
    hidden = "__import__('sys').modules['torch.utils._pytree']"
    assert server.invoke("evaluate", expression=hidden).json["value"] is None
