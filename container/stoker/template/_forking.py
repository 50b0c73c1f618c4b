"""The template's work: load as much of the model as a fork can carry, then fork workers."""

import atexit
import gc
import importlib
import os
import tempfile
from contextlib import suppress
from typing import NoReturn

from stoker.ipc import Channel, attach, leave, use_record_mark, wire
from stoker.system import oom_rank
from stoker.template._forker import Forker
from stoker.template.loading import AfterFork, StagedLoad
from stoker.worker import Loader, load_failure, run_worker

# What most models would otherwise import each for itself, at a cost in time and memory.
_SHARED_MODULES = (
    "numpy.random",
    "PIL.Image",
    "safetensors.torch",
    "torch.distributed.nn",
    "werkzeug.http",
    "yaml",
)


def follow_orders(fds: wire.Descriptors, channel: Channel) -> NoReturn:
    with suppress(wire.ChannelClosed, ConnectionError):
        order = channel.reader.message()
        if isinstance(order, wire.Load):
            _load_and_fork(order, fds, channel)
        _fork_templates(fds, channel)
    leave(0)


def _fork_templates(fds: wire.Descriptors, channel: Channel) -> None:
    def become_a_template(own_fds: wire.Descriptors) -> None:
        own_channel = attach(own_fds)
        use_record_mark(own_fds.shared)
        with suppress(ConnectionError):
            own_channel.send(wire.Forked(os.getpid()))
        follow_orders(own_fds, own_channel)

    for name in _SHARED_MODULES:
        with suppress(ImportError):
            importlib.import_module(name)
    gc.collect()
    gc.freeze()
    channel.send(wire.Loaded(wire.PreforkStage.TORCH, None))
    Forker(fds, channel, become_a_template).serve()


def _load_and_fork(order: wire.Load, fds: wire.Descriptors, channel: Channel) -> NoReturn:
    """It never returns, since that would free the model and so run its finalizers."""

    def abandon(report: wire.Message) -> NoReturn:
        with suppress(ConnectionError):
            channel.send(report)
        atexit._run_exitfuncs()
        leave(0)

    os.environ.update(order.environ)
    tempfile.tempdir = None  # So that it is read again from TMPDIR.
    loader = Loader(order)
    after_fork = AfterFork(order.threads, order.overrides_threads, order.journal)
    if order.model_name is not None:  # A load must give way to the models that are serving.
        oom_rank.set_rank(oom_rank.LOADING, by_growth=True)
    try:
        report = StagedLoad(loader, after_fork, abandon).run()
    except BaseException as error:
        report = load_failure(error)
    if not isinstance(report, wire.Loaded):
        abandon(report)
    if order.model_name is not None:
        oom_rank.set_rank(oom_rank.SPARED)
    with suppress(ConnectionError):
        channel.send(report)
        Forker(fds, channel, lambda own_fds: run_worker(own_fds, loader, after_fork)).serve()
    # The exit hooks are the workers' to run. Here one could save an empty state over theirs.
    leave(0)
