"""`stoker serve`."""

import fcntl
import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

import click

from stoker._logs import Log
from stoker.arbiter import open_port, run_arbiter, startup_responder
from stoker.cli._options import EXAMPLE_NAMES, EXAMPLES, setting_options
from stoker.common import EMPTY_PLACEHOLDER, LogEvent, Settings, StartError, resolve, warnings_about
from stoker.model import default_source, models_in, open_store, prepare_model


@click.command()
@click.argument("model", required=False)
@click.option("--example", type=EXAMPLE_NAMES, help="Serve a bundled example.")
@setting_options
def serve(model: str | None, example: str | None, **flags: str) -> NoReturn:
    """Serve MODEL, by default /opt/ml/model, or with --multi-model /opt/ml/models.

    Each option is also a variable: --deadline-s is STOKER_DEADLINE_S.
    """
    if model and example:
        raise click.UsageError("Give MODEL or --example, not both.")
    source = model or (str(EXAMPLES / example) if example else None)
    os.environ.update({name: "" for name, text in os.environ.items() if text == EMPTY_PLACEHOLDER})
    # PID 1 ignores a signal that it has no handler for.
    signal.signal(signal.SIGTERM, lambda signum, frame: sys.exit(0))
    log = Log(flags["log_format"] or os.environ.get("STOKER_LOG_FORMAT") or "auto")
    try:
        sys.exit(_serve(source, flags, log))
    except StartError as error:
        log.emit(LogEvent.START_FAILED, message=str(error))
        sys.exit(2)
    finally:
        log.flush()


def _serve(source: str | None, flags: dict[str, str], log: Log) -> int:
    settings = take_api_key(flags)  # A bad setting should not have to wait for a download.
    source = source or default_source(is_store=settings.multi_model)
    if settings.reload and (settings.multi_model or not Path(source).is_dir()):
        raise StartError("With reload, MODEL must be one model's folder on this machine.")
    with scratch_folder() as scratch:
        listener = open_port(settings, source, log)
        with startup_responder(listener, has_key=bool(settings.api_key)):
            if settings.multi_model:
                model = open_store(source, scratch)
            else:
                _refuse_store(Path(source))
                model = prepare_model(source, scratch, log, settings)
        settings = resolve(flags, os.environ, model.settings)
        for warning in warnings_about(
            settings, os.environ, suits_hugging_face=model.suits_hugging_face
        ):
            log.emit(LogEvent.SETTING_DOUBTFUL, message=warning)
        return run_arbiter(listener, partial(resolve, flags, os.environ), model, scratch, log)


def take_api_key(flags: dict[str, str]) -> Settings:
    """Move it from the variables to `flags`, or pip and the handler would inherit it."""
    settings = resolve(flags, os.environ)
    flags["api_key"] = settings.api_key or "off"
    os.environ.pop("STOKER_API_KEY", None)
    return settings


def _refuse_store(source: Path) -> None:
    """Or it would fail later, for want of a handler, with advice that suits one model."""
    if os.environ.get("HF_MODEL_ID"):  # The model is then elsewhere.
        return
    store = Path(default_source(is_store=True))
    is_unused = str(source) == default_source() and not any(source.glob("*"))
    if is_unused and any(store.glob("*")):
        raise StartError(f"There is no model in {source}. To serve {store}, add --multi-model.")
    if len(names := models_in(source)) > 1:
        raise StartError(
            f"{source} holds several models, such as {names[0]} and {names[1]}. Give MODEL as "
            "one of them, or serve them all with --multi-model."
        )


@contextmanager
def scratch_folder() -> Iterator[Path]:
    with _temporary_folder() as scratch:
        with suppress(OSError):  # systemd's cleaner passes over a folder that is locked.
            fcntl.flock(os.open(scratch, os.O_RDONLY), fcntl.LOCK_SH)
        yield Path(scratch)


def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    # With a read-only root, /dev/shm may be the only place that can be written.
    for parent in (None, "/dev/shm"):
        try:
            return tempfile.TemporaryDirectory("", "stoker-", parent, ignore_cleanup_errors=True)
        except OSError:
            continue
    raise StartError("No folder can be written. Set TMPDIR to one, or add `--tmpfs /tmp`.")
