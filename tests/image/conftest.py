import os
import shutil
from contextlib import ExitStack

import pytest

from tests.harness import make_model
from tests.image import engine

NEEDED = ("podman", "runc", "debootstrap", "docker-registry")


@pytest.fixture(scope="session")
def build_options(tmp_path_factory):
    if os.geteuid() or not all(map(shutil.which, NEEDED)):
        pytest.exit(f"Run this as root, after: apt-get install {' '.join(NEEDED)}", 1)
    folder = tmp_path_factory.mktemp("engine")
    (folder / "containers.conf").write_text(engine.CONTAINERS_CONF)
    os.environ["CONTAINERS_CONF"] = str(folder / "containers.conf")
    engine.make_base_image()
    return engine.build_options(folder)


@pytest.fixture(scope="session")
def image(build_options):
    script = (engine.BUILD_SCRIPT, "--engine=podman", "--cpu", "--no-push")
    return engine.run(*script, "stoker-test", "--", *build_options)


@pytest.fixture
def start(image, tmp_path):
    """Start a container on one of tests/handlers. Arguments go to `podman run`."""
    with ExitStack() as stack:

        def start(*options, handler="puppet"):
            model = make_model(tmp_path / "model", handler)
            container = engine.Container.locked_down(image, model, *options)
            stack.callback(container.remove)
            return container.wait_ready()

        yield start
