"""The commands of docs/walkthrough.md, in order."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

from tests.harness import PATIENCE_S, ROOT, clean_environ


def test_it_leads_from_the_symptom_to_the_mended_handler(serve, tmp_path):
    page = (ROOT / "docs" / "walkthrough.md").read_text()
    shutil.copytree(ROOT / "samples", tmp_path / "samples")
    environ, said = clean_environ(), {}
    environ["PATH"] = f"{Path(sys.executable).parent}:{environ['PATH']}"

    for command in "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)).splitlines():
        if command.startswith("stoker serve"):
            assert command == "stoker serve leaky --reload > server.log &"
            server = serve(tmp_path / "leaky", reload=True)
            environ["STOKER_PORT"] = str(server.port)
        elif command.startswith("stoker logs"):
            (tmp_path / "server.log").write_text(server.log)
        if not command.endswith("&"):
            command += "; test $? -le 1" * command.startswith("stoker check")
            options = {"cwd": tmp_path, "env": environ, "timeout": 2 * PATIENCE_S, "text": True}
            output = subprocess.check_output(command, shell=True, **options)
            said.setdefault(" ".join(command.split()[:2]), []).append(" ".join(output.split()))
        if command.startswith("sed"):
            server.event("reloaded")

    assert re.search(r"leaks memory, about 1[12]\d MB a request", said["stoker logs"][0])
    assert re.search(r"growth \w+ Each request leaks", said["stoker check"][0])
    mended = server.events("request", pid=server.workers()[0]["pid"])
    assert len(mended) >= 5 and all(each.get("growth_mb", 0) < 50 for each in mended)
