"""`stoker build` with a stand-in engine, and its steps run here. tests/image has a real engine."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from stoker.model import files_needed_by
from stoker_handler._packing import Selection
from tests.harness import STOKER, clean_environ, make_model
from tests.integration.model.test_requirements import wheel
from tests.integration.stand_ins import DOCKER_STAND_IN, Script
from tests.local_handler import write_files


@pytest.fixture
def script(tmp_path):
    (tmp_path / "bin").mkdir()
    script = Script(tmp_path / "bin")
    script.add("docker", DOCKER_STAND_IN)
    return script


@pytest.fixture
def build(script, tmp_path):
    (tmp_path / "kept").mkdir()
    return lambda *arguments, how=script.run, **environ: how(
        *arguments, program=(*STOKER, "build"), KEEP_CONTEXT=str(tmp_path / "kept"), **environ
    )


@pytest.fixture
def model(tmp_path):
    model = make_model(tmp_path / "My model", "puppet")
    (model / "code" / "wheels").mkdir()
    (model / "code/wheels/extra_thing-1.0-py3-none-any.whl").write_bytes(
        wheel("extra_thing", "NAME = 1")
    )
    (model / "code" / "requirements.txt").write_text("--no-index\n-r more/base.txt  # ./puppet.py")
    (model / "code" / "more").mkdir()
    (model / "code" / "more" / "base.txt").write_text("extra_thing\n", encoding="utf-16")
    return model


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def test_it_builds_stokers_image_and_then_one_with_only_what_pip_needs(build, model, tmp_path):
    assert build(model, "--apt=libgl1").stdout == "stoker:My-model\n"
    base, own = tmp_path / "kept" / "base", tmp_path / "kept" / "context"
    copied = (
        line.split()[1:-1] for line in (base / "Dockerfile").open() if line.startswith("COPY")
    )
    assert all((base / name).exists() for names in copied for name in names)
    needed = ["requirements.txt", "more/base.txt", "wheels/extra_thing-1.0-py3-none-any.whl"]
    assert files_in(own) == {"Dockerfile", *(f"requirements/code/{name}" for name in needed)}
    assert (own / "Dockerfile").read_text() == build(model, "--apt=libgl1", "--print").stdout
    assert "libgl1" in (own / "Dockerfile").read_text()


def test_a_built_image_runs_no_pip_until_the_requirements_change(build, model, serve, tmp_path):
    private = {"code/wheels/notes": "", "code/wheels/.env": "KEY=1", ".aws/credentials": ""}
    write_files(model, private | {".dockerignore": "**/notes"})
    (model / "code" / "requirements.txt").write_text("--no-index -f wheels\n-r more/base.txt")
    said = build(model, "--weights", "--base=mine").stderr
    built = tmp_path / "kept" / "context"
    assert not {Path(name).name for name in files_in(built)} & {"notes", ".env", "credentials"}
    assert all(name in said for name in ("wheels/notes", "wheels/.env", ".aws/"))
    (step,) = (line for line in (built / "Dockerfile").open() if line.startswith("RUN ["))
    _, *arguments = json.loads(step[4:].replace("/opt/stoker/built", str(built)))
    environ = {"BUILT_BY_STOKER": str(built), "SAGEMAKER_BASE_DIR": str(tmp_path / "absent")}
    subprocess.run([sys.executable, *arguments], env=clean_environ(**environ), check=True)

    server = serve(Path("--workers=1"), environ=environ)
    assert server.invoke("evaluate", expression="__import__('extra_thing').NAME").status == 200
    assert not server.events("requirements_installing")

    assert not serve(model, environ=environ).events("requirements_installing")

    (model / "code" / "more" / "base.txt").write_text("extra_thing==1.0")
    server = serve(model, environ=environ)
    assert server.events("image_outdated") and server.events("requirements_installed")


def test_pip_finds_a_package_that_is_named_by_its_path_on_sagemaker(build, model, tmp_path):
    write_files(model, {"code/requirements.txt": "/opt/ml/model/code/own", "code/own/setup.py": ""})
    build(model, "--base=mine")
    context = tmp_path / "kept" / "context"
    assert "requirements/code/own/setup.py" in files_in(context)
    assert "source=requirements,target=/opt/ml/model," in (context / "Dockerfile").read_text()


def test_a_dockerignore_above_the_models_own_folder_counts(build, tmp_path):
    files = {".dockerignore": "m/notes", "m/notes": "", "m/code/inference.py": ""}
    build(write_files(tmp_path / "project", files), "--weights", "--base=mine")
    assert files_in(tmp_path / "kept/context/model") == {"code/inference.py"}


def test_a_hub_model_is_fetched_with_a_token_that_reaches_no_layer(build, script, model):
    printed = build("--hub-model=org/net", "--print").stdout
    assert "HF_HUB_OFFLINE=1" in printed and "HF_MODEL_ID=org/net" in printed
    assert "HF_MODEL_ID" not in build(model, "--hub-model=org/net", "--print").stdout
    assert build("--hub-model=org/net", "--base=mine", HF_TOKEN="hf_x1").stdout == "stoker:net\n"
    (call,) = script.calls("buildx build")
    assert "--secret=id=HF_TOKEN" in call and "hf_x1" not in call


def test_a_mistake_is_named_before_anything_is_built(build, script, model, tmp_path):
    def refusal(*arguments):
        return build(*arguments, how=script.refusal)

    assert "not a name that --apt" in refusal(model, "--apt=a\nRUN b")
    assert "not a name that --hub-model" in refusal(model, "--hub-model=$(b)")
    assert "no model folder" in refusal(tmp_path / "absent")
    assert "AWS CLI is not installed" in refusal(model, "--push")
    shutil.copy(model / "code" / "more" / "base.txt", tmp_path)
    (model / "code" / "requirements.txt").write_text("-r ../../base.txt")
    assert "outside the model" in refusal(model)
    (model / "code" / "requirements.txt").write_text("-i https://me:pw@example.invalid\nsix")
    assert "needs code/requirements.txt, but it holds a secret" in refusal(model)
    assert not script.calls("buildx build")


@pytest.mark.parametrize(
    ("line", "needed"),
    [
        ("-e pkg", {"pkg/a.py", "pkg/inner/build/b.py"}),
        ('"./pkg"[extra] ; python_version > "3"', {"pkg/a.py", "pkg/inner/build/b.py"}),
        ("pkg>=1", set()),
        ("-rbase.pip", {"base.pip", "my sdists/a.tar.gz"}),
        ("a @ file:my sdists/a.tar.gz", {"my sdists/a.tar.gz"}),
        ("a@file:///opt/ml/model/my%20sdists/a.tar.gz#egg=a", {"my sdists/a.tar.gz"}),
        ("./my sdists/a.tar.gz \\\n    --hash=sha256:00", {"my sdists/a.tar.gz"}),
        ("/opt/ml/model/pkg", {"pkg/a.py", "pkg/inner/build/b.py"}),
        ("--no-index -f '/opt/ml/model/my sdists' --pre", {"my sdists/a.tar.gz"}),
        ("-r more/list", {"more/list", "pkg/a.py", "pkg/inner/build/b.py"}),
        ("/opt/ml/models/pkg", set()),
    ],
)
def test_the_files_that_requirements_name_are_found(tmp_path, line, needed):
    names = ["pkg/a.py", "pkg/inner/build/b.py", "pkg/build/c.py", "pkg/.ipynb_checkpoints/a.py"]
    files = {"requirements.txt": line, "base.pip": "--find-links='my sdists'"}
    files |= {"more/list": "./pkg", "pkg/.env": "KEY=1"}
    write_files(tmp_path, dict.fromkeys([*names, "my sdists/a.tar.gz"], "") | files)
    found = files_needed_by(tmp_path / "requirements.txt", tmp_path, Selection(tmp_path))
    assert {str(path.relative_to(tmp_path)) for path in found} == {"requirements.txt", *needed}
