"""A model's requirements.txt, installed into a virtual environment laid over Stoker's.

pip sees what Stoker has, so it does not fetch torch again, but it can change none of it. The
template then runs on that environment's interpreter.
"""

import os
import re
import site
import sys
import time
import venv
from pathlib import Path
from urllib.parse import urlsplit

from stoker._logs import Log
from stoker.common import LogEvent, StartError, to_ms
from stoker.model._built import built, digest_of, wheels_beside
from stoker.model._steps import Steps
from stoker.model._torchserve_config import Config
from stoker_handler._for_server import find_endpoint_handler, find_script

_NAME = "requirements.txt"


def find_requirements(folder: Path, config: Config, dialect: str, log: Log) -> Path | None:
    script = find_endpoint_handler(folder, dialect) or find_script(folder)
    places = [folder / "code" / _NAME]
    if config.requirements:
        places.insert(0, folder / config.requirements)
        if not places[0].is_file():
            raise StartError(f"The manifest's requirementsFile, {config.requirements}, is missing.")
    elif script and not config.is_torchserve:
        places.append(script.with_name(_NAME))
    path = next((place for place in places if place.is_file()), None)
    if path is None and (folder / _NAME).is_file():
        message = f"{_NAME} is not installed, since it is not in code/ or beside the script."
        log.emit(LogEvent.REQUIREMENTS_IGNORED, message=message)
    names_something = path and re.search(rb"(?m)^\s*[^#\s]", path.read_bytes())
    return path if names_something else None


def install_requirements(path: Path, folder: Path, environment: Path, steps: Steps) -> str:
    """Install those of the model in `folder`, and return the interpreter that has them."""
    if digest := built("digest"):
        if digest.read_text() == digest_of(path, folder):
            return str(digest.parent / "environment" / "bin" / "python")
        message = f"This image was built for other requirements than {path}. Build it again."
        steps.log.emit(LogEvent.IMAGE_OUTDATED, message=message)
    started_at = time.monotonic()
    steps.log.emit(LogEvent.REQUIREMENTS_INSTALLING, path=str(path))
    python, packages = _lay_environment(environment)
    environ = {"PIP_DISABLE_PIP_VERSION_CHECK": "1", "PIP_USER": "0"}
    token = None
    if arn := os.environ.get("CA_REPOSITORY_ARN"):
        # Not on the command line, which any process can read.
        environ["PIP_INDEX_URL"] = steps.fetch("index", arn)
        token = urlsplit(environ["PIP_INDEX_URL"]).password

    def on_line(line: str) -> str:
        line = line.replace(token, "****") if token else line
        steps.log.emit(LogEvent.PIP_OUTPUT, message=line)
        return line

    wheel_folders = sorted({wheel.parent for wheel in wheels_beside(path)})
    command = [python, "-P", "-m", "pip", "install", "--no-input", "--no-warn-script-location"]
    command += ["--progress-bar=off", f"--requirement={path.name}"]
    command += [f"--find-links={each}" for each in wheel_folders]
    steps.run(f"pip install -r {path}", command, on_line, cwd=path.parent, environ=environ)

    installed = sorted(each.stem for each in packages.glob("*.dist-info"))
    took_ms = to_ms(time.monotonic() - started_at)
    steps.log.emit(LogEvent.REQUIREMENTS_INSTALLED, packages=installed, install_ms=took_ms)
    if torch := next((name for name in installed if name.startswith("torch-")), None):
        message = (
            f"{path} installed {torch} in place of Stoker's own torch. That slows every start, "
            "and the new build may not suit this GPU or torchvision. Remove or loosen the pin."
        )
        steps.log.emit(LogEvent.TORCH_REPLACED, message=message)
    return python


def _lay_environment(folder: Path) -> tuple[str, Path]:
    venv.create(folder, symlinks=True)
    version = f"python{sys.version_info.major}.{sys.version_info.minor}"
    packages = folder / "lib" / version / "site-packages"
    ours = site.getsitepackages()
    if site.ENABLE_USER_SITE:
        ours.insert(0, site.getusersitepackages())
    # addsitedir, unlike a plain path, also follows the .pth files of editable installs.
    (packages / "stoker.pth").write_text(
        "".join(f"import site; site.addsitedir({each!a})\n" for each in ours)
    )
    return str(folder / "bin" / "python"), packages
