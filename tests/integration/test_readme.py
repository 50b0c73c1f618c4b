"""The README's commands, as they are written there, and the manual's links and options."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import click
import pytest

from stoker.cli._main import main
from stoker.cli._torchserve import parser
from tests.harness import PATIENCE_S, PHOTO, ROOT, STOKER, clean_environ

README = (ROOT / "README.md").read_text()
PAGES = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]


@pytest.fixture
def run(tmp_path):
    """Runs the README's `stoker NAME ...` beside the model that `stoker init` copies out."""

    def run(name, *more):
        arguments = re.search(rf"(?m)(?:^|`)stoker ({name} [^`#\n]+)", README)[1].split()
        return subprocess.check_output(
            [*STOKER, *arguments, *more], cwd=tmp_path, text=True, timeout=2 * PATIENCE_S
        )

    shutil.copytree(ROOT / "samples", tmp_path / "samples")
    run("init")
    return run


def test_the_first_screen_works(serve, tmp_path):
    first_screen = README.partition("\n## ")[0]
    lines = "".join(re.findall(r"```sh\n(.*?)```", first_screen, re.DOTALL)).splitlines()
    shutil.copytree(ROOT / "samples", tmp_path / "samples")
    (tmp_path / ".venv").symlink_to(sys.prefix)
    environ, served = clean_environ(), []

    for command in (line.partition("#")[0].strip() for line in lines):
        if command == "make serve":  # Its set-up is what `make test` has just done.
            recipe = subprocess.check_output(["make", "--dry-run", "serve"], cwd=ROOT, text=True)
            command = re.search(r"stoker serve .*", recipe)[0]
        if command.startswith("stoker serve"):
            example, model = re.fullmatch(r"stoker serve (--example )?(\S+)", command).groups()
            model = Path(f"--example={model}" if example else model)
            served.append(serve(model, popen={"cwd": tmp_path}))
            environ["STOKER_PORT"] = str(served[-1].port)
        else:
            script = f". .venv/bin/activate && {command}"
            subprocess.run(
                script, shell=True, check=True, cwd=tmp_path, env=environ, timeout=PATIENCE_S
            )

    assert [server.ping() for server in served] == [200, 200]
    assert (tmp_path / "regions.png").read_bytes().startswith(b"\x89PNG")


def test_the_check_passes_the_example_on_every_topic(run):
    text = " ".join(run("check", "--budget-s=2").split())
    assert "layout ok The handler is code/inference.py, in the pytorch dialect." in text
    for topic in ("load", "pre-fork", "latency", "peak memory", "next answer", "reply size"):
        assert f"{topic} ok" in text
    assert "Recommended settings: no change. For speed, `stoker tune`" in text


def test_the_batch_job_works(run, tmp_path):
    (tmp_path / "in").mkdir()
    shutil.copy(PHOTO, tmp_path / "in")
    run("transform")
    assert json.loads((tmp_path / "out" / f"{PHOTO.name}.out").read_text())["regions"]


def test_every_command_in_the_docs_has_the_options_that_it_is_given():
    commands = [
        (page.name, *command)
        for page in PAGES
        for command in re.findall(
            r"(?m)(?:^|`)stoker ([a-z]+)([^`#|\n]*)", page.read_text().replace("\\\n", "")
        )
    ]
    assert commands
    for page, name, arguments in commands:
        command = main.get_command(click.Context(main), name)
        assert command, f"{page} runs stoker {name}"
        known = {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
        if name == "torchserve":
            known = re.findall(r"--[\w-]+", parser().format_help())
        given = set(re.findall(r" (--?[a-z][\w-]*)", arguments))
        assert given <= {*known, "--help"}, f"{page} runs stoker {name}{arguments}"


def test_every_link_in_the_docs_leads_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name} links to {target}"
            headings = re.findall(r"^#+ (.*)", path.read_text() if anchor else "", re.MULTILINE)
            anchors = {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}
            assert not anchor or anchor in anchors, f"{page.name} links to {target}#{anchor}"
