"""The entry point of the image that stands in for TorchServe's. A shell plays the server."""

import subprocess

import pytest

from tests.harness import PATIENCE_S, clean_environ, wait_for
from tests.image.programs import path_with_programs

# As `torchserve --start` does, it leaves an orphan and a pid file. The orphan's last act is $1.
START = """
( sh -c 'trap "echo drained; exit 0" TERM; echo $$ > .model_server.pid
  until [ -e end ]; do sleep 0.01; done; eval "$0"' "$1" & )
until [ -s .model_server.pid ]; do sleep 0.01; done
"""


@pytest.fixture
def enter(tmp_path):
    (tmp_path / "start").write_text(START)
    environ = clean_environ(
        PATH=path_with_programs(tmp_path / "bin"), TMPDIR=str(tmp_path), CUDA_COMPAT_DIR=""
    )
    started = []

    def enter(*words):
        options = {"cwd": tmp_path, "env": environ, "stdout": subprocess.PIPE, "text": True}
        started.append(
            subprocess.Popen(["dockerd-entrypoint.sh", *words], **options, process_group=0)
        )
        return started[-1]

    yield enter
    for process in started:  # As the end of a container would.
        subprocess.run(["bash", "-c", f"kill -KILL -- -{process.pid}"], capture_output=True)
        process.communicate()


@pytest.mark.parametrize(
    ("script", "status", "output"),
    [
        ("echo $((1 + 1)) && exit 7", 7, "2\n"),
        ("sh start 'echo served; exit 3' && touch end", 3, "served\n"),
        ("sh start 'kill -9 $$' && touch end && exec sleep 999 >/dev/null", 137, ""),
        ("sh start true && false", 1, "drained\n"),
        ("sh start true && touch end && sleep 1 && echo more", 0, "more\n"),
    ],
)
def test_it_ends_with_the_server_or_else_with_the_command(enter, script, status, output):
    process = enter(*script.split(" ", 1))
    assert process.wait(PATIENCE_S) == status
    assert not output or process.stdout.readline() == output


@pytest.mark.parametrize("then", ["true", "exec sleep 999"])
def test_a_stop_signal_reaches_the_server(enter, tmp_path, then):
    (tmp_path / ".model_server.pid").write_text("stale")
    process = enter(f"sh start true && touch started && {then}")
    wait_for((tmp_path / "started").exists)
    process.terminate()
    assert (process.wait(PATIENCE_S), process.stdout.readline()) == (0, "drained\n")
