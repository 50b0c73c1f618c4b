"""The faults, and what they may overlap with. Signals go only to the soak's own server."""

import signal
import threading
import time
from contextlib import contextmanager, suppress
from functools import partial

import psutil

from tests.harness import PATIENCE_S, is_running
from tests.soak.client import KB, MB, STALL_S, Caller, Order
from tests.soak.record import Fault
from tests.soak.stage import WORKERS

_MONITOR_SILENCE_S = 60


class Faults:
    def __init__(self, stage, ends_at):
        self._stage = stage
        self._ends_at = ends_at
        # With every worker held until its deadline, calls that no fault hit would rightly fail.
        self._holds = threading.Semaphore(WORKERS - 2)
        self._log_stalls, self._monitor_freezes = threading.Semaphore(), threading.Semaphore()

    def light(self):
        """(weight, fault) for those that come at any moment, on top of any other."""
        alone = partial(partial, self._if_free)
        return [
            (10, self._disconnect),
            (5, self._disconnect_in_a_stream),
            (10, partial(self._overdue, "overdue call")),
            (4, alone(self._holds, partial(self._overdue, "hang holding the GIL"))),
            (4, alone(self._holds, partial(self._overdue, "hang swallowing exceptions"))),
            (3, partial(self._order, "crash")),
            (4, partial(self._order, "exception")),
            (14, partial(self._order, "leak")),
            (4, partial(self._order, "daemon")),
            (6, partial(self._order, "stalled upload")),
            (5, self._slow_reader),
            (2, alone(self._holds, self._stalled_reader)),
            (3, alone(self._log_stalls, self._stall_log)),
            (6, partial(self._kill, "worker")),
            (2, alone(self._holds, partial(self._freeze, "worker"))),
            (1, partial(self._kill, "monitor")),
            (1, alone(self._monitor_freezes, self._freeze_monitor)),
            (4, partial(self._pause, "worker")),
            *((2, partial(self._pause, role)) for role in ("template", "front", "arbiter")),
        ]

    def grave(self):
        """Those that cost a new template. They come one at a time, with light ones on top."""
        return [
            partial(self._kill, "front"),
            self._kill_arbiter,
            self._make_unloadable,
            partial(self._kill, "template"),
            self._freeze_template,
            partial(self._freeze, "front"),
        ]

    def await_recovery(self):
        assert _await(self._stage.has_template), "no template came"

    def await_every_worker(self):
        """The others would hide one that was never replaced."""
        if not _await(lambda: len(self._stage.find("worker")) >= WORKERS):
            self._stage.record.bugs.append(f"it never got back to {WORKERS} workers")

    def _if_free(self, semaphore, fault, random):
        if semaphore.acquire(blocking=False):
            try:
                fault(random)
            finally:
                semaphore.release()

    # Faults that a call carries.

    def _call(self, order, **manner):
        caller = Caller(self._stage)
        caller.call(order, **manner)
        caller.hang_up()

    def _order(self, kind, random):
        self._call(Order(kind, payload_bytes=random.randrange(200 * KB)))

    def _overdue(self, kind, random):
        self._call(Order(kind, deadline_s=random.uniform(0.05, 0.4)))

    def _disconnect(self, random):
        self._call(Order("disconnect"), leave_after_s=random.choice((0, 0.002, 0.2)))

    def _disconnect_in_a_stream(self, random):
        order = Order("disconnect in a stream", is_stream=True, chunks=200, chunk_bytes=64 * KB)
        self._call(order, leave_after_s=random.uniform(0, 0.2))

    def _slow_reader(self, random):
        self._call(_large("slow reader", random), read_gap_s=0.02)

    def _stalled_reader(self, random):
        self._call(_large("stalled reader", random), read_after_s=2.5 * STALL_S)

    # Faults from outside.

    @contextmanager
    def _noting(self, kind, pid=None):
        """A fault is left without an end if the server never gets over it."""
        fault = Fault(kind, time.monotonic(), pid)
        self._stage.record.faults.append(fault)
        with suppress(_NeverHappened):
            yield fault
            fault.ended_at = time.monotonic()

    def _stall_log(self, random):
        with self._noting("stdout not read"):
            self._stage.is_reading_log.clear()
            try:
                if random.random() < 0.3:
                    self._if_open(partial(self._call, Order("flood of output")))
                time.sleep(random.uniform(1, 6))
            finally:
                self._stage.is_reading_log.set()

    def _if_open(self, act):
        """A new server's port is known only from its log."""
        if self._stage.is_open.is_set():
            threading.Thread(target=act).start()

    def _victim(self, role, random):
        victims = [each for each in self._stage.find(role) if not _is_stopped(each)]
        return random.choice(victims) if victims else None

    def _end(self, kind, victim, signum):
        with self._noting(kind, victim.pid):
            _send(victim, signum)
            _require(lambda: not is_running(victim.pid))

    def _kill(self, role, random):
        if victim := self._victim(role, random):
            self._end(f"kill {role}", victim, signal.SIGKILL)

    def _freeze(self, role, random):
        """Stop it for good, so that the server must find out and kill it."""
        if victim := self._victim(role, random):
            with self._noting(f"freeze {role}", victim.pid):
                # Again and again, in case a pause that chose the same victim ends.
                _require(lambda: not _send(victim, signal.SIGSTOP) or not is_running(victim.pid))

    def _pause(self, role, random):
        if victim := self._victim(role, random):
            with self._noting(f"pause {role}", victim.pid):
                _send(victim, signal.SIGSTOP)
                time.sleep(random.uniform(0.05, 1.5))
                _send(victim, signal.SIGCONT)

    def _freeze_monitor(self, random):
        if time.monotonic() + _MONITOR_SILENCE_S < self._ends_at:
            self._freeze("monitor", random)

    def _freeze_template(self, random):
        # A frozen template is found out only when a fork is wanted.
        killer = threading.Timer(0.5, self._kill, ("worker", random))
        killer.start()
        self._freeze("template", random)
        killer.join()

    def _kill_arbiter(self, random):
        stage = self._stage
        server, fronts = stage.server, stage.find("front")
        with self._noting("kill arbiter", server.process.pid):
            stage.is_open.clear()
            server.process.kill()
            server.process.wait()
            try:
                _require(lambda: not any(is_running(front.pid) for front in fronts))
            finally:
                stage.start()

    def _make_unloadable(self, random):
        """The one fault after which /ping must say 503."""
        pings, mark = self._stage.record.pings, self._stage.model / "unloadable"
        with self._noting("unloadable model") as fault:
            mark.touch()
            for role in ("template", "loading template", "worker", "worker"):
                for victim in self._stage.find(role):
                    self._end(f"kill {role.split()[-1]}", victim, signal.SIGKILL)
            _await(lambda: pings[-1].status == 503)
            time.sleep(1)
            fault.repaired_at = time.monotonic()
            mark.unlink()
            _require(lambda: pings[-1].status == 200)


class _NeverHappened(Exception):
    pass


def _large(kind, random):
    return Order(kind, is_stream=random.random() < 0.5, chunks=48, chunk_bytes=MB // 4)


def _is_stopped(process):
    with suppress(psutil.Error):
        return process.status() == psutil.STATUS_STOPPED
    return True


def _send(process, signum):
    with suppress(psutil.NoSuchProcess):
        process.send_signal(signum)
        return True
    return False


def _await(condition):
    give_up_at = time.monotonic() + PATIENCE_S
    while not (result := condition()) and time.monotonic() < give_up_at:
        time.sleep(0.05)
    return result


def _require(condition):
    if not _await(condition):
        raise _NeverHappened
