"""The manual's pages, and a terminal in which their commands run as they are written."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from tests.harness import PATIENCE_S, ROOT, clean_environ

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]


def whole_text():
    return "".join(page.read_text() for page in PAGES)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [line.partition(" #")[0].strip() for line in lines]


def needs_aws(command):
    return bool(re.search(r"stoker (deploy|delete) |--endpoint |--on-sagemaker", command))


class Terminal:
    """It is in a stand-in for a clone. Servers get free ports, which replace the manual's own."""

    def __init__(self, folder, serve):
        self.folder, self._serve = folder, serve
        self.servers, self.ports = [], {}
        self.environ = clean_environ(STOKER_DEVICE="cpu", TMPDIR=str(folder))
        self.environ["PATH"] = f"{Path(sys.executable).parent}:{self.environ['PATH']}"
        shutil.copytree(ROOT / "samples", folder / "samples")
        (folder / ".venv").symlink_to(sys.prefix)

    def run(self, command):
        """What the command prints. `stoker serve` is left running, once it is ready."""
        if match := re.fullmatch(r"(\w+=\S+ )?stoker serve(.*?)( > .* &)?", command):
            variables = dict(each.split("=") for each in (match[1] or "").split())
            return self._start(shlex.split(re.sub(r"(-port) \d+", r"\1 0", match[2])), variables)
        command = self._with_ports(command)
        if command.startswith("export "):
            return self.environ.update([command.split()[1].split("=")])
        return self._output(["bash", "-c", command.replace("curl ", "curl --fail-with-body ")])

    def run_python(self, source, python=sys.executable):
        return self._output([python, "-c", self._with_ports(source)])

    def _start(self, words, variables):
        options = {"environ": variables, "popen": {"cwd": self.folder}}
        self.use(self._serve(words, **options))

    def use(self, server):
        self.servers.append(server)
        self.ports[8080] = server.port
        self.environ["STOKER_PORT"] = str(server.port)

    def _with_ports(self, text):
        return re.sub(r"127\.0\.0\.1:(\d+)", lambda m: f"127.0.0.1:{self.ports[int(m[1])]}", text)

    def _output(self, words):
        options = {"cwd": self.folder, "env": self.environ, "timeout": 2 * PATIENCE_S}
        return subprocess.check_output(words, text=True, **options)
