"""The first five minutes: init, serve, invoke and status, with the bundled examples."""

import base64
import io
import json
import socket
import subprocess

import numpy as np
import pytest
from PIL import Image

import stoker
from stoker.tools._client import CallFailed, Client
from stoker.tools.check._caller import Caller
from stoker.tools.check._record import Sample
from tests.harness import PATIENCE_S, PHOTO, STOKER


def run(*arguments, **options):
    command = [*STOKER, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=PATIENCE_S, check=False, **options
    )


def saved(image, image_format="PNG", **options):
    file = io.BytesIO()
    image.save(file, image_format, **options)
    return file.getvalue()


@pytest.fixture(scope="module")
def segment(serve_for_module, tmp_path_factory):
    folder = tmp_path_factory.mktemp("init") / "my model"
    assert f"stoker serve '{folder}'" in run("init", folder).stdout
    return serve_for_module(folder)


def test_version():
    assert run("--version").stdout == f"stoker {stoker.__version__}\n"


def test_init_overwrites_nothing(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "inference.py").write_text("mine")
    result = run("init", tmp_path, "--example", "sam2")
    assert result.returncode == 1
    assert "Nothing was copied" in result.stderr
    assert (tmp_path / "code" / "inference.py").read_text() == "mine"


def test_invoke_prints_the_regions_of_a_photograph(segment):
    reply = json.loads(run("invoke", PHOTO, "--url", segment.url).stdout)
    assert len(reply["regions"]) == 8
    assert sum(region["area"] for region in reply["regions"]) == 600 * 400


def test_invoke_asks_for_the_type_of_its_output_file(segment, tmp_path):
    assert run("invoke", PHOTO, "--url", segment.url, "-o", tmp_path / "out.png").returncode == 0
    with Image.open(tmp_path / "out.png") as overlay:
        assert (overlay.format, overlay.size) == ("PNG", (600, 400))


def test_invoke_gives_an_error_in_one_line_and_keeps_the_output_file(segment, tmp_path):
    (tmp_path / "out.csv").write_text("earlier")
    result = run("invoke", PHOTO, "--url", segment.url, "-o", tmp_path / "out.csv")
    assert result.returncode == 1
    assert result.stderr.startswith("Error: 406 not_acceptable: ")
    assert "image/png" in result.stderr
    assert (tmp_path / "out.csv").read_text() == "earlier"


def test_status_is_a_table(segment):
    result = run("status", "--url", segment.url)
    assert result.returncode == 0
    assert result.stdout.startswith("serving")
    assert "Pre-fork stage: model" in result.stdout
    assert [str(segment.workers()[0]["pid"]), "cpu"] in [
        line.split()[1:4:2] for line in result.stdout.splitlines()
    ]


def test_a_server_that_is_not_there_is_one_line():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        (line,) = run("status", "--url", url).stderr.splitlines()
        assert line.startswith(f"Error: No server is listening at {url}.")


def test_serve_says_why_it_cannot_start(segment, tmp_path):
    def cause(*arguments):
        result = run("serve", "--port=0", *arguments)
        assert result.returncode == 2
        return json.loads(result.stdout.splitlines()[-1])["message"]

    assert "nowhere" in cause(tmp_path / "nowhere")
    assert "already in use" in cause("--example", "segment", "--port", segment.port)
    assert "--workers is 'many'" in cause("--example", "segment", "--workers", "many")


def test_segment_finds_the_shapes_in_an_image(segment):
    image = Image.new("RGB", (200, 100), "blue")
    image.paste("red", (20, 30, 80, 70))
    headers = {"X-Amzn-SageMaker-Custom-Attributes": "regions=2"}
    background, shape = segment.post(saved(image), "image/png", headers=headers).json["regions"]
    assert shape["box"] == pytest.approx([20, 30, 80, 70], abs=2)
    assert background["box"] == [0, 0, 200, 100]


def test_segment_reads_images_as_cameras_and_scanners_save_them(segment):
    exif = Image.Exif()
    exif[0x0112] = 6  # On its side.
    sideways = segment.post(saved(Image.new("RGB", (40, 20)), "JPEG", exif=exif)).json
    assert (sideways["width"], sideways["height"]) == (20, 40)
    deep = Image.fromarray(np.full((1, 1), 0x8000, np.uint16))
    assert segment.post(saved(deep)).json["regions"][0]["color"] == "#808080"


@pytest.mark.parametrize("body", [b"", b"text", PHOTO.read_bytes()[:9000]], ids=len)
def test_segment_refuses_what_is_not_an_image(segment, body):
    assert segment.post(body, "image/jpeg").error["code"] == "bad_input"


def test_sam2_is_pre_forked_and_segments_a_photograph(serve, tmp_path):
    run("init", tmp_path, "--example", "sam2")
    server = serve(tmp_path, deadline_s=PATIENCE_S)
    assert server.event("preloaded")["stage"] == "model"

    prompt = {"image": base64.b64encode(PHOTO.read_bytes()).decode(), "points": [[290, 145]]}
    (coffee,) = server.post(json.dumps(prompt), "application/json").json["regions"]
    assert coffee["box"] == pytest.approx([209, 118, 370, 194], abs=10)
    outside = server.post(json.dumps(prompt | {"points": [[900, 1]]}), "application/json")
    assert outside.error["code"] == "bad_input"
    grid = server.post(PHOTO.read_bytes(), "image/jpeg", headers={"Accept": "image/png"})
    assert Image.open(io.BytesIO(grid.body)).size == (600, 400)


def test_generate_streams_a_language_models_tokens_and_stops_when_its_caller_leaves(
    serve, tmp_path
):
    run("init", tmp_path, "--example", "generate")
    server = serve(tmp_path)
    (pid,) = (worker["pid"] for worker in server.workers())
    question = {"prompt": "What is the capital of France?", "max_new_tokens": 12}
    assert b"Paris" in server.post(json.dumps(question), "application/json").body

    essay = {"prompt": "Count from 1 to 500.", "max_new_tokens": 1024}
    call = server.send(json.dumps(essay), "application/json")
    response = call.connection.getresponse()
    assert len(response.read1()) < 20
    response.close()
    call.leave()
    assert server.event("request_cancelled")["pid"] == pid


COMPRESSES_AND_REDIRECTS = """
import gzip
def model_fn(model_dir): pass
def transform_fn(model, body, content_type, accept, context):
    context.set_response_header(0, "Content-Encoding", "gzip")
    context.set_response_status(302)
    return gzip.compress(bytes(10**6), mtime=0)
"""


def test_clients_take_a_reply_as_it_was_sent_and_pass_on_errors(serve, tmp_path):
    (tmp_path / "inference.py").write_text(COMPRESSES_AND_REDIRECTS)
    server = serve(tmp_path)
    sent = server.post(b"a").body
    command = [*STOKER, "invoke", "-", f"--url={server.url}"]
    assert subprocess.check_output(command, input=b"a", timeout=PATIENCE_S) == sent
    assert Caller(server.url, 10).call(Sample(b"a", {}))[0].reply_bytes == len(sent)
    with pytest.raises(CallFailed, match="404 not_found"):
        Client(f"{server.url}/elsewhere").status()


def test_it_suits_a_components_placeholder_and_the_sdks_local_transform(serve):
    empty = "__MAEVE_EMPTY_STRING_PLACEHOLDER__"
    server = serve(environ={"STOKER_WORKERS": empty, "MINE": empty, "SAGEMAKER_BATCH": "True"})
    assert server.invoke("evaluate", expression="os.environ['MINE']").json["value"] == ""
    assert server.get("/execution-parameters").json.keys() == {
        "MaxConcurrentTransforms",
        "MaxPayloadInMB",
    }
