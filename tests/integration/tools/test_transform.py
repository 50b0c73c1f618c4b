"""`stoker transform`, and the server's side of a batch job."""

import gzip
import json
import os
import pty
import signal
import socket
import subprocess
import threading
from contextlib import suppress
from wsgiref.simple_server import make_server

import boto3
import psutil
import pytest

from tests.harness import PATIENCE_S, STOKER, clean_environ, is_running, make_model, wait_for
from tests.local_aws import local_aws

MB = 2**20
CSV = ("--content-type=text/csv", "--accept=text/csv", "--split-type=Line", "--assemble-with=Line")
SINGLE = "--batch-strategy=SingleRecord"


@pytest.fixture(scope="module")
def server(serve_for_module):
    environ = {"SAGEMAKER_BATCH": "true", "SAGEMAKER_MAX_PAYLOAD_IN_MB": "0"}
    return serve_for_module("rows", workers=2, environ=environ)


class Folders:
    """A job's input and output, and the command that runs it."""

    def __init__(self, root, server):
        self.root, self.input, self.output = root, root / "in", root / "out"
        self.target = f"--url={server.url}"
        self.environ = clean_environ()

    def put(self, name, data):
        (self.input / name).parent.mkdir(parents=True, exist_ok=True)
        (self.input / name).write_bytes(data.encode() if isinstance(data, str) else data)

    def outputs(self):
        files = (path for path in self.output.rglob("*") if path.is_file())
        return {str(path.relative_to(self.output)): path.read_text() for path in files}

    def start(self, *flags, stderr=subprocess.PIPE):
        command = [*STOKER, "transform", self.input, self.output, self.target, *flags]
        return subprocess.Popen(command, stderr=stderr, text=True, env=self.environ)

    def run(self, *flags, status=0):
        process = self.start(*flags)
        said = process.communicate(timeout=PATIENCE_S)[1]
        assert process.returncode == status and "Traceback" not in said, said
        return said


@pytest.fixture
def job(tmp_path, server):
    return Folders(tmp_path, server)


def numbered(count, padding=0):
    return "".join(f"{n},{1:0{padding}}\n" for n in range(count))


def sums(count):
    return "".join(f"{n + 1}\n" for n in range(count))


def test_the_server_offers_its_real_worker_count(server):
    assert server.get("/execution-parameters").json == {
        "MaxConcurrentTransforms": 2,
        "BatchStrategy": "MULTI_RECORD",
        "MaxPayloadInMB": 0,
    }


def test_in_batch_a_request_that_is_likely_to_be_late_queues_anyway(server, tmp_path):
    def occupy(name):
        call = server.send(f"wait,{tmp_path}/go,{tmp_path}/{name}", "text/csv")
        wait_for((tmp_path / name).exists)
        return call

    calls = [occupy("first"), occupy("second")]
    for deadline_ms in (300, 100):  # By the second, the workers have run for longer than that.
        headers = {"X-Amzn-SageMaker-Custom-Attributes": f"deadline_ms={deadline_ms}"}
        assert server.post("1", "text/csv", headers=headers).error["code"] == "deadline_exceeded"
    (tmp_path / "go").touch()
    assert [call.reply().status for call in calls] == [200, 200]


def test_with_no_payload_limit_a_file_of_any_size_goes_in_chunks(job):
    job.put("large", bytes(101 * MB))
    job.run()
    described = json.loads(job.outputs()["large.out"])
    assert (described["size"], described["is_chunked"]) == (101 * MB, True)


def test_each_file_gives_one_output_in_the_matching_folder(job):
    job.put("a.csv", numbered(3000, padding=1000))
    job.put("deep/b c.csv", "1,2\r\n\r\n3,4")
    job.put("empty.csv", "")
    job.put(".DS_Store", "not a record")
    said = job.run(*CSV, "--max-payload-mb=1")
    assert job.outputs() == {
        "a.csv.out": sums(3000),
        "deep/b c.csv.out": "3\n\n7\n",
        "empty.csv.out": "",
    }
    assert said.startswith("3 files written")


def test_order_is_kept_when_a_later_record_finishes_first(job):
    job.put("a", f"wait,{job.root}/go\n1\n\n2\ntouch,{job.root}/go\n3\n")
    job.run(*CSV, SINGLE)
    assert job.outputs() == {"a.out": "wait\n1\n\n2\ntouch\n3\n"}


def test_files_are_transformed_side_by_side(job):
    job.put("a", f"wait,{job.root}/go")
    job.put("b", f"touch,{job.root}/go")
    job.run("--content-type=text/csv")
    assert job.outputs() == {"a.out": "wait\n", "b.out": "touch\n"}


def test_a_request_holds_as_many_lines_as_fit(job):
    job.put("a", (b"x" * 1023 + b"\n") * 2500)
    job.run("--split-type=Line", "--assemble-with=Line", "--max-payload-mb=1", "--accept=a/b")
    requests = list(map(json.loads, job.outputs()["a.out"].splitlines()))
    assert [request["size"] for request in requests] == [MB, MB, 452 * 1024]
    assert {(request["accept"], request["is_chunked"]) for request in requests} == {("a/b", False)}


def test_gzip_is_undone_and_a_damaged_file_gets_no_output(job):
    job.put("a.gz", gzip.compress(b"1,2\n") + gzip.compress(b"3,4\n"))
    job.put("cut.gz", gzip.compress(numbered(3000, padding=1000).encode())[:-20])
    job.put("plain", "1,2\n")
    said = job.run(*CSV, "--compression-type=Gzip", "--max-payload-mb=1", status=1)
    assert job.outputs() == {"a.gz.out": "3\n7\n"}
    assert "cut.gz: It cannot be read" in said and "plain: It cannot be read: Not a gzip" in said


def test_filters_and_a_join_put_each_id_beside_its_result(job):
    job.put("a", '{"id": "x", "row": [1, 2]}\n{"id": "y", "row": [3]}\n')
    job.run(
        *(flag.replace("text/csv", "application/jsonlines") for flag in CSV),
        *("--input-filter=$.row", "--join-source=Input"),
        "--output-filter=$['id','SageMakerOutput']",
    )
    assert list(map(json.loads, job.outputs()["a.out"].splitlines())) == [
        {"id": "x", "SageMakerOutput": {"sum": 3}},
        {"id": "y", "SageMakerOutput": {"sum": 3}},
    ]


def test_a_failure_names_its_file_and_record_and_the_other_files_go_on(job):
    job.put("a", numbered(2))
    job.put("b", numbered(1500, padding=1000) + f"fail,{job.root}/calls\n" + numbered(9))
    job.put("c", numbered(2))
    said = job.run(*CSV, "--max-payload-mb=1", status=1)
    assert "Failed: b, record 1501: 500 handler_error" in said and "this row is cursed" in said
    assert "2 files written (4 records), 1 failed" in said
    assert job.outputs() == {"a.out": sums(2), "c.out": sums(2)}


@pytest.mark.parametrize(
    ("row", "flags", "calls"),
    [("fail", (), 4), ("fail", ("--max-retries=1",), 2), ("refuse", (), 1)],
)
def test_a_server_error_is_retried_and_bad_input_is_not(job, row, flags, calls):
    job.put("a", f"{row},{job.root}/calls")
    said = job.run(*CSV, *flags, status=1)
    assert len((job.root / "calls").read_text()) == calls
    assert "\x1b" not in said


def test_a_killed_worker_loses_and_repeats_no_line(job):
    job.put("a", numbered(50) + f"die_twice,{job.root}/calls\n" + numbered(50))
    job.run(*CSV, SINGLE)
    assert job.outputs() == {"a.out": sums(50) + "die_twice\n" + sums(50)}
    assert (job.root / "calls").read_text() == "xxx"


def test_a_request_that_gets_no_reply_times_out(job):
    job.put("a", f"wait,{job.root}/never")
    said = job.run(*CSV, "--timeout-s=1", "--max-retries=0", status=1)
    assert "a, record 1: No reply came in 1 s." in said


def test_a_rerun_skips_finished_files_and_never_reads_its_own_output(job):
    job.output = job.input / "results"
    for name in ("done", "changed"):
        job.put(name, "1")
    job.put("broken", f"refuse,{job.root}/calls")
    job.run(*CSV, status=1)
    (job.output / "done.out").write_text("untouched")
    os.utime(job.output / "changed.out", (0, 0))
    job.put("changed", "2")
    job.put("broken", "3")
    assert "2 files written (2 records), 1 skipped" in job.run(*CSV, "--skip-finished")
    assert job.outputs() == {"done.out": "untouched", "changed.out": "2\n", "broken.out": "3\n"}
    assert "Nothing to do" in job.run(*CSV, "--skip-finished")


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_job_leaves_an_earlier_output_as_it_was(job, signum):
    job.put("a", "1")
    job.run(*CSV)
    job.put("a", numbered(20) + f"wait,{job.root}/never,{job.root}/started\n")
    process = job.start(*CSV, SINGLE)
    wait_for((job.root / "started").exists)
    assert job.outputs()["a.out"] == "1\n"
    process.send_signal(signum)
    assert "Traceback" not in process.communicate(timeout=PATIENCE_S)[1]
    assert process.returncode == 1
    assert job.outputs() == {"a.out": "1\n"}


def test_a_terminal_gets_a_progress_bar(job):
    job.put("a", "1")
    job.environ |= {"TERM": "xterm", "COLUMNS": "100"}
    ours, theirs = pty.openpty()
    process, shown = job.start(*CSV, stderr=theirs), b""
    os.close(theirs)
    with os.fdopen(ours, "rb", buffering=0) as terminal, suppress(OSError):
        while piece := terminal.read(4096):
            shown += piece
    assert process.wait(PATIENCE_S) == 0
    assert b"0/1 files" in shown and b"1/1 files" in shown


def test_slips_are_reported_before_any_work(job):
    assert "No such file" in job.run(status=1)
    job.input.mkdir()
    assert "There are no files" in job.run(status=1)
    job.put("a", "1")
    assert "either --model or --url" in job.run("--model=m", status=2)
    assert "must be 0 to 100" in job.run("--max-payload-mb=500", status=2)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        job.target = f"--url=127.0.0.1:{closed.getsockname()[1]}"
        assert "No server is listening" in job.run(status=1)
    job.output = job.input / "a"
    assert "Cannot write to" in job.run(status=1)


def test_another_container_is_awaited_retried_and_given_the_hosts_defaults(job):
    calls = []

    def container(environ, start_response):
        calls.append(path := environ["PATH_INFO"])
        body = environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        is_first = calls.count(path) == 1
        start_response("404 No" if "execution" in path else "503 No" if is_first else "200 OK", [])
        return [b"%d" % len(body)]

    job.put("a", (b"x" * 1023 + b"\n") * 7 * 1024)
    with make_server("127.0.0.1", 0, container) as other:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        job.target = f"--url=http://127.0.0.1:{other.server_port}"
        said = job.run(*CSV)
        other.shutdown()
    assert said.startswith("Waiting") and "/ping answers 503" in said
    assert job.outputs() == {"a.out": f"{6 * MB}\n{MB}\n"}
    assert calls == ["/ping"] * 2 + ["/execution-parameters"] + ["/invocations"] * 3


def test_s3_prefixes_are_read_and_written_as_the_host_does(job):
    with local_aws() as endpoint:
        job.environ["AWS_ENDPOINT_URL"] = endpoint
        s3 = boto3.client("s3", endpoint_url=endpoint)
        s3.create_bucket(Bucket="transform")
        bad = f"refuse,{job.root}/calls"
        for key, body in {"in/a": "1,2", "in/x/": "", "in/x/b": "3", "in/bad": bad}.items():
            s3.put_object(Bucket="transform", Key=key, Body=body)
        folder, job.input, job.output = job.output, "s3://transform/in", "s3://transform/out"
        job.run(*CSV, status=1)
        listed = s3.list_objects_v2(Bucket="transform", Prefix="out")["Contents"]
        assert [item["Key"] for item in listed] == ["out/a.out", "out/x/b.out"]
        assert s3.get_object(Bucket="transform", Key="out/a.out")["Body"].read() == b"3\n"
        assert "2 skipped" in job.run(*CSV, "--skip-finished", status=1)

        job.output = "s3://no-such-bucket/out"
        assert "NoSuchBucket" in job.run(*CSV, status=1)

        s3.put_object(Bucket="transform", Key="in/x/../../escape", Body="1")
        job.input, job.output = "s3://transform/in/x/", folder
        assert "leads out of the output folder" in job.run(*CSV, status=1)
        assert job.outputs() == {"b.out": "3\n"}


# With a server of its own.


@pytest.fixture
def own_job(job):
    job.target = f"--model={make_model(job.root / 'model', 'rows')}"
    job.environ["STOKER_DEVICE"] = "cpu"
    return job


def test_a_job_tells_its_own_server_what_the_host_would_and_then_stops_it(own_job):
    own_job.put("a", "x")
    log = own_job.root / "log"
    own_job.run(SINGLE, "--max-payload-mb=20", "--timeout-s=3600", f"--server-log={log}")
    described = json.loads(own_job.outputs()["a.out"])
    assert 590 < described["remaining_s"] < 3590
    assert described["environ"] == {
        "SAGEMAKER_BATCH": "true",
        "SAGEMAKER_BATCH_STRATEGY": "SINGLE_RECORD",
        "SAGEMAKER_MAX_PAYLOAD_IN_MB": "20",
    }
    events = list(map(json.loads, log.read_text().splitlines()))
    assert events[0]["url"].startswith("http://127.0.0.1:")
    assert events[-1]["event"] == "server_stopped"


def test_a_model_that_cannot_load_says_why(own_job):
    own_job.put("a", "x")
    (own_job.root / "model/code/inference.py").write_text("raise OSError('no weights here')")
    said = own_job.start().communicate(timeout=PATIENCE_S)[1]
    assert "The server did not start" in said and "no weights here" in said


def test_a_killed_job_leaves_no_server_and_no_output(own_job):
    own_job.environ["STOKER_DRAIN_S"] = "0"
    own_job.put("a", "".join(f"wait,{own_job.root}/never,{own_job.root}/{n}\n" for n in "12"))
    with own_job.start(*CSV, SINGLE, "--workers=2") as process:
        wait_for(lambda: all((own_job.root / n).exists() for n in "12"), "both workers")
        family = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    wait_for(lambda: not any(is_running(member.pid) for member in family), "the server to stop")
    assert len(family) >= 5  # The arbiter, the front, the template and two workers.
    assert "a.out" not in own_job.outputs()


def test_the_content_type_comes_from_the_suffix(job):
    job.put("a.csv", "7,1,2\n")
    job.run(*CSV[1:], "--input-filter=$[1:]")
    assert job.outputs() == {"a.csv.out": "3\n"}
    job.put("large.jpg", bytes(2 * MB))
    said = job.run("--max-payload-mb=1", status=1)
    assert "large.jpg" in said and "--split-type" not in said
    assert job.outputs()["a.csv.out"].strip() == "10"


def test_results_whose_columns_change_between_requests_are_not_run_together(job):
    def container(environ, start_response):
        body = environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        start_response(
            "404 No" if "execution" in environ["PATH_INFO"] else "200 OK",
            [("Content-Type", "text/csv")],
        )
        return [b"cat,dog\n1,0\n" if b"1" in body else b"dog,cat\n1,0\n"]

    job.put("a", "x\n1\n2\n")
    with make_server("127.0.0.1", 0, container) as other:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        job.target = f"--url=http://127.0.0.1:{other.server_port}"
        said = job.run(*CSV, SINGLE, status=1)
        other.shutdown()
    assert "cat,dog" in said and "dog,cat" in said and not job.outputs()
