"""A worker's life: finish loading, warm up, then run jobs and checks until the front hangs up."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from msgspec.structs import replace

from stoker.common import to_mb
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
from stoker.worker import _out_of_memory as oom
from stoker.worker._device import Device
from stoker.worker._exit import PlannedExit
from stoker.worker._failures import describe, format_traceback
from stoker.worker._heap import Heap
from stoker.worker._helpers import Helpers, close_hub_connection
from stoker.worker._job import JobRunner, Outcome, device_fault
from stoker.worker._leftovers import Snapshot
from stoker.worker._loading import Loader, load_failure
from stoker.worker._memory import HostGauge, Meter
from stoker.worker._removals import DeferredRemovals
from stoker.worker._replies import Replies, read_order
from stoker.worker._resources import ResourceGauge
from stoker.worker._temporary import TemporaryFolder
from stoker.worker._warmup import Warmup
from stoker_handler._batching import Batcher
from stoker_handler._protocol import HandlerRequest


def run_worker(
    fds: wire.Descriptors,
    loader: Loader,
    heap: Heap,
    removals: DeferredRemovals,
    after_fork: Callable[[], None],
) -> None:
    channel = attach(fds)
    use_record_mark(fds.shared)
    heap.note_fork()
    planned_exit = PlannedExit(heap, removals)
    _rank_for_a_kill(loader.order)
    worker = start = None
    with suppress(wire.ChannelClosed, ConnectionError):
        channel.send(wire.Forked(os.getpid()))
        start = channel.reader.message()
        assert isinstance(start, wire.Start)
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(start.gpus)
        try:
            after_fork()
            worker = _Worker(fds, channel, loader, heap, start)
        except BaseException as error:
            channel.send(load_failure(error, was_deferred=loader.upload is not None))
        else:
            worker.serve()
    if start:  # Or it was let go before it began, and has nothing to save.
        planned_exit.run(waits_for_work=worker is not None and not worker.has_abandoned_work)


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


class _Worker:
    def __init__(
        self, fds: wire.Descriptors, channel: Channel, loader: Loader, heap: Heap, start: wire.Start
    ) -> None:
        host = HostGauge()
        self._inherited_bytes, _ = host.read()
        self._channel = channel
        self._shared = SharedState(fds.shared)
        self._context = loader.context
        self._temporary = TemporaryFolder(start.temporary_folder)
        self._trusts_helpers = start.trusts_helpers
        self.has_abandoned_work = False

        self._steps_s: dict[str, float] = {}
        if start.is_standby:
            self._device = _stand_by(loader.order.device, channel)
        else:
            with self._timing("device"):
                self._device = Device(loader.order.device)
        self._helpers = Helpers(heap, start.front_pid)
        find_helper = (lambda: None) if start.trusts_helpers else self._helpers.find
        replies = self._context._runtime = Replies(channel, self._shared, find_helper)
        self._interrupter = replies.interrupter
        on_interrupt_signal(fds, self._interrupter.on_signal)

        with self._timing("upload" if loader.upload else "load"):
            self._handler = loader.finish()
        batcher = Batcher(self._handler, self._context)
        self._warmup = Warmup(batcher, self._context, may_round=self._device.name == "cuda")
        with self._timing("warmup"):
            self._warmup.run()
            self._device.probe()
        self._handler.check_health(self._context)
        self._device.remember_streams()
        close_hub_connection()  # Or it would count as a helper.

        others = ResourceGauge(self._helpers.processes, self._temporary)
        cleanup_peak_bytes = loader.order.cleanup_peak_bytes
        self._meter = Meter(
            host,
            others,
            self._device,
            cleanup_peak_bytes,
            start.shares_gpus,
            self._shared.has_standby,
        )
        self._meter.measure()
        self._meter.clean_up()
        self._meter.take_baseline()
        self._has_baseline = bool(self._warmup.samples)
        heap.freeze()
        _rank_for_a_kill(loader.order)
        self._helpers.note_rest()
        self._jobs = JobRunner(
            batcher,
            self._context,
            self._device,
            self._shared,
            self._interrupter,
            replies,
            self._meter,
            was_deferred=loader.upload is not None,
        )

    def serve(self) -> None:
        batch_size = self._context.system_properties["batch_size"]
        memory, is_warm = self._meter.baseline, self._has_baseline
        about = batch_size, self._steps_s, self._handler.signature()
        ready = wire.Ready(memory, self._inherited_bytes, is_warm, *about)
        self._channel.send(ready)
        while True:
            requests, order = read_order(self._channel.reader, is_batching=batch_size > 1)
            self._temporary.create_if_missing()  # A cleaner may have been at it.
            match order:
                case wire.Run():
                    self._channel.send(self._run(order.job_id, requests))
                case wire.Check(kind):
                    self._channel.send(self._check(kind))

    @contextmanager
    def _timing(self, step: str) -> Iterator[None]:
        started_at = time.monotonic()
        yield
        self._steps_s[step] = time.monotonic() - started_at

    def _run(self, job_id: int, requests: list[HandlerRequest]) -> wire.Done:
        snapshot, before = Snapshot(), self._meter.begin_job()
        self._shared.start(job_id, self._meter.kept_bytes() * self._has_baseline)
        with self._context._viewing(requests):
            outcome = self._jobs.run(requests, snapshot)
        requests.clear()  # Their bodies would count as growth.
        try:
            if self._shared.should_interrupt():
                return self._recover(snapshot, outcome)
            if self._interrupter.was_cut_short:  # By the handler, or by closing its stream.
                self._channel.flush()
                outcome.fault = outcome.fault or self._doubt(snapshot)
            return self._settle(outcome, before)
        except Exception as error:  # Even reading a broken device's figures can fail.
            fault = wire.Fault("cleanup_failed", describe(error), format_traceback(error))
            return wire.Done(before, outcome.fault or device_fault(self._device) or fault)

    def _settle(self, outcome: Outcome, before: wire.Memory) -> wire.Done:
        """After a job that ran to its end."""
        if outcome.fault:
            return wire.Done(before, outcome.fault)
        memory = self._meter.measure(ran_out=outcome.shortage is not None)
        self._shared.note_peaks(
            max(0, memory.host_peak_bytes - before.host_bytes),
            max(0, memory.cuda_peak_bytes - before.cuda_live_bytes),
        )
        takes_baseline = outcome.has_succeeded and not self._has_baseline
        is_thorough = takes_baseline or memory.ran_out
        if is_thorough or self._meter.is_large(memory):
            self._channel.flush()  # The caller need not wait for a cleanup.
            keeps_cache = not is_thorough and self._meter.may_keep_cache(memory)
            memory = self._meter.clean_up(keeps_cache=keeps_cache)
        if takes_baseline:
            self._meter.take_baseline()
            self._has_baseline = True
        if outcome.shortage:
            return self._judge_shortage(outcome.shortage, outcome.ran_out_on_gpu, before, memory)
        return wire.Done(memory)

    def _judge_shortage(
        self, shortage: oom.Shortage, is_on_gpu: bool, before: wire.Memory, after: wire.Memory
    ) -> wire.Done:
        """After the cleanup: would a fresh worker have more memory to offer than this one?"""
        diagnosis, message = oom.diagnose(shortage), None
        # On a GPU, libraries keep some memory from their first use, such as cuBLAS's workspace.
        notable_bytes = shortage.notable_bytes if is_on_gpu else oom.NOTABLE_BYTES
        kept_bytes = max(
            after.host_bytes - before.host_bytes, self._meter.growth_bytes(before, after)
        )
        wasted_bytes = after.unused_reserve_bytes - self._meter.baseline.unused_reserve_bytes
        if diagnosis is oom.LEAK or (
            diagnosis is oom.FRAGMENTATION and wasted_bytes >= notable_bytes
        ):
            message = diagnosis.advice
        elif kept_bytes >= notable_bytes:
            message = f"{to_mb(kept_bytes)} MB did not come back after the cleanup."
        elif diagnosis is oom.GPU_BUSY:  # Only the front can tell a neighbour's job from a leak.
            after = replace(after, crowded_out_by_bytes=notable_bytes)
        return wire.Done(after, wire.Fault("out_of_memory", message) if message else None)

    def _recover(self, snapshot: Snapshot, outcome: Outcome) -> wire.Done:
        """After a cancelled job: make sure that the next one finds the worker as it should."""
        if fault := outcome.fault or device_fault(self._device):
            return wire.Done(self._meter.latest, fault)
        self._channel.send(wire.Stopped())
        self._meter.measure()
        memory = self._meter.clean_up()
        snapshot.modes.restore_after_interruption()
        self._device.reset_streams()
        fault = self._doubt(snapshot)
        if not fault and (sample := self._warmup.changed_sample()):
            fault = wire.Fault(
                "answer_changed", f"warmup/{sample} is no longer answered as it was."
            )
        return wire.Done(memory, fault)

    def _doubt(self, snapshot: Snapshot) -> wire.Fault | None:
        """Why the worker cannot be trusted with another request, after one that was cancelled."""
        helpers, interrupter = self._helpers, self._interrupter
        reason = "work_left_behind"
        if snapshot.has_switched_inference_mode():
            message = "The interrupted job left inference mode switched."
        elif self._trusts_helpers:
            return None
        elif work := snapshot.work_left_running(helpers.processes()):
            message = f"The interrupted job left {work} running."
        elif not interrupter.was_cut_short:
            return None
        else:
            reason = "unsafe_to_keep"
            if helper := helpers.find():
                message = f"The handler has {helper}, which may hold the interrupted job's answer."
            elif module := interrupter.broken_into:
                message = f"The job was interrupted inside {module}, which keeps locks or queues."
            elif state := helpers.find_disturbed_state():
                message = f"The interrupted job left {state}."
            else:
                return None
        self.has_abandoned_work = True
        return wire.Fault(reason, message)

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
