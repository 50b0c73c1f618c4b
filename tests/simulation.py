"""The pure scheduler in a world of make-believe processes, with a clock that tests move."""

from itertools import count

from stoker.common._errors import Failure
from stoker.common._settings import Settings
from stoker.ipc import _wire as wire
from stoker.ipc._wire import Memory, Ready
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

    def __init__(self, gpus=(), batch_size=1, free_mb=100_000, has_sample=False, **settings):
        self.has_sample = has_sample
        self.now = 0.0
        self.settings = Settings(**{"standby": "off"} | settings)
        self.scheduler = Scheduler(self.settings, lambda: self.now)
        self.fleet = self.scheduler._fleet
        self.batch_size, self.free_mb = batch_size, free_mb
        self._ids = count()
        self.open = {}  # Each request with a caller, and when its answer is due.
        self.ends = {}
        self.template = None  # None, "loading" or "ready".
        self.stage = None
        self.loading, self.loaded, self.leaving = [], [], []
        self.standbys = []
        self.jobs = {}  # For each worker, the members that it has not ended.
        self.job_members = {}
        self.requeued = set()  # Each worker with a member that has been taken away from it.
        self.checking, self.interrupted = [], []
        self.notes = []
        self.exit_status = None
        self._delivered = None
        self.tell(events.Placed(place_workers(self.settings, gpus)))

    @property
    def state(self):
        return self.scheduler.health.state

    def events(self, event):
        return [note.fields for note in self.notes if note.event == event]

    def tell(self, event):
        for action in self.scheduler.handle(event):
            self._check(action)

    def _check(self, action):
        match action:
            case act.Run(worker, job):
                assert worker in self.loaded
                assert worker not in self.jobs
                assert worker not in self.checking
                assert 1 <= len(job.members) <= self.batch_size
                for request in job.members:
                    assert self.now < self.open[request]
                    assert request not in self.running()
                self.jobs[worker], self.job_members[worker] = list(job.members), job.members
            case act.Join(worker, job, latecomers):
                assert job.members is self.job_members[worker]
                assert len(job.members) <= self.batch_size
                assert not (latecomers and worker in self.interrupted)
                for request in latecomers:
                    assert self.now < self.open[request]
                    assert request not in self.running()
                self.jobs[worker] += latecomers
            case act.Check(worker):
                assert worker in self.loaded
                assert worker not in self.jobs
                assert worker not in self.checking
                self.checking.append(worker)
            case act.Flag(worker, index, is_requeued=True):
                request = self.job_members[worker][index]
                assert request in self.open
                self.requeued.add((worker, request))
            case act.Flag(worker, index):
                assert self.job_members[worker][index] not in self.open
            case act.Interrupt(worker, job):
                assert job.members is self.job_members[worker]
                assert not self.open.keys() & self._own(worker, job.members)
                self.interrupted.append(worker)
            case act.Retire(worker) | act.Kill(worker):
                assert not self.open.keys() & self._own(worker, self.jobs.get(worker, ()))
                self._remove(worker)
                assert worker not in self.leaving
                self.leaving.append(worker)
            case act.Fail(request, failure):
                self._end(request, failure.code)
            case act.Deliver(worker, request, is_last):
                self._delivered = request
                if is_last:
                    self._end(request, "reply")
                else:
                    limit_at = request.arrived_at + 480
                    self.open[request] = min(self.now + request.deadline_s, limit_at)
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

    def _own(self, worker, members):
        return {request for request in members if (worker, request) not in self.requeued}

    def running(self):
        return {
            each for worker, members in self.jobs.items() for each in self._own(worker, members)
        }

    def _end(self, request, how):
        assert request not in self.ends
        assert self.now <= self.open.pop(request) + 1e-9
        self.ends[request] = how

    def _remove(self, worker):
        for group in (self.loading, self.loaded, self.checking, self.interrupted):
            if worker in group:
                group.remove(worker)
        self.jobs.pop(worker, None)
        self.requeued = {pair for pair in self.requeued if pair[0] is not worker}

    # Time, and callers.

    def advance(self, seconds):
        until = self.now + seconds
        while self.scheduler.wake_at <= until:
            self.now = max(self.now, self.scheduler.wake_at)
            self.tell(events.Event())
        self.now = until

    def submit(self, deadline_s=None, fingerprint=0):
        request = Request(str(next(self._ids)), self.now, deadline_s or self.settings.deadline_s)
        request.fingerprint = fingerprint
        self.open[request] = request.deadline_at
        self.tell(events.Submitted(request))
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
        ready = Ready(report or memory(), 0, self.has_sample, self.batch_size)
        self.tell(events.WorkerSaid(worker, ready, self.free_mb * MB))

    def stand_by(self, standby):
        self.tell(events.WorkerSaid(standby, wire.Forked(standby.id)))
        self.tell(events.WorkerSaid(standby, wire.StandingBy()))

    def fail_to_load(self, worker):
        self.tell(events.WorkerSaid(worker, wire.LoadFailed("no weights", {})))

    def offer_slots(self, worker, free_slots):
        self.tell(events.SlotsOffered(worker, free_slots))

    def reply(self, worker, index=0, *, is_last=True, has_succeeded=True, status=None):
        request = self.jobs[worker].pop(index) if is_last else self.jobs[worker][index]
        status = status or (200 if has_succeeded else 500)
        is_wanted = request in self.open and (worker, request) not in self.requeued
        self._delivered = None
        self.tell(events.Replied(worker, request, status, is_last, part=is_last))
        assert (self._delivered is request) == is_wanted

    def done(self, worker, report=None, fault=None):
        self._remove(worker)
        self.loaded.append(worker)
        self.tell(events.WorkerSaid(worker, wire.Done(report or memory(), fault)))

    def finish(self, worker, report=None):
        while self.jobs.get(worker):
            self.reply(worker)
        self.done(worker, report)

    def die(self, worker, had_started_job=True):
        self._remove(worker)
        self.tell(events.WorkerDied(worker, "killed", {}, had_started_job))

    def reap(self, worker):
        assert worker.state is WorkerState.EXITING
        self.leaving.remove(worker)
        self.tell(events.WorkerGone(worker, self.free_mb * MB))
