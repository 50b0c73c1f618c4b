"""With default settings, no caller is answered from state that another's leaving cut short."""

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
        "import functools, time\n"
        "load = functools.cache(lambda: time.sleep(1.3))\n"
        "def model_fn(model_dir): pass\n"
        "def transform_fn(model, body, content_type, accept): return [load()]\n"
    )
    server = serve(tmp_path)
    wait_for(lambda: server.invoke(deadline_ms=300).status == 200, "an answer", limit_s=30)
    assert server.events("worker_recycled", reason="on_cancel")
