"""`stoker tune` on real servers. What it should choose is in the unit tests."""

import json
import subprocess

from stoker.tools.check import Sample
from stoker.tools.tune import Choice, EventTally, Meter
from tests.harness import PATIENCE_S, STOKER, clean_environ

SCRIPT = """
import time
def model_fn(model_dir): return None
def input_fn(body, content_type): return int(body)
def batch_predict_fn(items, model):
    time.sleep(0.02)
    return [ANSWER for item in items]
"""


def model_with(tmp_path, answer):
    (tmp_path / "model" / "code").mkdir(parents=True)
    (tmp_path / "model/code/inference.py").write_text(SCRIPT.replace("ANSWER", answer))
    return tmp_path / "model"


def tune(model, body, *options):
    command = [*STOKER, "tune", model, "--sample=-", "--budget-s=1", *options]
    environ = clean_environ(STOKER_DEVICE="cpu", STOKER_MAX_BATCH_SIZE="2", STOKER_THREADS="3")
    return subprocess.run(
        command, input=body, env=environ, capture_output=True, text=True, timeout=PATIENCE_S
    )


def test_it_reports_settings_that_serve_takes(serve, tmp_path):
    model = model_with(tmp_path, "__import__('torch').get_num_threads()")
    report = json.loads(tune(model, "1", "--json", f"--chart={tmp_path}/chart.svg").stdout)
    assert report["recommended"] == {
        "workers": 1,
        "max_batch_size": 2,
        "threads": 3,
        "max_concurrency": 1,
    }
    (trial,) = report["trials"]
    assert 0 < trial["per_s"] <= 105 and trial["p99_ms"] >= trial["p50_ms"] >= 20
    assert trial["host_mb"] > 50 and not report["is_finished"]
    assert report["time_ms"]["batch_predict_fn"] >= 20
    assert "<svg" in (tmp_path / "chart.svg").read_text()
    server = serve(model, environ={"OMP_NUM_THREADS": "1"}, **report["recommended"])
    assert server.post(b"1").json == 3


def test_it_fails_on_a_bad_sample_or_a_limit_that_nothing_meets(tmp_path):
    model = model_with(tmp_path, "item")
    assert "A sample was not answered. bad_input" in tune(model, "x").stderr
    done = tune(model, "1", "--max-p99-ms=1")
    assert done.returncode == 1 and done.stdout.count("too slow") == 2


def test_a_choice_that_changes_the_answers_is_no_good(serve, tmp_path):
    server = serve(model_with(tmp_path, "item + len(items)"), max_batch_delay_ms=50)
    meter = Meter([Sample(b"1", {})], deadline_s=30)
    assert meter.learn_answers(server.url) is None
    trial = meter.measure(server.url, server.process.pid, EventTally(), Choice(1, 32, 1), 8, 0.5)
    assert "The answer changed" in trial.problem
