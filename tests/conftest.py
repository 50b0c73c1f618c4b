import os
import signal
from contextlib import ExitStack, contextmanager

import pytest
from hypothesis import HealthCheck, settings

from stoker.common._log_events import LogEvent
from tests.gpu.simulated import SimulatedGpus, build_runtime
from tests.harness import STOKER, Server, clean_environ, make_model, memory_cgroup

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# A shell's background jobs ignore SIGINT, and so would every command that a test interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)

_IS_CI = "CI" in os.environ
_EXPECTED_SKIPS = (
    "Skipped: needs ",
    "This Pillow cannot",
    "tritonclient",
)
_environ = clean_environ()
os.environ.clear()
os.environ.update(_environ)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """In CI, a test that skips for what the machine lacks has tested nothing."""
    report = yield
    is_skipped = report.skipped and not hasattr(report, "wasxfail")
    if is_skipped and _IS_CI and not any(each in report.longrepr[2] for each in _EXPECTED_SKIPS):
        report.outcome = "failed"
    return report


@pytest.fixture(autouse=True)
def _keep_python_path():
    """A handler that is loaded in this process adds its folders to the variable."""
    yield
    os.environ.pop("PYTHONPATH", None)
    os.environ.update({name: _environ[name] for name in _environ.keys() & {"PYTHONPATH"}})


@contextmanager
def _servers(tmp_path_factory):
    servers = []
    with ExitStack() as stack:

        def serve(model="puppet", *, wait=True, **options):
            """Start a server on a model's path, or on the name of one of tests/handlers."""
            if isinstance(model, str) and "://" not in model:
                model = make_model(tmp_path_factory.mktemp("model"), model)
            servers.append(stack.enter_context(Server(model, **options)))
            return servers[-1].wait_ready() if wait else servers[-1]

        yield serve
    for server in servers:
        print(server.log[-8000:])  # Shown if the test failed.
        for event in server.events():
            _check_against_its_declaration(event)


def _check_against_its_declaration(event):
    (declared,) = (each for each in LogEvent if each == event["event"])
    undeclared = event.keys() - {"time", "level", "event", "message", "hint", *declared.fields}
    undeclared -= {"model", "model_version", "target_model", "trace_id"}
    assert event["level"] in declared.levels
    assert not undeclared or declared is LogEvent.METRICS, event


@pytest.fixture
def serve(tmp_path_factory):
    with _servers(tmp_path_factory) as serve:
        yield serve


@pytest.fixture(scope="module")
def serve_for_module(tmp_path_factory):
    """For a server that several tests share, since each start costs an import of torch."""
    with _servers(tmp_path_factory) as serve:
        yield serve


@pytest.fixture(scope="session")
def simulated_gpus(tmp_path_factory):
    """Makes GPUs for a test that is marked `cuda`."""
    libraries = build_runtime(tmp_path_factory.mktemp("libraries"))
    return lambda **state: SimulatedGpus(libraries, tmp_path_factory.mktemp("gpus"), **state)


_SIMULATED = pytest.param("simulated", marks=pytest.mark.cuda)


@pytest.fixture(scope="module", params=[_SIMULATED, pytest.param("real", marks=pytest.mark.gpu)])
def one_gpu(request):
    """The environment for a server with one GPU. Tests that take it run on both kinds."""
    if request.param == "simulated":
        return request.getfixturevalue("simulated_gpus")().environ
    return {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}


@pytest.fixture(scope="module", params=["cpu", _SIMULATED])
def either_device(request):
    """Gives the environment for a server on the CPU, and then on a simulated GPU of its own."""
    if request.param == "cpu":
        return dict
    simulated_gpus = request.getfixturevalue("simulated_gpus")
    return lambda: simulated_gpus().environ


@pytest.fixture
def fragile(tmp_path):
    """The model folder of tests/handlers/fragile.py."""
    import torch

    folder = make_model(tmp_path / "fragile", "fragile")
    torch.save(torch.ones(1000), folder / "weights.pt")
    return folder


@pytest.fixture
def memory_limit():
    """Gives a command that starts Stoker in a cgroup of that many MB. Ask for it before `serve`."""
    with ExitStack() as stack:

        def limit(size_mb):
            try:
                return (*stack.enter_context(memory_cgroup(size_mb)), *STOKER)
            except OSError as error:
                pytest.skip(f"cannot make a cgroup: {error}")

        yield limit
