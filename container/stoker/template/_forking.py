"""The template's work: load as much of the model as a fork can carry, then fork workers."""

import atexit
import gc
import importlib
import os
from contextlib import suppress
from typing import NoReturn

from stoker.ipc import Channel, attach, leave, use_record_mark, wire
from stoker.system import oom_rank
from stoker.template._forker import Forker
from stoker.template.loading import AfterFork, StagedLoad
from stoker.worker import DeferredRemovals, Loader, load_failure, run_worker

# What most models would otherwise import each for itself, at a cost in time and memory.
_SHARED_MODULES = ("numpy.random", "PIL.Image", "safetensors.torch", "werkzeug.http", "yaml")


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
        importlib.import_module(name)
    gc.collect()
    gc.freeze()
    channel.send(wire.Loaded(wire.PreforkStage.TORCH, None))
    Forker(fds, channel, become_a_template).serve()


def _load_and_fork(order: wire.Load, fds: wire.Descriptors, channel: Channel) -> NoReturn:
    """It never returns, since that would free the model and so run its finalizers."""
    removals = DeferredRemovals()

    def abandon(report: wire.Message) -> NoReturn:
        with suppress(ConnectionError):
            channel.send(report)
        _exit(removals)

    def become_a_worker(own_fds: wire.Descriptors) -> None:
        run_worker(own_fds, loader, after_fork.heap, removals, after_fork.claim)

    os.environ.update(order.environ)
    loader, after_fork = Loader(order), AfterFork(order.threads, order.overrides_threads)
    if order.model_name is not None:  # A load must give way to the models that are serving.
        oom_rank.set_rank(oom_rank.LOADING, by_growth=True)
    try:
        report = StagedLoad(loader, after_fork, abandon).run()
    except BaseException as error:
        report = load_failure(error)
    if order.model_name is not None:
        oom_rank.set_rank(oom_rank.SPARED)
    with suppress(ConnectionError):
        channel.send(report)
        if isinstance(report, wire.Loaded) and Forker(fds, channel, become_a_worker).serve():
            leave(0)  # Its workers live on, and need whatever its exit hooks would remove.
    _exit(removals)


def _exit(removals: DeferredRemovals) -> NoReturn:
    # Run again here, a hook could write the template's empty state over what a worker saved.
    if not removals.carry_out():
        atexit._run_exitfuncs()
    leave(0)
