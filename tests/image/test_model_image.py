"""`stoker build`, from an installed wheel and with no checkout in reach."""

import os
import shutil
import sys
import sysconfig
import time
import venv

import pytest

from tests.harness import copy_project, make_model
from tests.image.engine import Container, podman, run

pytestmark = pytest.mark.image

# None of these is in the image.
REQUIREMENTS = "scikit-image\nshapely\nomegaconf\n"


@pytest.fixture
def stoker(tmp_path):
    (tmp_path / "source").mkdir()
    copy_project(tmp_path / "source")
    run(sys.executable, "-m", "build", "-w", "--no-isolation", "-o", tmp_path, tmp_path / "source")
    shutil.rmtree(tmp_path / "source")
    venv.create(tmp_path / "venv", symlinks=True)
    (site,) = (tmp_path / "venv").glob("lib/python*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    install = (tmp_path / "venv/bin/python", "-m", "pip", "install", "--ignore-installed")
    run(*install, "--no-deps", "--no-index", *tmp_path.glob("*.whl"))
    return tmp_path / "venv/bin/stoker"


def first_answer(image, model, *options, **how):
    """How long it took, and the container's calls to pip."""
    started_at = time.monotonic()
    container = Container.locked_down(image, model, *options, **how)
    try:
        expression = "__import__('shapely').box(0, 0, 2, 3).area"
        assert "6.0" in container.wait_ready().invoke("evaluate", expression=expression)
        return time.monotonic() - started_at, container.events("requirements_installing")
    finally:
        container.remove()


def test_a_models_image_answers_with_no_network_and_no_pip(stoker, image, build_options, tmp_path):
    model = make_model(tmp_path / "model", "puppet")
    (model / "code" / "requirements.txt").write_text(REQUIREMENTS)
    options = [f"--engine-option={each}" for each in build_options]
    command = (stoker, "build", model, "--engine=podman", "--cpu", "--weights", "--apt=jq")
    environ = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    built = run(*command, "--repository=stoker-test", *options, cwd=tmp_path, env=environ)
    try:
        assert podman("run", "--rm", "--network=none", built, "jq", "-n", "1+1") == "2"
        built_s, installs = first_answer(built, model, is_mounted=False)
        assert not installs
    finally:
        podman("rmi", built, "stoker:cpu")

    # The index is the only thing that is fetched, so pip gets a network for this one start.
    mounts = [each for each in build_options if each.startswith("--volume")]
    own = ["--network=host", "--env=STOKER_HOST=127.0.0.1", "--env=STOKER_PORT=18231"]
    plain_s, installs = first_answer(image, model, "--tmpfs=/tmp:exec", *mounts, *own)
    assert installs
    print(f"To the first answer: {built_s:.1f} s built, {plain_s:.1f} s installing at start.")
