"""A model's requirements.txt, installed by the real pip from files and loopback stubs."""

import base64
import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from stoker.common._errors import StartError
from tests.harness import STOKER, wait_for
from tests.local_handler import JSON, torchserve_files, write_files, zip_of

SCRIPT = {"code/inference.py": "def model_fn(model_dir): pass"}


@pytest.fixture
def no_index(monkeypatch):
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_INDEX", "1")


def wheel(name, source=""):
    info = f"{name}-1.0.dist-info"
    return zip_of(
        {
            f"{name}.py": source,
            f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n",
            f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            f"{info}/RECORD": "",
        }
    )


@contextmanager
def http_stub(answer):
    """`answer` takes the request and gives a status, a type and a body."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, content_type, body = answer(self)
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_requirements_are_installed_once_while_ping_fails(serve, tmp_path, no_index):
    """The model folder is read-only, as SageMaker mounts it, and so is the home folder."""
    asked, may_answer = threading.Event(), threading.Event()

    def answer(request):
        asked.set()
        may_answer.wait()
        return 200, "application/octet-stream", wheel("remote", "NAME = 'remote'")

    script = """
        import os, local, remote
        def model_fn(model_dir): pass
        def predict_fn(data, model):
            os.makedirs(os.environ["XDG_CACHE_HOME"], exist_ok=True)
            return [local.NAME, remote.NAME, os.getpid()]
    """
    with http_stub(answer) as url:
        files = {
            "code/inference.py": script,
            "code/requirements.txt": f"torch\nlocal==1.0\n{url}/remote-1.0-py3-none-any.whl",
            "code/wheels/local-1.0-py3-none-any.whl": wheel("local", "NAME = 'local'"),
        }
        folder = write_files(tmp_path / "model", files)
        for path in (folder, *folder.rglob("*")):
            path.chmod(0o555)
        # Without this capability, root is bound by file modes like any other user.
        as_user = ("setpriv", "--bounding-set=-dac_override") if os.geteuid() == 0 else ()
        environ = {"HOME": str(folder), "XDG_CACHE_HOME": ""}
        server = serve(
            folder, wait=False, max_requests=1, environ=environ, command=(*as_user, *STOKER)
        )
        try:
            wait_for(asked.is_set, "pip's request")
            early = server.status()
            assert (server.ping(), early["state"]) == (503, "starting")
            assert server.post(bytes(2**22), JSON).error["code"] == "unavailable"
        finally:
            may_answer.set()
        assert server.wait_ready().status().keys() == early.keys()

    first, second = (server.post("{}", JSON).json for _ in range(2))
    assert first[:2] == second[:2] == ["local", "remote"]
    assert first[2] != second[2]
    (installed,) = server.events("requirements_installed")
    assert installed["packages"] == ["local-1.0", "remote-1.0"]
    assert {str(p.relative_to(folder)) for p in folder.rglob("*") if p.is_file()} == set(files)
    assert subprocess.run([sys.executable, "-c", "import local"], capture_output=True).returncode


def test_a_pin_that_cannot_be_met_stops_the_start_with_pips_words(serve, tmp_path, no_index):
    server = serve(write_files(tmp_path, SCRIPT | {"code/requirements.txt": "gone==9"}), wait=False)
    assert server.wait_exit() == 2
    assert "No matching distribution found for gone==9" in server.event("start_failed")["message"]


def test_replacing_torch_draws_a_warning_and_leaves_stokers_own(
    prepare, tmp_path, events, no_index
):
    files = torchserve_files("", requirementsFile="needs.txt")
    files |= {"needs.txt": "torch==1.0", "torch-1.0-py3-none-any.whl": wheel("torch", "OLD = 1")}
    model = prepare(write_files(tmp_path, files))
    assert events[-1]["event"] == "torch_replaced"
    subprocess.run([model.python, "-c", "from torch import OLD"], check=True)
    assert Path(sys.modules["torch"].__file__).exists()


def test_codeartifact_is_the_index_and_its_token_stays_secret(
    prepare, tmp_path, events, monkeypatch, no_index
):
    def answer(request):
        if request.path.startswith("/v1/authorization-token?domain=team&domain-owner=123"):
            return 200, JSON, b'{"authorizationToken": "s3cret"}'
        if request.path.startswith("/v1/repository/endpoint"):
            return 200, JSON, json.dumps({"repositoryEndpoint": f"{url}/pypi/repo/"}).encode()
        if request.headers["Authorization"] != f"Basic {base64.b64encode(b'aws:s3cret').decode()}":
            return 401, "text/plain", b""
        if request.path == "/pypi/repo/simple/private/":
            return 200, "text/html", b'<a href="private-1.0-py3-none-any.whl">wheel</a>'
        return 200, "application/octet-stream", wheel("private")

    monkeypatch.delenv("PIP_NO_INDEX")
    monkeypatch.setenv("PIP_NO_CACHE_DIR", "1")
    monkeypatch.setenv(
        "CA_REPOSITORY_ARN", "arn:aws:codeartifact:us-east-1:123456789012:repository/team/repo"
    )
    with http_stub(answer) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        prepare(write_files(tmp_path, SCRIPT | {"code/requirements.txt": "private"}))
    assert events[-1]["packages"] == ["private-1.0"]
    assert "s3cret" not in str(events)


def test_an_install_that_hangs_is_given_up(prepare, tmp_path, no_index):
    never = threading.Event()
    with http_stub(lambda request: never.wait() and (404, JSON, b"")) as url:
        files = SCRIPT | {"code/requirements.txt": f"{url}/slow-1.0-py3-none-any.whl"}
        with pytest.raises(StartError, match=r"took over 0\.5 s; see load_timeout_s"):
            prepare(write_files(tmp_path, files), load_timeout_s=0.5)
        never.set()


def test_requirements_in_an_unused_place_are_pointed_out(prepare, tmp_path, events):
    model = prepare(write_files(tmp_path, SCRIPT | {"requirements.txt": "gone"}))
    assert (model.python, events[-1]["event"]) == (sys.executable, "requirements_ignored")
