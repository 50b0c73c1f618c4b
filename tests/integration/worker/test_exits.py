"""A planned exit loses nothing that Python's own would keep, and a killed worker leaves nothing."""

import gzip
import os
import shutil
import signal
import zipfile
from pathlib import Path

import pytest

from tests.harness import STOKER, is_running, wait_for


@pytest.fixture
def folders(tmp_path):
    environ = {"OUT": tmp_path / "out", "TMPDIR": tmp_path / "tmp"}
    for folder in environ.values():
        folder.mkdir()
    return environ


@pytest.mark.parametrize(("preload", "stage"), [("auto", "model"), ("off", "torch")])
def test_recycles_and_sigterm_save_everything_once(serve, folders, preload, stage):
    server, out = serve("saver", environ=folders, preload=preload, max_requests=2), folders["OUT"]
    assert server.status()["template"]["stage"] == stage
    texts = list("abcde")
    assert [server.post(text).json for text in texts] == [[True]] * 5
    server.process.terminate()
    assert server.wait_exit() == 0

    for name in ("hook", "destructor", "log", "pool", "thread"):
        assert sorted((out / name).read_text().split()) == texts, name
    rows = (out / "table").read_text().split()
    assert [row for row in rows if row != "header"] == texts
    assert rows.count("header") == (1 if stage == "model" else 3)
    assert (out / "summary").read_text() == "e\n"
    assert [path.name for path in (out / "checkpoint").iterdir()] == ["e"]
    compressed = b"".join(gzip.decompress(path.read_bytes()) for path in out.glob("*.gz"))
    assert sorted(compressed.decode().split()) == texts
    assert (
        sorted(n for path in out.glob("*.zip") for n in zipfile.ZipFile(path).namelist()) == texts
    )


def test_a_thread_and_a_hook_that_never_end_hold_up_nobody_and_lose_no_buffer(serve, folders):
    server = serve("saver", environ=folders, max_requests=1)
    assert server.post("start a thread for good").status == 200
    assert server.post("next").json == [True]
    assert "start a thread for good" in (folders["OUT"] / "table").read_text()
    assert not server.events("worker_died")


DRAINS_AT_EXIT = """
import threading, time
from pathlib import Path
def drain(path):
    threading.main_thread().join()
    time.sleep(0.5)
    path.touch()
def model_fn(model_dir):
    threading.Thread(target=drain, args=(Path(model_dir, "drained"),)).start()
"""


def test_a_thread_of_the_load_sees_the_main_thread_end_and_is_waited_for(serve, tmp_path):
    (tmp_path / "inference.py").write_text(DRAINS_AT_EXIT)
    server = serve(tmp_path, preload="imports")
    server.process.terminate()
    assert (server.wait_exit(), (tmp_path / "drained").exists()) == (0, True)


def test_background_work_outlasts_a_recycle_an_interruption_and_sigterm(serve, tmp_path):
    server, go = serve(max_requests=2), tmp_path / "go"
    server.invoke("save_in_background", until=go, saved=tmp_path / "recycled")
    server.worker_pid()
    server.invoke("save_in_background", until=go, saved=tmp_path / "interrupted")
    server.occupy().leave()
    server.invoke("save_in_background", until=go, saved=tmp_path / "stopped")
    assert [worker["state"] for worker in server.workers()].count("exiting") == 2
    server.process.terminate()
    wait_for(lambda: server.workers()[0]["state_s"] > 5)  # Longer than a hurried exit may take.
    go.touch()
    assert server.wait_exit() == 0
    assert {"recycled", "interrupted", "stopped"} < {path.name for path in tmp_path.iterdir()}


MAKE_TEMPORARY_FILES = """[
    __import__('tempfile').mkstemp()[1],
    __import__('tempfile').mkdtemp(),
]"""


def test_a_killed_workers_temporary_files_go_with_it_and_no_others_do(serve, folders):
    (folders["TMPDIR"] / "kept").mkdir()
    (folders["TMPDIR"] / "kept" / "file").touch()
    server = serve(environ=folders)
    paths = server.invoke("evaluate", expression=MAKE_TEMPORARY_FILES).json["value"]
    assert all(Path(path).exists() for path in paths)
    fixed = "Path(os.environ['TMPDIR'], 'fixed').touch()"
    put_elsewhere = f"tempfile.mkstemp(dir={str(folders['OUT'])!r})[1]"
    result = server.invoke("evaluate", expression=f"{fixed} or {put_elsewhere}").json["value"]
    server.invoke("kill_self")
    wait_for(lambda: not any(Path(path).exists() for path in paths))
    assert all((folders["TMPDIR"] / name).exists() for name in ("kept/file", "fixed", result))


EXIT_AS_THE_FRONT_STARTS = """
import os, sys
def exit_once(event, arguments, mark=__file__ + ".armed"):
    if event == "import" and arguments[0] == "flask" and os.path.exists(mark):
        os.remove(mark)
        sys.exit(1)
sys.addaudithook(exit_once)
"""


def test_the_scratch_folder_outlasts_a_front_and_the_server_outlasts_a_cleaner(serve, folders):
    (folders["OUT"] / "sitecustomize.py").write_text(EXIT_AS_THE_FRONT_STARTS)
    path = os.pathsep.join(filter(None, [str(folders["OUT"]), os.environ.get("PYTHONPATH")]))
    server = serve(environ=folders | {"PYTHONPATH": path})
    (scratch,) = folders["TMPDIR"].glob("stoker-*")
    (scratch / "unpacked model").touch()

    def replace_front():
        front = server.status()["pid"]
        os.kill(front, signal.SIGKILL)
        wait_for(lambda: not is_running(front))
        assert server.invoke().status == 200

    (mark := folders["OUT"] / "sitecustomize.py.armed").touch()
    replace_front()
    assert (mark.exists(), (scratch / "unpacked model").exists()) == (False, True)
    shutil.rmtree(scratch)
    assert server.invoke("evaluate", expression=MAKE_TEMPORARY_FILES).status == 200
    shutil.rmtree(scratch)
    replace_front()


def test_under_nohup_a_hang_up_is_ignored(serve):
    server = serve(command=("nohup", *STOKER))
    ignored = Path(f"/proc/{server.process.pid}/status").read_text().partition("SigIgn:")[2]
    assert int(ignored.split()[0], 16) & 1 << signal.SIGHUP - 1
    server.process.send_signal(signal.SIGHUP)
    assert server.invoke().status == 200


def test_otherwise_a_hang_up_stops_the_server(serve):
    server = serve(popen={"preexec_fn": lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)})
    server.process.send_signal(signal.SIGHUP)
    assert server.wait_exit() == 0
