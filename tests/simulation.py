"""The pure scheduler in a world of make-believe processes, with a clock that tests move."""

from collections import defaultdict
from itertools import count

from stoker.common._errors import Failure
from stoker.common._settings import Settings
from stoker.ipc import _wire as wire
from stoker.ipc._wire import End, Memory, Ready
from stoker.pool.policy import _actions as act
from stoker.pool.policy import _events as events
from stoker.pool.policy._placement import place_workers
from stoker.pool.policy._scheduler import Scheduler
from stoker.pool.policy._state import Request, WorkerState

MB = 2**20
LEFT = Failure("cancelled", "The caller disconnected.")


def memory(host_mb=100, peak_mb=0, *, is_clean=True, **cuda):
    return Memory(host_mb * MB, (host_mb + peak_mb) * MB, is_clean=is_clean, **cuda)


def on_gpu(live_mb, others_mb, peak_mb=0):
    live, total = live_mb * MB, 8000 * MB
    sizes = dict.fromkeys(("cuda_live_bytes", "cuda_reserved_bytes"), live)
    sizes["cuda_peak_bytes"] = sizes["cuda_reserved_peak_bytes"] = live + peak_mb * MB
    return memory(gpu_total_bytes=total, gpu_free_bytes=total - live - others_mb * MB, **sizes)


class Simulation:
    """Keeps its own record, from the scheduler's actions alone, and checks each against it."""

    def __init__(
        self,
        gpus=(),
        batch_size=1,
        free_mb=100_000,
        has_sample=False,
        is_prompt=True,
        concurrency=None,
        **settings,
    ):
        """A worker that `is_prompt` begins what it has been sent without being told to."""
        self.has_sample, self.is_prompt = has_sample, is_prompt
        self.now = 1e-9  # A real clock never reads 0.
        self.settings = Settings(**{"standby": "off"} | settings)
        self.scheduler = Scheduler(self.settings, lambda: self.now, self)
        self.fleet = self.scheduler._fleet
        self.batch_size, self.free_mb = 1 if concurrency else batch_size, free_mb
        self.concurrency, self.width = concurrency, concurrency or batch_size
        self.is_computing = False  # For a request that is wanted, on a worker's event loop.
        self.cancelled = []  # One by one, where requests run side by side.
        self._ids = count()
        self.open = {}  # Each request with a caller, and when its answer is due.
        self.ends = {}
        self.template = self.reserve = None  # None, "loading" or "ready".
        self.stage = None
        self.loading, self.loaded, self.leaving = [], [], []
        self.standbys = []
        self.inboxes = defaultdict(list)  # For each worker, what it has not begun.
        self.batches = {}  # For each busy worker, what it has begun and not ended.
        self.began = {}  # When each request last began.
        self._shared_a_crash = set()
        self.checking, self.interrupted = [], []
        self.protected = set()  # Workers whose work must finish.
        self.hurried, self.notes = [], []
        self.exit_status = None
        self.tell(events.Placed(place_workers(self.settings, gpus)))

    @property
    def state(self):
        return self.scheduler.health.state

    def events(self, event):
        return [note.fields for note in self.notes if note.event == event]

    def tell(self, event):
        self.scheduler.handle(event)
        self.step()

    def step(self):
        for action in self.scheduler.step():
            self._check(action)
        for worker in self.loaded if self.is_prompt else ():
            if self.may_begin(worker):
                self.begin(worker)

    # What the scheduler asks.

    def began_at(self, request):
        return self.began[request] if request in self.batches.get(request.worker, ()) else None

    def take_back(self, worker, requests):
        taken = [each for each in requests if each in self.inboxes[worker]]
        self.inboxes[worker] = [each for each in self.inboxes[worker] if each not in taken]
        return taken

    def is_busy_for_a_caller(self, worker):
        return self.is_computing

    def has_unread(self, worker):
        return bool(self.inboxes[worker])

    def must_finish(self, worker):
        return worker in self.protected

    def _check(self, action):
        match action:
            case act.Send(worker, requests):
                assert worker in self.loaded and worker not in self.checking
                for request in requests:
                    assert self.now < self.open[request]
                    assert request not in self.held()
                    self.inboxes[worker].append(request)
                assert len(self.held(worker)) <= (
                    self.concurrency or self.width + max(self.width, 15)
                )
            case act.Check(worker):
                assert worker in self.loaded and worker not in self.checking
                assert not self.held(worker)
                self.checking.append(worker)
            case act.Interrupt(worker, insists):
                assert not self.open.keys() & self.batches.get(worker, ())
                assert insists or worker not in self.protected
                self.interrupted += [worker] * (worker not in self.interrupted)
            case act.Cancel(_, request):
                assert self.concurrency and request not in self.open
                self.cancelled.append(request)
            case act.Retire(worker) | act.Kill(worker):
                assert not self.open.keys() & self.held(worker)
                self._remove(worker)
                assert worker not in self.leaving
                self.leaving.append(worker)
            case act.Hurry(worker):
                assert worker in self.leaving
                self.hurried.append(worker)
            case act.Fail(request, failure):
                self._end(request, failure.code)
            case act.ReserveTemplate():
                assert (self.template, self.reserve) == ("ready", None)
                self.template, self.reserve = None, [self.stage]
            case act.EndReserve(is_restored):
                (stage,), self.reserve = self.reserve, None
                if is_restored:
                    assert self.template is None
                    self.template, self.stage = "ready", stage
            case act.Fork(worker, is_standby=True):
                assert self.template == "ready"
                self.standbys.append(worker)
            case act.Proceed(worker):
                self.standbys.remove(worker)
                self.loading.append(worker)
            case act.Drop(worker):
                self.standbys.remove(worker)
                self.leaving.append(worker)
            case act.Fork(worker):
                assert self.template == "ready"
                self.loading.append(worker)
            case act.StartTemplate(stage):
                assert self.template is None
                self.template, self.stage = "loading", stage
            case act.DiscardTemplate():
                self.template = None
            case act.Note():
                self.notes.append(action)
            case act.Stop(exit_status):
                assert self.exit_status is None
                self.exit_status = exit_status

    def held(self, worker=None):
        workers = [worker] if worker else {*self.inboxes, *self.batches}
        return [r for each in workers for r in (*self.batches.get(each, ()), *self.inboxes[each])]

    def _end(self, request, how):
        assert request not in self.ends
        assert self.now <= self.open.pop(request) + 1e-9
        self.ends[request] = how

    def _remove(self, worker):
        for group in (self.loading, self.loaded, self.checking, self.interrupted):
            if worker in group:
                group.remove(worker)
        self.batches.pop(worker, None)
        self.inboxes.pop(worker, None)

    # Time, and callers.

    def advance(self, seconds):
        until = self.now + seconds
        while self.scheduler.wake_at <= until:
            self.now = max(self.now, self.scheduler.wake_at)
            self.step()
        self.now = until

    def submit(self, deadline_s=None, session_call=None):
        wait_s = 3600 * (self.settings.deadline_from == "start")
        limits = self.now + wait_s + self.settings.deadline_s, self.settings.deadline_s
        request = Request(str(next(self._ids)), self.now, *limits, session_call=session_call)
        if deadline_s:
            request.shorten(deadline_s)
        self.open[request] = request.deadline_at
        self.scheduler.submit(request)
        self.step()
        return request

    def abandon(self, request):
        self.tell(events.Abandoned(request, LEFT))
        assert request not in self.open

    # Processes.

    def start(self, start_s=0.0, report=None):
        """Let the template, and every worker that is loading, become ready."""
        if self.template == "loading":
            self.load_template()
        self.advance(start_s)
        for worker in self.loading[:]:
            self.ready(worker, report)
        return self

    def load_template(self):
        self.template = "ready"
        self.tell(events.TemplateSaid(wire.Loaded(self.stage, "pytorch")))

    def ready(self, worker, report=None):
        self.loading.remove(worker)
        self.loaded.append(worker)
        self.tell(events.WorkerSaid(worker, wire.Forked(worker.id)))
        ready = Ready(
            report or memory(), 0, self.has_sample, self.batch_size, concurrency=self.concurrency
        )
        self.tell(events.WorkerSaid(worker, ready, self.free_mb * MB))

    def stand_by(self, standby):
        self.tell(events.WorkerSaid(standby, wire.Forked(standby.id)))
        self.tell(events.WorkerSaid(standby, wire.StandingBy()))

    def fail_to_load(self, worker, **details):
        self.tell(events.WorkerSaid(worker, wire.LoadFailed("no weights", details)))

    def may_begin(self, worker):
        has_room = worker not in self.batches or self.concurrency
        return self.inboxes[worker] and has_room and worker not in self.checking

    def begin(self, worker):
        """Fill its batch, or add latecomers to it."""
        while self.inboxes[worker] and len(self.batches.get(worker, ())) < self.width:
            request = self.inboxes[worker].pop(0)
            if request not in self.open:
                self.scheduler.handle(events.Skipped(worker, request))
                continue
            assert request not in self.began or request in self._shared_a_crash
            self._shared_a_crash.discard(request)
            self.began[request] = self.now
            self.batches.setdefault(worker, []).append(request)
        for action in self.scheduler.step():
            self._check(action)

    def reply(self, worker, index=0, *, is_last=True, status=200, pauses=True):
        """As a real worker does, it pauses only at the end of its batch."""
        batch = self.batches[worker]
        request, pauses = batch[index], pauses and is_last and len(batch) == 1
        end = End(self.now - self.began[request], {}, 1, pauses) if is_last else None
        self.checking += [worker] * pauses
        assert self.scheduler.replied(worker, request, status, end) == (request in self.open)
        if is_last:
            batch.remove(request)
        if not batch:
            del self.batches[worker]
            self.interrupted = [each for each in self.interrupted if each is not worker]
        if request in self.open and is_last:
            self._end(request, "reply")
        elif request in self.open:
            self.open[request] = min(self.now + request.deadline_s, self.began[request] + 480)
        self.step()

    def report(self, worker, report=None, fault=None):
        """From among its running requests."""
        self.tell(events.WorkerSaid(worker, wire.Report(report or memory(), fault)))

    def done(self, worker, report=None, fault=None):
        self.checking.remove(worker)
        self.tell(events.WorkerSaid(worker, wire.Done(report or memory(), fault)))

    def finish(self, worker, report=None, status=200, fault=None):
        """End its batch, and report."""
        for _ in self.batches[worker][:]:
            self.reply(worker, status=status)
        if worker in self.checking and self.exit_status is None:
            self.done(worker, report, fault)

    def unwind(self, worker):
        """Let Cancelled be raised in it."""
        assert worker in self.interrupted
        is_kept = self.settings.on_cancel == "keep"
        self.finish(worker, status=499, fault=None if is_kept else wire.Fault(wire.INTERRUPTED, ""))

    def die(self, worker):
        if len(batch := self.batches.get(worker, ())) > 1 and not self.concurrency:
            self._shared_a_crash.update(batch)
        self.scheduler.handle(events.WorkerDied(worker, Failure("worker_died", "killed")))
        self._remove(worker)
        self.step()

    def reap(self, worker):
        assert worker.state is WorkerState.EXITING
        self.leaving.remove(worker)
        self.tell(events.WorkerGone(worker, self.free_mb * MB))
