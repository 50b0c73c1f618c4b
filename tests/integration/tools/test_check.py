"""`stoker check`, run as a user would on handlers that each have one fault."""

import json
import shutil
import subprocess
import tarfile

import pytest

from tests.harness import HANDLERS, PATIENCE_S, PHOTO, STOKER, clean_environ, make_model
from tests.local_handler import write_files

UNFIT = HANDLERS / "unfit"


def run(*arguments, sample="{}", environ=None):
    return subprocess.run(
        [*STOKER, "check", "--budget-s=1", *map(str, arguments)],
        input=sample,
        env=clean_environ(**(environ or {"STOKER_DEVICE": "cpu"})),
        capture_output=True,
        text=True,
        timeout=2 * PATIENCE_S,
        check=False,
    )


class Report:
    def __init__(self, result):
        assert result.stdout, result.stderr
        report = json.loads(result.stdout)
        self.status = result.returncode
        self.settings = report["settings"]
        self.findings = report["findings"]
        self.problems = [each["topic"] for each in self.findings if each["verdict"] == "problem"]
        assert report["passed"] == (self.status == 0)
        assert all(e["remedy"] for e in self.findings if e["verdict"] in ("warning", "problem"))

    def __getitem__(self, topic):
        return next(each for each in self.findings if each["topic"] == topic)


@pytest.fixture
def check(tmp_path):
    def check(handler, *flags, sample=(), environ=None):
        model = handler if handler.suffix != ".py" else make_model(tmp_path / "model", handler)
        flags = ("--sample=-", "--content-type=application/json", "--json", *flags)
        return Report(run(model, *flags, sample=json.dumps(sample), environ=environ))

    return check


def line_of(handler, text):
    lines = (UNFIT / handler).read_text().splitlines()
    return f"code/inference.py:{next(n for n, line in enumerate(lines, 1) if text in line)}"


def test_a_leak_is_traced_to_its_global_its_attribute_and_their_lines(check):
    report = check(UNFIT / "leaking.py", sample=["global", "graph"])
    assert (report.status, report.problems) == (1, ["growth"])
    figures = report["growth"]["figures"]
    assert figures["growth_per_request_mb"] == pytest.approx(3, rel=0.1)
    assert figures["holders"] == [
        {"name": "model.0.total", "line": line_of("leaking.py", "model[0].total =")},
        {"name": "inference.HISTORY", "line": line_of("leaking.py", "HISTORY.append")},
    ]
    assert "autograd" in report["growth"]["summary"]
    assert "STOKER_MAX_GROWTH_MB" in report.settings


@pytest.mark.cuda
def test_a_leak_on_the_gpu_is_found(check, simulated_gpus):
    gpus = simulated_gpus()
    report = check(UNFIT / "leaking.py", sample=["gpu"], environ=gpus.environ)
    assert report.problems == ["growth"]
    figures = report["growth"]["figures"]
    assert (figures["memory"], figures["growth_per_request_mb"]) == ("gpu", pytest.approx(4, 0.1))
    assert figures["holders"][0]["name"] == "inference.HISTORY"
    assert report["pre-fork"]["verdict"] == "ok"
    assert "All 2 tensors and the answer are as after" in report["pre-fork"]["summary"]
    assert report["peak memory"]["figures"]["gpu_total_mb"] == 8000


def test_an_uninterruptible_handler_draws_a_warning(check):
    report = check(UNFIT / "uninterruptible.py")
    assert (report.status, report["cancellation"]["verdict"]) == (0, "warning")
    assert "had not stopped" in report["cancellation"]["summary"]


def test_corrupted_state_is_found_and_the_recommended_setting_cures_it(check):
    # Most of each call is a wait for its batch, where a cancellation would show nothing.
    environ = {"STOKER_DEVICE": "cpu", "STOKER_MAX_BATCH_DELAY_MS": "500"}
    report = check(UNFIT / "corrupting.py", environ=environ | {"STOKER_ON_CANCEL": "keep"})
    assert (report.status, report.problems) == (1, ["next answer"])
    summary = report["next answer"]["summary"]
    assert line_of("corrupting.py", "time.sleep") in summary
    assert "$.score was 20 and is 40" in summary

    cured = check(UNFIT / "corrupting.py", environ={"STOKER_DEVICE": "cpu", **report.settings})
    assert (cured.status, cured["next answer"]["verdict"]) == (0, "ok")


def test_what_stops_a_deeper_pre_fork_is_a_warning_that_fails_a_strict_check(check):
    report = check(UNFIT / "threaded.py", "--strict")
    assert (report.status, report.problems) == (1, [])
    assert report["pre-fork"]["verdict"] == "warning"
    assert "left threads running (model-helper_0)" in report["pre-fork"]["summary"]
    assert report.settings == {"STOKER_PRELOAD": "imports"}
    # Its reply is a stream.
    assert report["next answer"]["verdict"] == "ok"
    latency = report["latency"]["figures"]
    assert "for a chunk" in report["latency"]["summary"] and latency["median_ms"] >= 200


def test_a_handler_that_dies_in_a_fork_fails(check):
    report = check(HANDLERS / "tied_to_its_pid.py", sample={"do": "identify"})
    assert (report.status, report.problems) == (1, ["pre-fork"])
    assert "2 calls failed" in report["pre-fork"]["summary"]
    assert report.settings == {"STOKER_PRELOAD": "imports"}


def test_a_handler_that_raises_only_in_a_fork_is_told_so(check):
    report = check(UNFIT / "raising_in_a_fork.py")
    assert (report.status, report.problems) == (1, ["pre-fork"])
    assert "belongs to another process" in report["pre-fork"]["summary"]
    assert report.settings == {"STOKER_PRELOAD": "off"}


def check_samples(tmp_path, samples, *flags):
    model = make_model(tmp_path / "model", UNFIT / "remembering.py")
    files = {f"{number}.json": json.dumps(sample) for number, sample in enumerate(samples)}
    folder = write_files(tmp_path / "samples", files | {".DS_Store": ""})
    return Report(run(model, "--sample", folder, "--json", *flags))


def test_an_answer_that_depends_on_an_earlier_call_fails_and_so_does_what_is_left_behind(tmp_path):
    report = check_samples(tmp_path, [{"n": n, "cached": True, "untidy": True} for n in (1, 2)])
    assert set(report.problems) == {"order", "resources"}
    assert "0.json depends on the calls before it: $.score was" in report["order"]["summary"]
    left = {each["figures"]["resource"] for each in report.findings if each["topic"] == "resources"}
    assert left - {"shared_files"} == {"descriptors", "threads", "temporary_files", "stray_files"}


def test_answers_are_compared_with_another_servers(tmp_path, serve):
    old = serve(make_model(tmp_path / "old", UNFIT / "remembering.py"), environ={"DRIFT": "0.001"})
    report = check_samples(tmp_path, [{"n": 3}, {"n": 3000}], "--against", old.url)
    assert report.problems == ["against"]
    (difference,) = report["against"]["figures"]["differences"]
    assert "0.json" in difference and difference.endswith("was 1.001 and is 1.0")
    flags = f"--against={old.url}/predictions/model", "--tolerance=0.01"
    assert check_samples(tmp_path, [{"n": 3}], *flags)["against"]["verdict"] == "ok"


def test_a_call_that_outlasts_the_budget_is_not_repeated(tmp_path):
    report = check_samples(tmp_path, [{"n": 1, "sleep_s": 8}])
    assert report["latency"]["figures"]["calls"] == 1
    assert "cancellation" in report["budget"]["summary"]


def test_a_misplaced_handler_fails(check, tmp_path):
    shutil.copy(UNFIT / "corrupting.py", tmp_path / "inference.py")
    with tarfile.open(tmp_path / "model.tar.gz", "w:gz") as tar:
        tar.add(tmp_path / "inference.py", "src/inference.py")
        tar.add(PHOTO, "weights.bin")
    report = check(tmp_path / "model.tar.gz")
    assert (report.status, report.problems) == (1, ["layout"])
    assert "found src/inference.py" in report["layout"]["summary"]
    assert report["latency"]["verdict"] == "skipped"


def test_a_sample_that_the_model_refuses_fails():
    result = run("--example=segment", "--sample=-", sample="not a picture")
    assert result.returncode == 1
    assert "Call 1 failed with bad_input" in result.stdout
    assert "--content-type" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "environ", "message"),
    [
        (["--sample=-"], None, "either MODEL or --example"),
        (["m", "--sample=missing.jpg"], None, "No such file"),
        (["m", "--sample=-", "--accept=a\r\nb"], None, "printable ASCII"),
        (["m", "--sample=-", "--against=127.0.0.1:9"], None, "Start the old server"),
        (["m", "--sample=-"], {"STOKER_DEADLINE_S": "soon"}, "STOKER_DEADLINE_S is 'soon'"),
    ],
)
def test_a_mistake_in_the_command_is_refused_before_any_server_starts(arguments, environ, message):
    result = run(*arguments, environ=environ)
    assert result.returncode == 2
    assert message in result.stderr
    assert "Starting" not in result.stderr


@pytest.mark.parametrize(
    ("order", "verdict", "summary"),
    [
        ({}, "ok", "gives the same answer in a new worker"),
        ({"lock": True}, "problem", "context.session['lock'] cannot be written"),
    ],
)
def test_a_session_is_moved_to_a_new_worker(check, tmp_path, order, verdict, summary):
    (click := tmp_path / "click.json").write_text('{"do": "add", "add": 1, "is_quiet": true}')
    sample = {"do": "open", "is_quiet": True, **order}
    report = check(HANDLERS / "totals.py", f"--session-sample={click}", sample=sample)
    assert report["sessions"]["verdict"] == verdict and summary in report["sessions"]["summary"]
    assert report["growth"]["verdict"] == "skipped"
