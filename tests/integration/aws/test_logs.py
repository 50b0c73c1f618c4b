"""`stoker logs`. moto ignores some filters and never throttles, so the requests themselves are
checked against the Stubber, and what comes back is always filtered again."""

import gzip
import json
import re
import signal
import subprocess
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
from botocore.awsrequest import AWSResponse

from stoker.tools.log_analysis._events import Selection, format_time, parse_line, parse_since
from stoker_aws._cloudwatch import now_ms
from tests.harness import HANDLERS, PATIENCE_S, STOKER, wait_for
from tests.integration.aws.conftest import put_lines

GROUP = "/aws/sagemaker/Endpoints/seg"
HOUR_MS = 3_600_000
TROUBLE_PATTERN = (
    "?error ?Error ?ERROR ?warning ?Warning ?WARN ?fail ?Fail ?Traceback ?Exception ?Bad"
)


def line(event="request", level="info", hours_ago=0, **fields):
    time = format_time(datetime.now(UTC) - timedelta(hours=hours_ago))
    return json.dumps({"time": time, "level": level, "event": event, **fields})


def shown(result):
    """The names of the events that were listed."""
    return re.findall(r"^\d\d:\S+  \w+ +(\w+)", result.stdout, re.MULTILINE)


def page(*events, token=None):
    listed = [{"eventId": name, "timestamp": now_ms(), "message": line(name)} for name in events]
    return {"events": listed} | ({"nextToken": token} if token else {})


@pytest.fixture
def read_file(cloud, tmp_path):
    def read(lines, *options, encoding="utf-8", **expected):
        (tmp_path / "log").write_bytes("\n".join(lines).encode(encoding))
        return cloud.run("logs", tmp_path / "log", *options, **expected)

    return read


@pytest.fixture(scope="module")
def troubled(serve_for_module):
    """A real server whose handler has leaked 5 MB a request, hung, and raised."""
    server = serve_for_module(max_growth_mb=40)
    leaks = 0
    while not server.events("worker_recycled"):
        leaks += 1
        assert server.invoke("leak", size_mb=5).status == 200
        assert leaks < 100
    hung = 0
    while hung < 3:  # On a slow machine the deadline may come before the handler starts.
        server.wait_ready()
        reply = server.invoke("sleep", deadline_ms=250)
        hung += server.event(request_id=reply.request_id).get("where", "").endswith("in sleep")
    server.wait_ready()
    server.failed_id = server.invoke("fail").request_id
    server.event(request_id=server.failed_id)
    return server


def test_the_summary_names_a_leak_and_a_hang(cloud, moto, troubled):
    put_lines(moto, GROUP, "AllTraffic/i-1", troubled.log.splitlines(), now_ms())
    source = (HANDLERS / "puppet.py").read_text().splitlines()
    hanging_line = source.index("    time.sleep(seconds)") + 1

    told = cloud.run("logs", "--endpoint=seg", "--summary").stdout

    assert f"hangs or is too slow at code/inference.py:{hanging_line} in sleep: 3 of" in told
    growth_mb = float(re.search(r"leaks host memory, about ([\d.]+) MB a request", told)[1])
    assert growth_mb == pytest.approx(5, rel=0.2)
    timeouts = len(troubled.events(code="deadline_exceeded"))
    assert f"Errors by code: deadline_exceeded {timeouts}, handler_error 1\n" in told
    assert re.search("Recycles by reason: .*host_growth 1", told)
    assert f"({len(troubled.events('request'))} succeeded" in told
    assert re.search(f"RuntimeError: it broke .*request_id={troubled.failed_id}", told)


@pytest.mark.parametrize("release", ["76126b2", "acdf4f2"])
def test_a_log_that_a_release_wrote_opens_whole(cloud, release):
    path = Path(__file__).parent / "logs" / f"{release}.jsonl"
    events = [json.loads(each)["event"] for each in path.read_text().splitlines()]
    assert shown(cloud.run("logs", path)) == [name for name in events if name != "metrics"]
    told = cloud.run("logs", path, "--summary").stdout
    assert "Requests: 16 (10 succeeded, 4 failed, 2 cancelled)" in told
    assert "Recycles by reason: killed 1, died 1, host_growth 1" in told
    assert "leaks host memory, about 90 MB a request" in told
    assert re.search(r"spent their time:\n  1 in .*, up to .* ms: \w+-\w+\n", told)


def test_one_request_is_shown_with_its_traceback(cloud, moto, troubled):
    put_lines(moto, GROUP, "AllTraffic/i-1", troubled.log.splitlines(), now_ms())
    result = cloud.run("logs", "--endpoint=seg", f"--request-id={troubled.failed_id}")
    assert shown(result) == ["request_failed"]
    assert re.search(r'\n    Traceback .*\n      File ".*inference.py", line', result.stdout)


def test_the_summarys_figures(read_file):
    lines = [line(status=200, total_ms=ms, queue_ms=ms / 10) for ms in range(1000, 0, -1)]
    for where in ("a.py:1 in f", "b.py:2 in g", "b.py:2 in g"):
        lines.append(line("request_failed", code="deadline_exceeded", where=where, total_ms=9e9))
    lines += [
        line("request_cancelled"),
        line(status=404),
        line("worker_recycled", reason="max_requests", growth_per_request_mb=99),
        line("worker_died", "error", message="The worker was killed by SIGBUS.", hint="See shm."),
        line("metrics", growth_per_request=2**19),
    ]
    told = read_file(lines, "--summary").stdout
    assert "Requests: 1,005 (1,000 succeeded, 4 failed, 1 cancelled)" in told
    assert "p50 500.0 ms, p90 900.0 ms, p99 990.0 ms, max 1,000.0 ms" in told
    assert "in the queue: p50 50.0 ms" in told
    assert "Recycles by reason: max_requests 1, died 1" in told
    assert "Memory growth per request: 0.5 MB" in told
    assert "at b.py:2 in g: 2 of 3 timeouts" in told
    assert "SIGBUS.  See shm." in told
    assert "leaks" not in told


def test_the_summary_tells_health_from_silence(read_file):
    assert "Nothing is wrong" in read_file([line(status=200, total_ms=1)], "--summary").stdout
    assert "No events were found" in read_file(["plain text"], "--summary", status=1).stderr


@pytest.mark.parametrize(
    ("trouble", "words"),
    [
        (line("request_cancelled", "warning", where="a.py:1 in f"), "Callers left.*a.py:1 in f"),
        (line("health_changed", "error", message="The GPUs are lost."), "The GPUs are lost"),
        (line("gpu_xid", "error", message="Xid 79"), "gpu_xid .*Xid 79"),
        ("in/a.csv: Bad HTTP status received from algorithm: 413", "not Stoker's.*in/a.csv"),
    ],
    ids=["cancelled", "dead", "xid", "the host's"],
)
def test_trouble_that_failed_no_request_is_still_a_finding(read_file, trouble, words):
    told = read_file([line(status=200, total_ms=1), trouble], "--summary").stdout
    assert re.search(f"What is wrong:\n- .*{words}", told)


def test_each_source_reads_its_own_group(cloud, moto):
    components = "/aws/sagemaker/InferenceComponents"
    for group, stream, name in [
        (GROUP, "AllTraffic/i-1", "of_endpoint"),
        (f"{components}/seg-2", "i-1", "of_component"),
    ]:
        put_lines(moto, group, stream, [line(name)], now_ms())
    assert shown(cloud.run("logs", "--endpoint=seg")) == ["of_endpoint"]
    assert shown(cloud.run("logs", "--component=seg-2")) == ["of_component"]
    assert shown(cloud.run("logs", "--endpoint=seg-2")) == ["of_component"]
    assert "no log group" in cloud.refusal("logs", "--endpoint=absent")


def test_a_transform_job_reads_only_its_own_streams(cloud):
    request = {"logGroupName": "/aws/sagemaker/TransformJobs", "logStreamNamePrefix": "job/"}
    cloud.stub("logs").add_response("filter_log_events", page("a"), request | {"startTime": 0})
    assert shown(cloud.run("logs", "--transform-job=job")) == ["a"]


def test_since_is_an_hour_unless_it_is_given(cloud, moto):
    put_lines(moto, GROUP, "i-1", [line("old", hours_ago=3)], now_ms() - 3 * HOUR_MS)
    assert "No events were found since" in cloud.run("logs", "--endpoint=seg").stderr
    assert shown(cloud.run("logs", "--endpoint=seg", "--since=4h")) == ["old"]


@pytest.mark.parametrize(
    ("option", "pattern", "expected"),
    [
        ("--request-id=abc-01", '"abc-01"', ["wanted", "text"]),
        ("--errors", TROUBLE_PATTERN, ["wanted", "text"]),
    ],
)
def test_a_filter_is_sent_and_applied_again(cloud, option, pattern, expected):
    lines = [
        line("lookalike", request_id="abc-012", message="no error in abc-01"),
        line("wanted", "error", request_id="abc-01"),
        "in/abc-01.csv: Bad HTTP status received from algorithm: 500",
        "all is well",
    ]
    events = [{"eventId": text, "timestamp": now_ms(), "message": text} for text in lines]
    request = {"logGroupName": "/aws/sagemaker/InferenceComponents/c", "filterPattern": pattern}
    request["startTime"] = 1_767_225_600_000
    cloud.stub("logs").add_response("filter_log_events", {"events": events}, request)
    assert shown(cloud.run("logs", "--component=c", "--since=2026-01-01", option)) == expected


def test_every_page_is_read_through_gaps_and_throttling(cloud, monkeypatch):
    """Not the Stubber, which would answer before botocore's retries are reached."""
    throttled = [(400, {"__type": "ThrottlingException"})] * 8
    replies = [(200, page("a", token="2")), (200, page(token="3")), *throttled, (200, page("b"))]
    tokens, pauses_s = [], []

    def answer(request, **_):
        tokens.append(json.loads(request.body).get("nextToken"))
        status, body = replies.pop(0)
        raw = SimpleNamespace(stream=lambda: [json.dumps(body).encode()])
        return AWSResponse(request.url, status, {}, raw)

    monkeypatch.setattr("time.sleep", pauses_s.append)
    cloud.account.client("logs").meta.events.register("before-send", answer)
    assert shown(cloud.run("logs", "--component=c")) == ["a", "b"]
    assert tokens == [None, "2", *["3"] * 9]
    assert len(pauses_s) == 8


def test_a_dead_network_is_not_tried_for_as_long_as_throttling(cloud, monkeypatch):
    pauses_s = []
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
    monkeypatch.setattr("time.sleep", pauses_s.append)
    assert "Could not connect" in cloud.refusal("logs", "--component=c")
    assert len(pauses_s) == 2


def test_following_shows_each_event_once_even_if_it_comes_late(cloud, moto):
    arrivals = [("i-1", "first", 0), ("i-1", "second", 0), ("i-2", "late", 5000)]

    def deliver():
        if not arrivals:
            raise KeyboardInterrupt
        stream, name, age_ms = arrivals.pop(0)
        put_lines(moto, GROUP, stream, [line(name)], now_ms() - age_ms)

    cloud.on_pause = deliver
    result = cloud.run("logs", "--endpoint=seg", "--follow")
    assert shown(result) == ["first", "second", "late"]
    assert "no log group" in result.stderr


def test_following_a_file_joins_half_lines_and_survives_rotation(tmp_path):
    log, output, second = tmp_path / "log", tmp_path / "output", line("second")
    log.write_text(f"{line('first')}\n{second[:20]}")
    with output.open("w") as sink:
        process = subprocess.Popen([*STOKER, "logs", log, "--follow"], stdout=sink)
    try:
        wait_for(lambda: "first" in output.read_text())
        with log.open("a") as file:
            file.write(f"{second[20:]}\n")
        wait_for(lambda: "second" in output.read_text())
        log.write_text(f"{line('third')}\n")
        wait_for(lambda: "third" in output.read_text())
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE_S) == 0
    finally:
        process.kill()
    assert [text.split()[-1] for text in output.read_text().splitlines()[1:]] == [
        "first", "second", "third",
    ]  # fmt: skip


@pytest.mark.parametrize("options", [[], ["--summary"]])
def test_log_text_cannot_steer_a_terminal(read_file, options):
    nasty = "\x1b]0;title\x07\x9b2J\u202e\x08"
    fields = {"code": nasty, "message": f"{nasty}\r", "stack": f"a\n{nasty}", nasty: [nasty]}
    lines = [line("request_failed", nasty, **fields), nasty]
    told = read_file(lines, *options, color=True).stdout
    assert "\\x1b]0;title\\x07" in told
    assert told.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("encoding", "shape"),
    [
        ("utf-8-sig", "{}\r"),
        ("utf-16", "{}\r"),
        ("utf-8", "\n{}\n"),
        ("utf-8", "stoker-1  | 2026-03-01T12:00:00.123456789Z {}"),
    ],
)
def test_a_log_is_read_however_it_was_saved(read_file, encoding, shape):
    lines = [shape.format(line(name)) for name in ("first", "metrics", "second")]
    assert shown(read_file(lines, encoding=encoding)) == ["first", "second"]


def test_a_compressed_log_is_not_shown_as_text(cloud):
    assert "zcat" in cloud.refusal("logs", "-", input=gzip.compress(line().encode()))


@pytest.mark.parametrize("options", [[], ["--summary"]])
def test_odd_lines_do_not_stop_the_rest(read_file, options):
    odd = ["[1]", '{"time": 1}', '{"a":' * 5000, line()[:30], line(message="\ud800")]
    odd += [line(status="ok", total_ms=[], queue_ms=10**400), line("worker_recycled", reason={})]
    told = read_file([*odd, line("start_failed", message="the end")], *options).stdout
    assert "the end" in told
    assert ("Not counted: 5 lines" in told) == bool(options)


def test_since_takes_spans_and_times():
    now = datetime(2026, 3, 1, 12, tzinfo=UTC)
    for text in ("90m", "1.5h", "2026-03-01T10:30", "2026-03-01 11:30+01:00"):
        assert format_time(parse_since(text, now)) == "2026-03-01T10:30:00.000Z"
    for text in ("yesterday", "5", "99999999999w", "9999-12-31T23:59-05:00"):
        with pytest.raises(ValueError, match="is not like 30s"):
            parse_since(text, now)
    earlier = parse_line("text", "2026-03-01T10:29:59.999Z")
    assert not Selection("2026-03-01T10:30:00.000Z").takes(earlier)
