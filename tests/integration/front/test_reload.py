"""`stoker serve --reload`."""

import os

from tests.harness import PATIENCE_S, is_running, make_model, wait_for


def edit(model, text):
    """As editors save: a new file takes the old one's place."""
    (model / "code" / "words.py~").write_text(text)
    (model / "code" / "words.py~").replace(model / "code" / "words.py")


def word(server):
    return server.invoke("evaluate", expression="sys.modules['words'].WORD").json["value"]


def model_with(tmp_path, text):
    model = make_model(tmp_path / "model", "puppet")
    (model / "code" / "inference.py").write_text(
        "from puppet import *\nimport words\n"
        # As handlers do that unzip their code.
        "Path(__file__).with_name('unpacked.py').write_text('')\n"
    )
    (model / "code" / "unpacked.py").touch()
    edit(model, text)
    return model


def test_an_edit_takes_over_while_a_call_goes_on_and_a_broken_one_changes_nothing(serve, tmp_path):
    model = model_with(tmp_path, "WORD = 'a'")
    server = serve(model, reload=True)
    first_pid, call = server.worker_pid(), server.occupy(until=str(tmp_path / "go"))

    saved_ns = (model / "code" / "words.py").stat().st_mtime_ns
    edit(model, "WORD = 'b'")
    os.utime(model / "code" / "words.py", ns=(saved_ns, saved_ns))
    server.event("reloaded")
    assert word(server) == "b"
    (tmp_path / "go").touch()
    assert call.reply().json["pid"] == first_pid
    wait_for(lambda: not is_running(first_pid), "the old worker to go")

    edit(model, "WORD = (")
    assert "SyntaxError" in server.event("reload_failed")["message"]
    assert "words.py" in server.event("start_failed")["traceback"]
    assert (server.ping(), word(server)) == (200, "b")

    edit(model, "import time; print('hanging'); time.sleep(3600)")
    server.event("handler_output", message="hanging")
    edit(model, "WORD = 'c'")
    wait_for(lambda: word(server) == "c", "the mended code")
    assert [each["state"] for each in server.events("health_changed")] == ["serving"]
    server.process.terminate()
    assert server.process.wait(PATIENCE_S) == 0


def test_linked_code_is_watched_and_outlives_a_broken_edit_and_a_crash(serve, tmp_path):
    model = model_with(tmp_path, "WORD = 'a'")
    (model / "code").rename(tmp_path / "checkout")
    (model / "code").symlink_to(tmp_path / "checkout")
    (model / "code" / "back").symlink_to(model)
    server = serve(model, reload=True, preload="off")  # So each worker imports the code anew.
    edit(model, "WORD = 'b'")
    server.event("reloaded")
    edit(model, "WORD = (")
    server.event("reload_failed")
    assert server.invoke("evaluate", expression="os._exit(1)").status == 500
    assert word(server) == "b"

    assert server.invoke("evaluate", expression="open('result', 'w').write('x')").status == 200
    server.process.terminate()
    assert server.process.wait(PATIENCE_S) == 0
    assert (model / "result").read_text() == "x"


def test_a_server_that_starts_on_broken_code_waits_for_an_edit(serve, tmp_path):
    model = model_with(tmp_path, "WORD = (")
    server = serve(model, reload=True, wait=False)
    wait_for(lambda: "Waiting for an edit" in server.status()["reason"], "the failure")
    assert server.ping() == 503 and "SyntaxError" in server.invoke().error["message"]
    edit(model, "WORD = 'a'")
    server.event("reloaded")
    assert (server.ping(), word(server)) == (200, "a")
