"""From whatever people pass as MODEL to a folder and its settings."""

import io
import os
import subprocess
import tarfile
from pathlib import Path

import boto3
import pytest
from moto.server import ThreadedMotoServer

from stoker.common._errors import StartError
from stoker.common._settings import Settings, resolve
from stoker.model import models_in
from tests.harness import PATIENCE_S, STOKER, clean_environ
from tests.local_handler import torchserve_files, write_files, zip_of

SCRIPT = {"code/inference.py": "def model_fn(model_dir): pass"}
ARCHIVE = torchserve_files("def handle(data, context): pass")


def tar_of(files, **special):
    """`special` maps names to pairs of a member's type and its link's target."""
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w:gz") as tar:
        for name, (kind, target) in special.items():
            member = tarfile.TarInfo(name)
            member.type, member.linkname = kind, target
            tar.addfile(member)
        for name, content in files.items():
            data = content.encode() if isinstance(content, str) else content
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(data), 0o4755
            tar.addfile(member, io.BytesIO(data))
    return stream.getvalue()


def under(prefix, files):
    return {prefix + name: content for name, content in files.items()}


# Archives.


@pytest.mark.parametrize(
    ("files", "source"),
    [
        (SCRIPT, "."),
        (under("model/", SCRIPT) | {".DS_Store": ""}, "."),
        ({"m.tar.gz": tar_of(under("./", SCRIPT))}, "m.tar.gz"),
        ({"m.tar.gz": tar_of(under("a/b/", SCRIPT) | {"._a": ""})}, "m.tar.gz"),
        ({"m.tar.gz": zip_of({"code\\inference.py": "", "__MACOSX/x": ""})}, "m.tar.gz"),
        ({"model.tar.gz": tar_of(SCRIPT)}, "."),
    ],
    ids=["folder", "top-folder", "tar", "tar-with-top-folders", "misnamed-zip", "left-packed"],
)
def test_the_model_is_found_however_it_was_packed(prepare, tmp_path, files, source):
    model = prepare(write_files(tmp_path, files) / source)
    assert Path(model.folder, "code/inference.py").is_file()


@pytest.mark.parametrize(
    ("files", "source", "decodes"),
    [
        ({"x.mar": zip_of(ARCHIVE)}, "x.mar", "true"),
        ({"model-store/x.mar": zip_of(ARCHIVE), "config/config.properties": ""}, ".", "true"),
        ({"m.tar.gz": tar_of({"x.mar": zip_of(ARCHIVE)})}, "m.tar.gz", "true"),
        ({"m.tar.gz": tar_of(under("demo/", ARCHIVE))}, "m.tar.gz", "false"),
        (ARCHIVE, ".", "false"),
        (ARCHIVE | {"config.properties": "decode_input_request=true"}, ".", "true"),
    ],
    ids=["mar", "store", "mar-in-tar", "tgz", "folder", "configured"],
)
def test_torchserve_archives_decode_as_their_own_server_did(
    prepare, tmp_path, files, source, decodes
):
    model = prepare(write_files(tmp_path, files) / source)
    assert (model.name, model.environ["TS_DECODE_INPUT_REQUEST"]) == ("demo", decodes)


@pytest.mark.parametrize(
    ("archive", "message"),
    [
        (tar_of({"../../escaped": ""}), "outside the model's folder"),
        (zip_of({"..\\..\\escaped": ""}), "outside the model's folder"),
        (tar_of({}, up=(tarfile.SYMTYPE, "../..")), "leads outside"),
        (tar_of({"up/escaped": ""}, up=(tarfile.SYMTYPE, "../..")), "cannot be unpacked"),
        (tar_of({}, a=(tarfile.SYMTYPE, "b/.."), b=(tarfile.SYMTYPE, ".")), "leads outside"),
        (tar_of({}, hard=(tarfile.LNKTYPE, "../../escaped")), "outside the model's folder"),
        (tar_of({}, pipe=(tarfile.FIFOTYPE, "")), "a device or a pipe"),
        (tar_of({"weights": bytes(range(256)) * 999})[:-300], "cut short|cannot be unpacked"),
        (tar_of(SCRIPT)[:-8] + bytes(8), "CRC check failed"),
        (zip_of(SCRIPT)[:-30], "cut short"),
        (tar_of({}, link=(tarfile.SYMTYPE, "é\0")), "cannot be unpacked"),
        (zip_of({"é": ""}).replace("é".encode(), b"\xff\xff"), "cannot be unpacked"),
        (b"<html>", "is not a .tar.gz"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unsafe_or_damaged_archive_is_refused(prepare, tmp_path, archive, message):
    with pytest.raises(StartError, match=message):
        prepare(write_files(tmp_path, {"m.tar.gz": archive}) / "m.tar.gz")
    assert not (tmp_path.parent / "escaped").exists()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (torchserve_files("", configFile=7), "configFile, in .* must be a name"),
        (torchserve_files("", requirementsFile="a\0"), "requirementsFile, in .* must be a name"),
        (torchserve_files("", "trained: 2024-13-01"), "model-config.yaml, cannot be read"),
        (torchserve_files("", "clientTimeoutInMills: " + "9" * 400), "must be a number"),
        ({"MAR-INF/MANIFEST.json": "[" * 100_000}, "MANIFEST.json cannot be read"),
        (ARCHIVE | {"config.properties": "models=" + "[" * 100_000}, "not JSON of the right"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_garbled_manifest_or_configuration_is_named(prepare, tmp_path, files, message):
    with pytest.raises(StartError, match=message):
        prepare(write_files(tmp_path, files))


def test_links_within_an_archive_work_and_special_modes_are_dropped(prepare, tmp_path):
    archive = tar_of({"a": "text"}, soft=(tarfile.SYMTYPE, "a"), hard=(tarfile.LNKTYPE, "a"))
    folder = Path(prepare(write_files(tmp_path, {"m.tgz": archive}) / "m.tgz").folder)
    assert [(folder / name).read_text() for name in ("soft", "hard")] == ["text", "text"]
    assert (folder / "a").stat().st_mode & 0o7777 == 0o755


def test_a_members_time_and_private_mode_are_not_kept(prepare, tmp_path):
    with tarfile.open(tmp_path / "m.tgz", "w:gz") as tar:
        member = tarfile.TarInfo("a")
        member.mode, member.mtime = 0o600, 10**19
        tar.addfile(member)
    assert Path(prepare(tmp_path / "m.tgz").folder, "a").stat().st_mode & 0o777 == 0o644


def test_a_store_of_several_models_asks_which(prepare, tmp_path):
    with pytest.raises(StartError, match=r"several models: a\.mar, b\.mar"):
        prepare(write_files(tmp_path, {"a.mar": b"", "b.mar": b""}))


def test_models_are_fetched_from_s3_with_progress(prepare, events, monkeypatch):
    moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    moto.start()
    try:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{moto.get_host_and_port()[1]}")
        s3 = boto3.client("s3")
        s3.create_bucket(Bucket="models")
        objects = {"a.tar.gz": tar_of(SCRIPT), "b-other/x": "", "b/weights": bytes(3 * 2**20)}
        for key, body in (objects | under("b/", SCRIPT)).items():
            s3.put_object(Bucket="models", Key=key, Body=body)

        assert Path(prepare("s3://models/a.tar.gz").folder, "code/inference.py").is_file()
        assert sorted(os.listdir(prepare("s3://models/b").folder)) == ["code", "weights"]  # noqa: PTH208
        assert [(each["done_mb"], each["total_mb"]) for each in events[-2:]] == [(0, 3), (3, 3)]
        with pytest.raises(StartError, match=r"(?s)s3://models/c\.tar\.gz.*no such object"):
            prepare("s3://models/c.tar.gz")
    finally:
        moto.stop()


@pytest.mark.parametrize(("own", "is_used"), [({}, True), ({"weights.bin": ""}, False)])
def test_hf_model_id_is_for_models_with_no_files_of_their_own(
    prepare, tmp_path, monkeypatch, own, is_used
):
    monkeypatch.setenv("HF_MODEL_ID", str(tmp_path))
    model = prepare(write_files(tmp_path / "model", SCRIPT | own))
    assert model.environ.get("HF_MODEL_DIR") == (str(tmp_path) if is_used else None)


def test_a_repositorys_own_script_is_run_if_trusted_and_never_passed_over(
    prepare, tmp_path, monkeypatch
):
    repository, empty = write_files(tmp_path / "repository", SCRIPT), tmp_path / "model"
    empty.mkdir()
    monkeypatch.setenv("HF_MODEL_ID", str(repository))
    with pytest.raises(StartError, match=r"code/inference\.py\. Set HF_TRUST_REMOTE_CODE"):
        prepare(empty)
    monkeypatch.setenv("HF_TRUST_REMOTE_CODE", "true")
    assert prepare(empty).folder == str(repository)
    assert prepare(write_files(empty, SCRIPT)).folder == str(empty)


def test_a_lost_script_stops_the_server_with_what_was_sought_and_found(serve, tmp_path):
    archive = write_files(tmp_path, {"m.tar.gz": tar_of(under("top/", SCRIPT))}) / "m.tar.gz"
    server = serve(archive, wait=False, environ={"SAGEMAKER_PROGRAM": "serve.py"})
    assert server.wait_exit() == 1
    message = server.event("start_failed")["message"]
    assert "Sought code/serve.py" in message
    assert "found code/inference.py" in message


# TorchServe's configuration.


def test_torchserves_configuration_becomes_settings(prepare, tmp_path, events):
    properties = (
        "\ufeff# A comment\r\ninference_address=http\\://0.0.0.0:8085\r\n"
        "default_workers_per_model = 3\r\njob_queue_size: 7\r\nmax_request_size=1048576\r\n"
        'load_models=alias=x.mar\r\nmodels={\\\r\n  "alias": {"2.0": {"batchSize": 2,\\\r\n'
        '  "maxBatchDelay": 30}}}\r\n'
    )
    config = "batchSize: 8\nresponseTimeout: 20\nclientTimeoutInMills: 1500\ndeviceType: cpu"
    config += "\nmaxWorkers: 9"
    files = {"x.mar": zip_of(torchserve_files("", config)), "config.properties": properties}
    model = prepare(write_files(tmp_path, files))
    assert model.name == "alias"
    assert resolve({}, {"SAGEMAKER_MODEL_SERVER_TIMEOUT": "9"}, model.settings) == Settings(
        workers=3,
        max_queue=7,
        max_payload_mb=1,
        max_batch_size=8,
        max_batch_delay_ms=30,
        deadline_s=1.5,
        device="cpu",
    )
    assert events[-1]["message"].endswith("no effect in Stoker: inference_address, maxWorkers.")


@pytest.mark.parametrize(
    "line",
    [
        "inference_address=http://127.0.0.1:8080",
        "inference_address=https://0.0.0.0:8443",
        "disable_token_authorization=false",
    ],
)
def test_a_port_that_torchserve_guarded_is_not_opened_to_all(prepare, tmp_path, line):
    write_files(tmp_path, {"ts/x.mar": zip_of(ARCHIVE), "ts/config.properties": line})
    with pytest.raises(StartError, match=f"has {line}, but .* on 0.0.0.0.*STOKER_HOST"):
        prepare(tmp_path / "ts", host="0.0.0.0")
    assert prepare(tmp_path / "ts", host="127.0.0.1")
    write_files(tmp_path, under("aws/", ARCHIVE | {"config.properties": line}))
    assert prepare(tmp_path / "aws", host="0.0.0.0")
    (tmp_path / "ts/config.properties").write_text("inference_address=http://0.0.0.0:8080")
    assert prepare(tmp_path / "ts", host="0.0.0.0")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("torchrun: {nproc-per-node: 2}", "asks for torchrun"),
        ("parallelType: tp", r"torchrun \(parallelType: tp\)"),
        ("continuousBatching: true", "continuous batching"),
        ("batchSize: many", "batchSize in model-config.yaml is 'many'"),
        ("batchSize: [", "cannot be read"),
    ],
)
def test_what_stoker_cannot_do_is_refused_by_name(prepare, tmp_path, config, message):
    with pytest.raises(StartError, match=message):
        resolve({}, {}, prepare(write_files(tmp_path, torchserve_files("", config))).settings)


@pytest.mark.parametrize(
    ("names", "is_a_store"),
    [
        (["a/code/inference.py", "b/config.json", "README.md"], True),
        (["a.tar.gz", "b.tar.gz"], True),
        (["code/inference.py", "a/config.json", "b/config.json"], False),
        (["model_index.json", "unet/config.json", "vae/config.json"], False),
        (["a.mar", "old/model.pt", "older/model.pt"], False),
    ],
)
def test_a_store_is_told_from_a_model_of_several_parts(tmp_path, names, is_a_store):
    write_files(tmp_path, dict.fromkeys(names, ""))
    assert len(models_in(tmp_path)) == (2 if is_a_store else 0)
    if is_a_store:
        done = subprocess.run(
            [*STOKER, "serve", tmp_path, "--port=0"],
            env=clean_environ(STOKER_HOST="127.0.0.1"),
            capture_output=True,
            text=True,
            timeout=PATIENCE_S,
        )
        assert done.returncode == 2 and "--multi-model" in done.stdout
