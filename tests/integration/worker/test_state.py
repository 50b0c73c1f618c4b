"""With default settings, no caller is answered from state that another's leaving cut short."""

from textwrap import dedent

import pytest

from tests.harness import wait_for


@pytest.fixture
def serve_stateful(serve, tmp_path):
    def start(kind, **settings):
        return serve("stateful", environ={"STATE": kind, "OUT": str(tmp_path)}, **settings)

    return start


def abandon(server, tmp_path, **order):
    call = server.begin(token=7, started=tmp_path / "in", until=tmp_path / "go", **order)
    wait_for((tmp_path / "in").exists)
    call.leave()


@pytest.mark.parametrize("kind", ["cache_in_two_lists", "lazy_load", "transaction"])
def test_an_interrupted_worker_never_serves_again(serve_stateful, tmp_path, kind):
    server = serve_stateful(kind)
    pid = server.workers()[0]["pid"]
    abandon(server, tmp_path)
    assert [server.invoke(token=token).json["token"] for token in (8, 7, 9)] == [8, 7, 9]
    assert server.event("worker_recycled", pid=pid)["reason"] == "on_cancel"


def test_a_file_that_is_being_written_is_left_to_be_finished(serve_stateful, tmp_path):
    server = serve_stateful("cache_file")
    abandon(server, tmp_path)
    wait_for(lambda: (w := server.workers()[0])["state"] != "busy" and w["state_s"] > 1.5)
    assert server.workers()[0]["state"] == "interrupted"
    (tmp_path / "go").touch()
    assert server.invoke(token=5).json["token"] == 5


def test_a_scratch_folder_of_the_load_is_each_workers_own(serve_stateful, tmp_path):
    server = serve_stateful("scratch_folder", workers=2)
    assert "to have to itself" in server.status()["template"]["reason"]
    first = server.begin(token=1, started=tmp_path / "in", until=tmp_path / "go")
    wait_for((tmp_path / "in").exists)
    assert server.invoke(token=2).json["token"] == 2
    (tmp_path / "go").touch()
    assert first.reply().json["token"] == 1


def test_impatient_callers_cannot_keep_a_lazy_load_from_finishing(serve, tmp_path):
    (tmp_path / "inference.py").write_text(
        "import functools, json, time\n"
        "load = functools.cache(time.sleep)\n"
        "def model_fn(model_dir): pass\n"
        "def transform_fn(model, body, content_type, accept):\n"
        "    return [load(json.loads(body)['load_s'])]\n"
    )
    server = serve(tmp_path)
    # Longer than a call's deadline and its grace period, which is as long as a worker's start.
    load_s = 0.8 + max(0.5, server.event("worker_ready")["start_ms"] / 1000)
    wait_for(lambda: server.invoke(deadline_ms=300, load_s=load_s).status == 200, "an answer")
    server.event("worker_recycled", reason="on_cancel")


def script(tmp_path, source):
    (tmp_path / "inference.py").write_text(dedent(source) + "def model_fn(model_dir): pass\n")
    return tmp_path


def test_a_folder_that_is_being_filled_is_left_to_be_finished(serve, tmp_path):
    source = """
        import os, time
        def transform_fn(model, body, content_type, accept, context):
            if not os.path.isdir("shards"):
                os.mkdir("shards")
                while not context.cancelled:
                    time.sleep(0.01)
                for index in range(10):
                    open(f"shards/{index}", "w").close()
                    time.sleep(0.15)
            return [len(os.listdir("shards"))]
    """
    server = serve(script(tmp_path, source))
    call = server.begin()
    wait_for((tmp_path / "shards").exists)
    call.leave()
    assert server.invoke().json == [10]


def test_what_input_fn_sets_on_its_context_is_there_for_its_own_output_fn(serve, tmp_path):
    source = """
        import json
        def input_fn(body, content_type, context):
            context.user = json.loads(body)["user"]
        def batch_predict_fn(items, model):
            return [len(items)] * len(items)
        def output_fn(size, accept, context):
            return [context.user, size]
    """
    server = serve(script(tmp_path, source), max_batch_size=3, max_batch_delay_ms=20_000)
    calls = [server.begin(user=user) for user in "abc"]
    assert [call.reply().json for call in calls] == [["a", 3], ["b", 3], ["c", 3]]
