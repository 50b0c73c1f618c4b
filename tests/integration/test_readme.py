"""The commands of the README and the how-to pages, as written, and the manual's links."""

import json
import os
import re
import shutil
import subprocess
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
import pytest
import torch

from stoker.cli._main import main
from stoker.cli._options import EXAMPLES
from stoker.cli._torchserve import parser
from stoker.common._errors import STATUS_BY_CODE
from tests.harness import PHOTO, ROOT
from tests.local_handler import write_files
from tests.manual import DOCS, PAGES, Terminal, blocks, commands, needs_aws
from tests.torchserve_harness import TorchServe, write_mar

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")

# What needs a registry, a package index or a cluster. `make test-kubernetes` runs helm's as they
# are written, and `make test-image` runs the like of the others, on stand-ins.
CANNOT_RUN = re.compile(r"pip install |docker |helm |\./build_and_push|(image=\$\()?stoker build ")
RUN_ELSEWHERE = {
    "tutorial.md": "test_walkthrough.py",
    "serve-openai-clients.md": "tests/gpu/test_examples.py, since it downloads a model",
}


@pytest.fixture
def terminal(serve, tmp_path):
    return Terminal(tmp_path, serve)


@pytest.fixture(scope="module")
def first_screen(serve_for_module, tmp_path_factory):
    """A terminal in which the README has been followed. It is serving `my-model`."""
    terminal = Terminal(tmp_path_factory.mktemp("readme"), serve_for_module)
    for command in commands("../README.md"):
        if command == "make serve":  # Its set-up is what `make test` has just done.
            recipe = subprocess.check_output(["make", "--dry-run", "serve"], cwd=ROOT, text=True)
            command = re.search(r"stoker serve .*", recipe)[0]
        terminal.run(command)
    return terminal


def runnable(page):
    every = commands(f"how-to/{page}")
    return [each for each in every if not CANNOT_RUN.match(each) and not needs_aws(each)]


def save_scorer(folder):
    """A model that adds up rows of four numbers, and always puts them in class 0."""
    layer = torch.nn.Linear(4, 1, bias=False).requires_grad_(False)
    layer.weight.fill_(1)
    folder.mkdir(exist_ok=True)
    torch.jit.save(torch.jit.script(layer), folder / "model.pt")


def test_the_readme(first_screen):
    assert [server.ping() for server in first_screen.servers] == [200, 200]
    assert (first_screen.folder / "regions.png").read_bytes().startswith(b"\x89PNG")


def test_write_a_handler(terminal):
    script, batches, _ = blocks("how-to/write-a-handler.md", "python")
    model = write_files(terminal.folder / "my-model", {"code/inference.py": script})
    save, serve, invoke = runnable("write-a-handler.md")
    terminal.run(save)
    terminal.run(serve)
    answer = json.loads(terminal.run(invoke))
    assert answer["classes"] in ([0], [1], [2])

    script = re.sub(r"@torch.*\ndef predict_fn.*\n.*\n", batches, script)
    assert "def predict_fn" not in script
    (model / "code/inference.py").write_text(script)
    terminal.servers[0].event("reloaded")
    assert json.loads(terminal.run(invoke)) == answer


def test_move_and_check_a_model(first_screen):
    """The README's server stands for the old one, and one check does for both pages."""
    with tarfile.open(first_screen.folder / "model.tar.gz", "w:gz") as archive:
        archive.add(EXAMPLES / "segment", ".")
    first_screen.ports[8081] = first_screen.servers[0].port
    (serve, compare), (check,) = runnable("move-a-model.md"), runnable("check-a-model.md")
    first_screen.run(serve)
    assert compare.startswith(check.replace("my-model", "model.tar.gz"))
    text = " ".join(first_screen.run(f"{compare} --budget-s=2").split())
    assert "layout ok The handler is code/inference.py, in the pytorch dialect." in text
    for topic in ("load", "pre-fork", "latency", "peak memory", "next answer", "reply size"):
        assert f"{topic} ok" in text
    assert "against ok" in text
    assert "Recommended settings: no change. For speed, `stoker tune`" in text


def test_replace_torchserve(terminal):
    start, *calls = sorted(runnable("replace-torchserve.md"), key=lambda each: "--stop" in each)
    for file, version in (("shop.mar", "1.0"), ("shop-2.mar", "2.0")):
        write_mar(terminal.folder / "model-store" / file, "shop", version)
    with TorchServe(terminal.folder, *start.split()[3:], "--enable-model-api") as server:
        terminal.use(server.wait_ready())
        terminal.ports[8081] = server.port_of("management")
        first, *_ = [terminal.run(each) for each in calls[:-1]]
        assert (json.loads(first)["version"], server.predict("shop").json["version"]) == (
            "1.0",
            "2.0",
        )
        # `--stop` waits for the process to go, which it does only once its parent has reaped it.
        with ThreadPoolExecutor() as pool:
            exited = pool.submit(server.wait_exit)
            terminal.run(calls[-1])
        assert exited.result() == 0


@pytest.mark.skipif("TRITON_PYTHON" not in os.environ, reason="`make test` installs tritonclient")
def test_serve_triton_and_grpc_clients(terminal):
    save_scorer(terminal.folder / "my-model")
    terminal.run(*runnable("serve-triton-and-grpc-clients.md"))
    terminal.ports[7070] = terminal.servers[0].event("grpc_started")["address"].rpartition(":")[2]
    (client,) = blocks("how-to/serve-triton-and-grpc-clients.md", "python")
    python = Path(os.environ["TRITON_PYTHON"]).absolute()
    assert terminal.run_python(client, python) == "[[4.]]\n"


def test_serve_many_models(terminal):
    *_, reply = map(terminal.run, runnable("serve-many-models.md"))
    assert json.loads(reply)["regions"]


def test_speed_up_a_model(terminal):
    """test_compile.py runs the second command, which takes long."""
    tune, compile_ = runnable("speed-up-a-model.md")
    script = "def model_fn(folder): pass\ndef transform_fn(model, body, kind, accept): return 'a'"
    write_files(terminal.folder / "my-model", {"inference.py": script})
    report = terminal.run(f"{tune} --budget-s=1 --json; test $? -le 1")  # A busy machine is late.
    assert json.loads(report)["trials"]
    assert compile_ == "stoker compile my-model"


def test_build_an_image(first_screen):
    """Short of a registry, a build can only be printed."""
    assert "FROM " in first_screen.run(commands("how-to/build-an-image.md")[0] + " --print")
    for command in runnable("build-an-image.md"):
        first_screen.run(command)
    assert (first_screen.folder / "mask.png").read_bytes().startswith(b"\x89PNG")


def test_run_a_batch_job(first_screen):
    folder = first_screen.folder
    write_files(folder, {"rows/a.csv": "ann,1,2,3,4\nbob,0,0,0,1\n"})
    save_scorer(folder / "scorer")
    (folder / "photos").mkdir()
    shutil.copy(PHOTO, folder / "photos" / "a.jpg")
    for command in runnable("run-a-batch-job.md"):
        first_screen.run(command)
    assert (folder / "masks" / "a.jpg.out").read_bytes().startswith(b"\x89PNG")
    assert (folder / "scores" / "a.csv.out").read_text() == "ann,10.0\nbob,1.0\n"


def test_no_page_has_commands_that_no_test_runs():
    source = Path(__file__).read_text()
    for page in PAGES[1:]:
        local = [each for each in commands(page) if not needs_aws(each)]
        if page.name not in RUN_ELSEWHERE and not all(map(CANNOT_RUN.match, local)):
            assert f'runnable("{page.name}")' in source, page.name


def test_the_index_lists_every_page():
    index = (DOCS / "README.md").read_text()
    pages = [page.relative_to(DOCS) for page in PAGES if page.name != "README.md"]
    assert not [page for page in pages if f"]({page})" not in index]


def test_every_error_code_is_listed():
    page = (DOCS / "reference" / "http.md").read_text()
    assert not [code for code in STATUS_BY_CODE if f"`{code}`" not in page]


def test_every_page_that_the_source_names_exists():
    for folder in ("container", "handler", "infra", "compat", "benchmarks", "samples"):
        for file in (ROOT / folder).rglob("*.py"):
            for page in re.findall(r"docs/[\w/-]+\.md", file.read_text()):
                assert (ROOT / page).exists(), f"{file} names {page}"


def test_every_command_in_the_docs_has_the_options_that_it_is_given():
    mentions = [
        (page.name, *command)
        for page in PAGES
        for command in re.findall(
            r"(?m)(?:^|`)stoker ([a-z]+)([^`#|\n]*)", page.read_text().replace("\\\n", "")
        )
    ]
    assert mentions
    for page, name, arguments in mentions:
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
