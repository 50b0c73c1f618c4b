"""A worker's life: finish loading, warm up, and run batches and checks until told to exit."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Protocol

from stoker.ipc import (
    Channel,
    SharedState,
    attach,
    leave,
    on_interrupt_signal,
    use_record_mark,
    wire,
)
from stoker.system import oom_rank
from stoker.worker._batch import BatchRunner, Outcome, device_fault
from stoker.worker._concurrency import ConcurrentRunner
from stoker.worker._device import Device
from stoker.worker._event_loop import end_tasks, prepare_loop, run_until_readable
from stoker.worker._exit import exit_as_a_script
from stoker.worker._failures import describe, format_traceback
from stoker.worker._file_watch import FileWatch
from stoker.worker._heap import Heap
from stoker.worker._helpers import Helpers, close_hub_connection, has_background_work
from stoker.worker._inbox import Inbox
from stoker.worker._loading import Loader, load_failure
from stoker.worker._memory import HostGauge, Meter
from stoker.worker._modes import Modes
from stoker.worker._replies import Replies
from stoker.worker._resources import ResourceGauge
from stoker.worker._running_jobs import RunningJobs
from stoker.worker._sampler import Sampler
from stoker.worker._sessions import Sessions
from stoker.worker._settling import Settler
from stoker.worker._stopwatch import Timings
from stoker.worker._warmup import Warmup
from stoker_handler._for_server import HandlerRequest, current_call, hand_calls_to_threads
from stoker_handler._for_workers import Batcher, Handler, in_one_task

# Until then a replacement waits, so that it finds whatever the exit hooks save.
_LINGERS_AFTER_S = 1.0
_USUAL_CONCURRENCY = 32
_INTERRUPTED = (
    "The handler was interrupted, and may have left its state half updated. To keep the "
    "worker, have the handler return once `context.cancelled` is true."
)


class Inheritance(Protocol):
    """What a worker gets from its template besides the model."""

    heap: Heap
    files: FileWatch

    def claim(self) -> None:
        """Make it this process's own."""

    def find_stale(self) -> wire.Tainted | None: ...


def run_worker(fds: wire.Descriptors, loader: Loader, inheritance: Inheritance) -> None:
    channel, shared = attach(fds), SharedState(fds.shared)
    use_record_mark(fds.shared)
    inheritance.heap.note_fork()
    hand_calls_to_threads()
    wire.keep_buffers()
    _rank_for_a_kill(loader.order)
    worker = start = None
    with suppress(wire.ChannelClosed, ConnectionError):
        channel.send(wire.Forked(os.getpid()))
        start = channel.reader.message()
        assert isinstance(start, wire.Start)
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(start.gpus)
        inheritance.files.begin_worker(start.journal)
        try:
            worker = _Worker(fds, channel, shared, loader, inheritance, start)
        except BaseException as error:
            channel.send(load_failure(error, was_deferred=loader.upload is not None))
        else:
            worker.serve()
    if worker:
        worker.exit()
    elif start:  # A worker that never got Start ran no handler code, so skip its exit hooks.
        exit_as_a_script(inheritance.heap, lambda: False, lambda: True, lambda: None)


def _rank_for_a_kill(order: wire.Load) -> None:
    """When memory runs out a worker should go: of several models', the one that has grown."""
    oom_rank.set_rank(oom_rank.SERVING, by_growth=order.model_name is not None)


def _stand_by(device_name: str, channel: Channel) -> Device:
    """A standby that is not needed runs no exit hook, which might save its empty state."""
    try:
        device = Device(device_name)
        device.load_libraries()
        channel.send(wire.StandingBy())
        channel.reader.message()
    except (wire.ChannelClosed, ConnectionError):
        leave(0)
    except Exception as error:
        channel.send(load_failure(error))
        leave(1)
    return device


def _concurrency(setting: int | None, handler: Handler, batch_size: int) -> int | None:
    """None where requests run on the main thread, one batch at a time."""
    if batch_size > 1:
        if setting and setting > 1:
            logging.getLogger("stoker").warning(
                "Batches run one at a time, so max_concurrency has no effect. Remove it, or set "
                "max_batch_size=1."
            )
        return None
    if handler.is_async:
        return setting or _USUAL_CONCURRENCY
    return setting if setting and setting > 1 else None


class _Worker:
    def __init__(
        self,
        fds: wire.Descriptors,
        channel: Channel,
        shared: SharedState,
        loader: Loader,
        inheritance: Inheritance,
        start: wire.Start,
    ) -> None:
        inheritance.claim()
        host = HostGauge()
        self._inherited_bytes, _ = host.read()
        self._channel, self._shared, self._heap = channel, shared, inheritance.heap
        self._context = loader.context
        self._survives_interruption = start.on_cancel == "keep"

        self._steps_s: dict[str, float] = {}
        if start.is_standby:
            self._device = _stand_by(loader.order.device, channel)
        else:
            with self._timing("device"):
                self._device = Device(loader.order.device)
        if tainted := inheritance.find_stale():
            channel.send(tainted)
            leave(0)
        self._helpers = Helpers(start.front_pid)
        others = self._others = ResourceGauge(self._helpers.processes, inheritance.files.journal)
        sessions = self._sessions = Sessions(start)
        replies = Replies(channel, shared, sessions, others.is_writing, timings := Timings())
        self._context._runtime = replies
        self._replies, self._journal = replies, inheritance.files.journal
        self._interrupter, inheritance.files.on_creation = replies.interrupter, self._note_creation
        on_interrupt_signal(fds, self._interrupter.on_signal)

        with self._timing("upload" if loader.upload else "load"):
            self._handler = loader.finish()
        sessions.files.note_model((self._handler, self._context.preloaded), loader.order.model_dir)
        self._batch_size = self._context.system_properties["batch_size"]
        self._concurrency = _concurrency(start.max_concurrency, self._handler, self._batch_size)
        if self._concurrency:
            self._context._keep_requests_apart()
        self._loop = None
        if self._concurrency or self._handler.is_async:
            channel.stop_reading_ahead()
            with self._helpers.ignoring_new_ones():
                self._loop = sessions.loop = prepare_loop(shared, loader.order.model_dir)
        batcher = Batcher(self._handler, self._context)
        self._warmup = Warmup(batcher, loader.order.model_dir)
        with self._timing("warmup"):
            self._warmup.run()
            self._device.probe()
        self._handler.check_health(self._context)
        self._device.remember_streams()
        close_hub_connection()  # Or it would count as a helper.
        tasks_loop = self._loop if self._handler.is_async else None
        self._helpers.own_threads.add(Sampler(timings, loader.order.model_dir, tasks_loop).thread)

        limits = loader.order.cleanup_peak_bytes, start.shares_gpus, shared.has_standby
        self._meter = Meter(host, others, self._device, *limits, sessions)
        self._inbox = Inbox(channel, shared, self._batch_size, self._obey)
        self._runner = self._make_runner(batcher, was_deferred=loader.upload is not None)
        self._meter.measure()
        self._first_memory = self._meter.clean_up()
        self._meter.take_baseline()
        is_warm = bool(self._warmup.samples)
        self._settler = Settler(
            self._meter, self._device, self._helpers, self._interrupter, is_warm
        )
        self._heap.freeze()
        _rank_for_a_kill(loader.order)

    def _make_runner(
        self, batcher: Batcher, *, was_deferred: bool
    ) -> BatchRunner | ConcurrentRunner:
        inbox, channel, shared = self._inbox, self._channel, self._shared
        runner = BatchRunner(
            batcher,
            inbox if self._batch_size > 1 else None,
            self._device,
            shared,
            self._replies,
            self._meter,
            self._others.is_writing,
            was_deferred,
        )
        if not (self._loop and self._concurrency):
            return runner
        threads = 0 if self._handler.is_async else self._concurrency
        jobs = self._context._runtime = RunningJobs(self._replies, shared, self._helpers)
        return ConcurrentRunner(
            runner, inbox, channel, shared, self._loop, jobs, threads, self._report
        )

    def serve(self) -> None:
        is_warm = self._settler.has_baseline
        about = is_warm, self._batch_size, self._steps_s, self._handler.signature()
        memory, inherited_bytes = self._first_memory, self._inherited_bytes
        self._channel.send(wire.Ready(memory, inherited_bytes, *about, self._concurrency))
        while True:
            if self._loop:
                run_until_readable(self._loop, self._channel.socket.fileno())
            order = self._inbox.take()
            if isinstance(order, HandlerRequest):
                done = self._run(order)
            else:
                done = self._check(order.kind) if order else None
            if done:
                self._meter.note_report(done.memory)
                with self._channel.lock:
                    self._channel.send(done)
                if done.fault and self._interrupter.has_raised:
                    self._loop = None  # What is left on it would not stop.

    def _obey(self, order: wire.Message) -> None:
        match order:
            case wire.SaveSession():
                saved = self._sessions.save(order)
                with self._channel.lock:
                    self._channel.send(saved)
            case wire.DropSession(key):
                self._sessions.drop(key)
            case wire.Cancel() | wire.Locate() if isinstance(self._runner, ConcurrentRunner):
                self._runner.obey(order)

    def exit(self) -> None:
        # Callers have already waited for the replacement of an interrupted worker.
        lingers_at = time.monotonic() + _LINGERS_AFTER_S * (not self._interrupter.has_raised)

        def linger() -> None:
            nonlocal lingers_at
            if time.monotonic() >= lingers_at:
                lingers_at = float("inf")
                with suppress(OSError):
                    self._channel.send(wire.Lingering())

        def has_work() -> bool:
            return has_background_work(self._replies.batch) or bool(
                self._interrupter.shielded_threads
            )

        if self._loop:
            end_tasks(self._loop)
        exit_as_a_script(self._heap, has_work, self._shared.must_exit, linger)

    def _note_creation(self, path: str) -> None:
        """Work that goes on making files may be filling a folder, which must be finished."""
        is_unwanted = current_call() and self._replies.is_unwanted()
        if is_unwanted and not os.path.lexists(path) and self._journal.findable([path]):
            self._shared.note_new_file()

    @contextmanager
    def _timing(self, step: str) -> Iterator[None]:
        started_at = time.monotonic()
        yield
        self._steps_s[step] = time.monotonic() - started_at

    def _run(self, first: HandlerRequest) -> wire.Done | None:
        """After most batches the worker goes straight on. Otherwise it pauses, and reports."""
        meter = self._meter
        before, modes = meter.begin_batch(), Modes() if self._survives_interruption else None
        if self._loop and not self._concurrency:
            outcome = in_one_task(partial(self._runner.run, first))
        else:
            outcome = self._runner.run(first)
        if self._interrupter.has_raised and not modes:
            outcome.fault = outcome.fault or wire.Fault(wire.INTERRUPTED, _INTERRUPTED)
        is_usual = (
            outcome.has_succeeded and self._settler.has_baseline and not outcome.needs_the_front
        )
        if is_usual and not outcome.fault and meter.is_fresh():
            self._runner.send_replies()
            return None
        try:
            memory = meter.measure(ran_out=outcome.shortage is not None)
        except Exception as error:  # Even reading a broken device's figures can fail.
            outcome.fault = outcome.fault or self._fault_of(error)
        else:
            if is_usual and not (outcome.fault or meter.has_news() or meter.is_large(memory)):
                self._runner.send_replies()
                meter.note_no_news()
                return None
        self._shared.pause()
        self._runner.send_replies(pauses=True)  # The caller need not wait for a cleanup.
        try:
            return (
                wire.Done(before, outcome.fault)
                if outcome.fault
                else self._settler.settle(outcome, before, modes)
            )
        except Exception as error:
            return wire.Done(before, self._fault_of(error))

    def _report(self, outcome: Outcome) -> wire.Report | None:
        """After a request that has ended while others run on, so that there can be no pause."""
        meter = self._meter
        if meter.is_fresh() and not outcome.needs_the_front:
            return None
        if outcome.gave_up:
            outcome.fault = outcome.fault or self._settler.doubt(None)
        self._others.is_busy = True
        try:
            memory = meter.measure(ran_out=outcome.shortage is not None)
            if memory.ran_out or meter.is_large(memory):
                meter.clean_up(keeps_cache=not memory.ran_out and meter.may_keep_cache(memory))
        except Exception as error:
            outcome.fault = outcome.fault or self._fault_of(error)
        self._others.is_busy = False
        if not (outcome.fault or outcome.needs_the_front or meter.has_news()):
            meter.note_no_news()
            return None
        meter.note_report(meter.latest)
        return wire.Report(meter.latest, outcome.fault)

    def _fault_of(self, error: Exception) -> wire.Fault:
        fault = wire.Fault("cleanup_failed", describe(error), format_traceback(error))
        return device_fault(self._device) or fault

    def _check(self, kind: wire.CheckKind) -> wire.Done:
        if fault := device_fault(self._device):
            return wire.Done(self._meter.latest, fault)
        if kind == "clean_up":
            return wire.Done(self._meter.clean_up())
        try:
            if kind == "sample":
                self._warmup.replay()
            else:
                self._handler.check_health(self._context)
        except BaseException as error:
            reason = "keeps_failing" if kind == "sample" else "health_check_failed"
            fault = wire.Fault(
                reason, describe(error, named=kind != "sample"), format_traceback(error)
            )
        return wire.Done(self._meter.measure_again(), fault)
