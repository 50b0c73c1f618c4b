"""The real servers on loopback: TorchServe alone, and each of AWS's two toolkits on its server.

A toolkit's own launcher would listen on every address and write to /etc, so this passes the
server the toolkit's handler service and properties itself.
"""

import os
import socket
import subprocess
import sys
import tarfile
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib.resources import files
from pathlib import Path

import psutil

from tests.harness import Call, clean_environ, wait_for

BIN = Path(sys.executable).parent
TOOLKIT = "sagemaker_pytorch_serving_container"
_LOADED = "Backend response time"


@contextmanager
def torchserve(source, scratch, with_toolkit, environ):
    """Yields the inference port, once the model's worker is ready."""
    inference, management, metrics, grpc, grpc_management, worker = free_ports(6)
    name = "model" if with_toolkit else "demo"
    properties = f"""
        inference_address=http://127.0.0.1:{inference}
        management_address=http://127.0.0.1:{management}
        metrics_address=http://127.0.0.1:{metrics}
        grpc_inference_address=127.0.0.1
        grpc_management_address=127.0.0.1
        grpc_inference_port={grpc}
        grpc_management_port={grpc_management}
        initial_worker_port={worker}
        enable_envvars_config=true
        enable_metrics_api=false
        disable_system_metrics=true
        default_workers_per_model=1
    """
    environ = clean_environ(**environ, TMPDIR=str(scratch), TEMP=str(scratch))
    environ["PATH"] = f"{BIN}:{os.environ['PATH']}"
    store = scratch / "store"
    store.mkdir()
    if with_toolkit:
        source = unpack(source, scratch)
        properties += (files(TOOLKIT) / "etc" / "default-ts.properties").read_text()
        properties += f"\ndefault_service_handler={files(TOOLKIT)}/handler_service.py:handle\n"
        environ |= {"SAGEMAKER_BASE_DIR": str(source.parent), "PYTHONPATH": str(source / "code")}
    else:
        (store / source.name).symlink_to(source)
        source = source.name
    (scratch / "ts.properties").write_text(properties)
    command = [BIN / "torchserve", "--start", "--foreground", "--ncs", "--disable-token-auth"]
    command += ["--ts-config", "ts.properties", "--model-store", store]
    command += ["--models", f"{name}={source}"]
    with running(command, scratch, environ, _LOADED, partial(is_ready, management, name)):
        yield inference


@contextmanager
def multi_model_server(source, scratch, with_toolkit, environ):
    """With the Hugging Face toolkit. Yields the port, once the model's worker is ready."""
    port, folder = free_low_port(), unpack(source, scratch)
    (scratch / "mms.properties").write_text(f"""
        inference_address=http://127.0.0.1:{port}
        management_address=http://127.0.0.1:{port}
        enable_envvars_config=true
        decode_input_request=false
        default_workers_per_model=1
        default_service_handler=sagemaker_huggingface_inference_toolkit.handler_service
        vmargs=-XX:-UseContainerSupport
    """)
    environ = clean_environ(**environ, TMPDIR=str(scratch), TEMP=str(scratch))
    environ |= {"PATH": f"{BIN}:{os.environ['PATH']}", "PYTHONPATH": str(folder / "code")}
    command = [BIN / "multi-model-server", "--start", "--foreground", "--model-store", "/"]
    command += ["--mms-config", "mms.properties", "--models", f"model={folder}"]
    with running(command, scratch, environ, _LOADED, partial(is_ready, port, "model")):
        yield port


def unpack(source, scratch):
    """As SageMaker does before the container starts."""
    with tarfile.open(source) as archive:
        archive.extractall(scratch / "ml" / "model", filter="data")
    return scratch / "ml" / "model"


def is_ready(management, name):
    with suppress(OSError, LookupError):
        description = Call(management, "GET", f"/models/{name}").reply().json
        description = description[0] if isinstance(description, list) else description
        return description["workers"][0]["status"] == "READY"


@contextmanager
def running(command, scratch, environ, line, condition=lambda: True):
    """Yields once the log has that line, and then the condition holds."""
    log = scratch / "server.log"
    with log.open("wb") as output:
        process = psutil.Popen(
            command, cwd=scratch, env=environ, stdout=output, stderr=subprocess.STDOUT
        )
    try:
        # Asking the management port in a tight loop would starve the worker that is loading.
        wait_for(lambda: process.poll() is not None or line in log.read_text())
        wait_for(lambda: process.poll() is not None or condition(), "the server's worker")
        assert process.poll() is None, "the server exited"
        yield
    except AssertionError:
        print(log.read_text()[-4000:])
        raise
    finally:
        with suppress(psutil.NoSuchProcess):
            for member in [process, *process.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
        process.wait()


def free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


def free_low_port():
    """Multi Model Server takes none above 32,767, where the kernel's own choices lie."""
    for port in range(20_000, 20_100):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("no port is free")
