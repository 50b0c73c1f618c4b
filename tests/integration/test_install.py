"""Installed away from the checkout, Stoker is whole and takes none of its users' module names."""

import subprocess
import sys
import sysconfig
import venv

import pytest

from tests.harness import PHOTO, copy_project
from tests.integration.stand_ins import DOCKER_STAND_IN, Script


def run(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The working tree, as a repository of its own."""
    copy = tmp_path_factory.mktemp("source")
    copy_project(copy)
    git = ("git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@localhost")
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
        run(*git, *arguments)
    return copy


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_serves_the_example_and_a_module_named_handler(
    serve, source, tmp_path, origin
):
    venv.create(tmp_path / "venv", symlinks=True)
    python = tmp_path / "venv" / "bin" / "python"
    (site,) = (tmp_path / "venv").glob("lib/python*/site-packages")
    # Borrows our dependencies, but not the .pth files beside them, which lead to the checkout.
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    requirement = f"git+file://{source}"
    if origin == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, source)
        (requirement,) = tmp_path.glob("*.whl")
    options = ("--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed")
    run(python, "-m", "pip", "install", *options, requirement)
    packages = {path.name for path in site.iterdir() if (path / "__init__.py").exists()}
    assert packages == {"stoker", "stoker_handler", "stoker_aws"}

    stoker = tmp_path / "venv" / "bin" / "stoker"
    model = tmp_path / "model"
    run(stoker, "init", model, cwd=tmp_path)
    (model / "code" / "inference.py").rename(model / "code" / "handler.py")
    (model / "code" / "inference.py").write_text(
        "from handler import *\nimport stoker_handler\nprint(stoker_handler.__file__)\n"
    )
    server = serve(model, command=[stoker], popen={"cwd": model / "code"})
    assert server.event("handler_output")["message"].startswith(str(site))
    assert '"regions"' in run(stoker, "invoke", PHOTO, "--url", server.url, cwd=tmp_path)

    (tmp_path / "bin").mkdir()
    (script := Script(tmp_path / "bin")).add("docker", DOCKER_STAND_IN)
    built = script.run("build", model, program=[stoker], KEEP_CONTEXT=str(tmp_path / "kept"))
    assert built.stdout == "stoker:model\n"
    assert (tmp_path / "kept" / "image" / "entrypoint.sh").is_file()
