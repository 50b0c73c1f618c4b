"""`stoker torchserve`."""

import argparse
import fcntl
import os
import signal
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NoReturn, TextIO

import click
import psutil

import stoker
from stoker._logs import Log
from stoker.arbiter import bind, run_arbiter, url_of
from stoker.cli._serve import scratch_folder, take_api_key
from stoker.common import LogEvent, StartError, resolve
from stoker.model import open_store
from stoker.torchserve import KEY_FILE, Plan, Tokens, make_plan, read_properties

_STOP_LIMIT_S = 60
_UNUSED_FLAGS = ("--workflow-store", "--log-config", "--cpp-log-config", "--plugins-path")


def parser() -> argparse.ArgumentParser:
    """click has no flag that takes several words, and no abbreviations such as --disable-token."""
    parser = argparse.ArgumentParser("stoker torchserve", description=torchserve.help)
    add, add_action = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    on = partial(add, action="store_const", const="true")
    version = f"TorchServe Version is 0.12.0 (stoker {stoker.__version__})"
    add_action("-v", "--version", action="version", version=version)
    add_action("--start", action="store_true", help="start the server, and return")
    add_action("--stop", action="store_true", help="stop the server")
    add("--foreground", action="store_true", help="return only when the server has ended")
    add("--ts-config", metavar="FILE", help="by default ./config.properties")
    add("--model-store", metavar="FOLDER", help="where the models are")
    add("--models", metavar="[NAME=]FILE", nargs="+", help="those to load at the start, or `all`")
    on("--disable-token-auth", "--dt", help="let callers in without a token")
    on("--enable-model-api", help="let callers register and unregister models")
    on("--no-config-snapshots", "--ncs", help="no effect: there are never snapshots")
    for flag in _UNUSED_FLAGS:
        add(flag, dest=flag, metavar="PATH", help="no effect")
    return parser


@click.command(add_help_option=False, context_settings={"ignore_unknown_options": True})
@click.argument("words", nargs=-1, type=click.UNPROCESSED)
def torchserve(words: tuple[str, ...]) -> NoReturn:
    """Stand in for TorchServe, with its flags, files and ports."""
    asked = parser().parse_args(words)
    try:
        pid_path = Path(tempfile.gettempdir(), ".model_server.pid")
        pid_file = os.fdopen(os.open(pid_path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o644), "r+")
    except OSError as error:
        sys.exit(f"The pid file cannot be written: {error}. Set TMPDIR to a folder that can.")
    try:  # The lock lasts as long as the server, so a pid that has been reused misleads nobody.
        fcntl.flock(pid_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        if not asked.stop:
            sys.exit("TorchServe is already running. Stop it with `torchserve --stop`.")
        _stop(pid_file)
    if asked.stop:
        pid_path.unlink()
        print("TorchServe is not currently running.")
        sys.exit(0)
    on_open = (lambda: None) if asked.foreground or os.getpid() == 1 else _leave_behind()
    pid_file.truncate()
    print(os.getpid(), file=pid_file, flush=True)
    signal.signal(signal.SIGTERM, lambda signum, frame: sys.exit(0))
    log = Log(os.environ.get("STOKER_LOG_FORMAT") or "auto")
    try:
        with ExitStack() as tidying:
            tidying.callback(pid_path.unlink, missing_ok=True)
            sys.exit(_serve(asked, log, on_open, tidying))
    except StartError as error:
        log.emit(LogEvent.START_FAILED, message=str(error))
        sys.exit(1)
    finally:
        log.flush()


def _stop(pid_file: TextIO) -> NoReturn:
    """It waits even without --foreground, since scripts start the next server at once."""
    with suppress(psutil.NoSuchProcess):
        psutil.Process(int(pid_file.read())).terminate()
    signal.signal(
        signal.SIGALRM,
        lambda *_: sys.exit(
            "Stopping TorchServe took too long. It may still be running: see its log."
        ),
    )
    signal.alarm(_STOP_LIMIT_S)
    fcntl.flock(pid_file, fcntl.LOCK_EX)
    print("TorchServe has stopped.")
    sys.exit(0)


def _leave_behind() -> Callable[[], object]:
    """Go on in a child. The command itself ends when that calls the result, or fails."""
    reader, writer = os.pipe()
    if os.fork():
        os.close(writer)
        os._exit(0 if os.read(reader, 1) else 1)
    os.close(reader)
    return lambda: os.write(writer, b".")


def _serve(
    asked: argparse.Namespace, log: Log, on_open: Callable[[], object], tidying: ExitStack
) -> int:
    from_flags = {
        "model_store": asked.model_store,
        "load_models": ",".join(asked.models or ()),
        "disable_token_authorization": asked.disable_token_auth,
        "enable_model_api": asked.enable_model_api,
    }
    from_flags = {key: text for key, text in from_flags.items() if text}
    properties, ignored = read_properties(asked.ts_config, from_flags, os.environ)
    if ignored := ignored + [flag for flag in _UNUSED_FLAGS if vars(asked)[flag]]:
        message = f"These have no effect in Stoker: {', '.join(ignored)}."
        log.emit(LogEvent.CONFIG_IGNORED, message=message)
    flags = {"multi_model": "true", "reload": "false"}
    settings = take_api_key(flags)
    scratch = tidying.enter_context(scratch_folder())
    plan = make_plan(properties, settings, os.environ, scratch)
    settings_for = partial(resolve, flags, os.environ)
    settings_for(plan.settings)  # A bad one must fail the command, which ends when ports open.
    if "grpc_port" not in plan.settings:
        message = "gRPC is off, since its packages are missing. Run: pip install 'stoker[grpc]'."
        log.emit(LogEvent.CONFIG_IGNORED, message=message)
    if "number_of_gpu" in properties and (count := int(properties.number("number_of_gpu"))):
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count))))
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible.split(",")[:count])
    store = replace(open_store(str(plan.store), scratch), settings=plan.settings)
    urls = _open_ports(plan)
    if plan.has_tokens:
        _issue_tokens(plan, log)
        tidying.callback(KEY_FILE.unlink, missing_ok=True)
    # Scripts that start TorchServe wait for these words.
    about = {"message": "Model server started.", "version": stoker.__version__}
    log.emit(LogEvent.SERVER_STARTED, None, model=str(plan.store), **about, **urls)
    log.flush()
    on_open()
    return run_arbiter(None, settings_for, store, scratch, log, plan)


def _open_ports(plan: Plan) -> dict[str, str]:
    urls: dict[str, str] = {}
    for port in plan.ports:
        keys = " and ".join(f"{role}_address" for role in sorted(port.roles))
        advice = f"See {keys} in config.properties."
        port.listener = bind(port.host, port.number, advice, listens=not port.is_kserves)
        for role in port.roles:
            urls.setdefault("url" if role == "inference" else f"{role}_url", url_of(port.listener))
    return urls


def _issue_tokens(plan: Plan, log: Log) -> None:
    try:
        Tokens(plan)
    except OSError as error:
        raise StartError(
            f"The tokens cannot be written to {KEY_FILE.absolute()}: {error.strerror}. Start in a "
            "folder that can be written, or add --disable-token-auth."
        ) from None
    message = f"Callers need a token from {KEY_FILE.absolute()}; see --disable-token-auth."
    log.emit(LogEvent.TOKENS_ISSUED, message=message)
