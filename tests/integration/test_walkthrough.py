"""The commands of docs/tutorial.md, in order."""

import re

from tests.harness import wait_for
from tests.manual import Terminal, commands


def test_it_leads_from_the_symptom_to_the_mended_handler(serve, tmp_path):
    terminal, said = Terminal(tmp_path, serve), {}
    for command in commands("tutorial.md"):
        if command.startswith("stoker logs"):
            wait_for(lambda: len(terminal.servers[0].events("request")) == 6, "the log")
            (tmp_path / "server.log").write_text(terminal.servers[0].log)
        output = terminal.run(command + "; test $? -le 1" * command.startswith("stoker check"))
        said[" ".join(command.split()[:2])] = " ".join((output or "").split())
        if command.startswith("sed"):
            terminal.servers[0].event("reloaded")

    assert re.search(r"leaks memory, about 1[12]\d MB a request", said["stoker logs"])
    assert re.search(r"growth \w+ Each request leaks", said["stoker check"])
    (server,) = terminal.servers
    wait_for(lambda: len(server.events("request")) == 12, "the log")
    mended = server.events("request", pid=server.workers()[0]["pid"])
    assert len(mended) >= 5 and all(each.get("growth_mb", 0) < 50 for each in mended)
