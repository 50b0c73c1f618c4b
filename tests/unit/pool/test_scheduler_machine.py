"""The scheduler's invariants under any order of events. Simulation checks each action as well."""

import os

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from stoker.ipc import _wire as wire
from stoker.ipc._wire import Fault, PreforkStage
from stoker.pool.policy import _events as events
from tests.simulation import Simulation, memory

INDEX = st.integers(0, 7)


def pick(items, index):
    return list(items)[index % len(items)]


def when(condition):
    """Nothing is reported to a scheduler that has stopped."""
    return precondition(lambda self: self.world.exit_status is None and condition(self.world))


class Machine(RuleBasedStateMachine):
    @initialize(
        gpus=st.sampled_from([(), ("a",), ("a", "b")]),
        workers=st.integers(1, 3),
        spare_workers=st.integers(0, 1),
        standby=st.sampled_from(["off", "on"]),
        batch_size=st.sampled_from([1, 3]),
        concurrency=st.sampled_from([None, None, 1, 3]),
        max_batch_delay_ms=st.sampled_from([0, 200]),
        max_queue=st.sampled_from([0, 2, 256]),
        max_requests=st.sampled_from([None, 5]),
        on_cancel=st.sampled_from(["interrupt", "keep", "replace", "finish"]),
        has_sample=st.booleans(),
        is_prompt=st.booleans(),
        overload=st.sampled_from(["refuse", "queue"]),
        start_s=st.sampled_from([None, 0, 0, 1, 1]),
    )
    def begin(self, start_s, **options):
        self.world = Simulation(max_growth_mb=100, **options)
        if start_s is not None:
            self.world.start(start_s)

    @rule(deadline_s=st.sampled_from([0.02, 0.3, 2, 58]), callers=st.integers(1, 4))
    def submit(self, deadline_s, callers):
        for _ in range(callers):
            self.world.submit(deadline_s)

    @when(lambda world: world.open or world.ends)
    @rule(index=INDEX)
    def abandon(self, index):
        self.world.abandon(pick(self.world.open or self.world.ends, index))

    @rule(seconds=st.sampled_from([0.001, 0.01, 0.15, 0.6, 3, 12]))
    def advance(self, seconds):
        self.world.advance(seconds)

    @when(lambda world: world.template == "loading")
    @rule(is_tainted=st.booleans())
    def load_template(self, is_tainted):
        world = self.world
        if is_tainted and world.stage:
            tainted = wire.Tainted(
                PreforkStage(world.stage - 1), "a thread", "unsafe_to_fork", False
            )
            world.tell(events.TemplateSaid(tainted))
        else:
            world.load_template()

    @when(lambda world: world.template and world.fleet.was_ready)
    @rule()
    def lose_template(self):
        self.world.tell(events.TemplateSaid(wire.LoadFailed("killed", {})))

    @when(lambda world: world.loading)
    @rule(index=INDEX, luck=st.integers(0, 2))
    def load_worker(self, index, luck):
        worker = pick(self.world.loading, index)
        (self.world.fail_to_load if luck == 2 else self.world.ready)(worker)

    @when(lambda world: world.loading)
    @rule(index=INDEX)
    def find_stale(self, index):
        worker = pick(self.world.loading, index)
        tainted = wire.Tainted(PreforkStage(max(0, worker.stage - 1)), "a log", "", False)
        self.world.tell(events.WorkerSaid(worker, tainted))

    @when(lambda world: world.loaded)
    @rule(index=INDEX)
    def begin_requests(self, index):
        if (worker := pick(self.world.loaded, index)) not in self.world.checking:
            self.world.begin(worker)

    @when(lambda world: world.loaded)
    @rule(index=INDEX)
    def open_or_close_a_file(self, index):
        self.world.protected ^= {pick(self.world.loaded, index)}

    @when(lambda world: world.batches)
    @rule(
        index=INDEX,
        member=INDEX,
        is_last=st.sampled_from([True, True, False]),
        status=st.sampled_from([200, 200, 400, 500]),
        pauses=st.booleans(),
    )
    def reply(self, index, member, pauses, **how):
        worker = pick(self.world.batches, index)
        member %= len(self.world.batches[worker])
        self.world.reply(worker, member, pauses=pauses or how["status"] >= 400, **how)

    @when(lambda world: world.checking)
    @rule(
        index=INDEX,
        host_mb=st.sampled_from([100, 100, 190, 300]),
        is_clean=st.booleans(),
        fault=st.sampled_from([None, None, None, Fault("gpu_error", "broken")]),
    )
    def report(self, index, host_mb, is_clean, fault):
        self.world.done(pick(self.world.checking, index), memory(host_mb, is_clean=is_clean), fault)

    @when(lambda world: world.concurrency and world.batches)
    @rule(
        index=INDEX,
        host_mb=st.sampled_from([100, 300]),
        fault=st.sampled_from([None, None, None, Fault("gpu_error", "broken")]),
    )
    def report_while_busy(self, index, host_mb, fault):
        self.world.report(pick(self.world.batches, index), memory(host_mb, is_clean=False), fault)

    @when(lambda world: set(world.interrupted) & set(world.batches))
    @rule()
    def unwind(self):
        self.world.unwind(
            next(each for each in self.world.interrupted if each in self.world.batches)
        )

    @when(lambda world: world.loaded)
    @rule(index=INDEX)
    def die(self, index):
        self.world.die(pick(self.world.loaded, index))

    @when(lambda world: world.leaving)
    @rule(index=INDEX)
    def linger(self, index):
        if not (worker := pick(self.world.leaving, index)).is_standby:
            self.world.tell(events.WorkerSaid(worker, wire.Lingering()))

    @when(lambda world: world.standbys)
    @rule(index=INDEX, dies=st.booleans())
    def standby_reports(self, index, dies):
        (self.world.die if dies else self.world.stand_by)(pick(self.world.standbys, index))

    @when(lambda world: world.leaving)
    @rule(index=INDEX)
    def reap(self, index):
        self.world.reap(pick(self.world.leaving, index))

    @when(lambda world: world.now > 5)
    @rule(gpu=st.sampled_from("abc"))
    def lose_gpu(self, gpu):
        self.world.tell(events.GpuLost(gpu, "Xid 79"))

    @when(lambda world: world.now > 15)
    @rule()
    def drain(self):
        self.world.tell(events.Draining(24))

    @invariant()
    def no_answer_is_late(self):
        assert all(self.world.now <= due_at for due_at in self.world.open.values())

    @invariant()
    def health_is_true(self):
        world = self.world
        able = [w for w in world.loaded if w.state != "interrupted" and not w.fault]
        if world.state == "serving":
            assert able
        if world.state == "recovering":
            assert any(not group.lost for group in world.fleet.groups)
            backing_off = [
                starts.retry_at > world.now - 0.06
                for starts in (
                    world.fleet.template.failed_starts,
                    *(group.failed_starts for group in world.fleet.groups),
                )
            ]
            on_its_way = world.loaded or world.loading or world.leaving
            assert on_its_way or world.template == "loading" or any(backing_off)
        if world.state in ("dead", "starting"):
            assert not [worker for worker in able if not worker.is_spare]
            assert all(each.worker and each.worker.fault for each in world.open)

    @invariant()
    def nobody_waits_beside_an_idle_worker(self):
        world = self.world
        # The head of an inbox is about to begin, and a batch's worth may be still being read.
        about_to_begin = [
            request
            for worker in world.loaded
            for request in world.batches.get(worker) or world.inboxes[worker][: world.width]
        ]
        waiting = [
            r for r in world.open if r not in about_to_begin and world.now > r.arrived_at + 0.21
        ]
        idle = [w for w in world.loaded if not world.held(w) and w not in world.checking]
        assert world.exit_status is not None or not (waiting and any(not w.is_spare for w in idle))

    @invariant()
    def there_are_never_too_many_workers(self):
        world, wanted = self.world, self.world.settings
        alive = sum(not each.is_standby for each in world.loading + world.loaded + world.leaving)
        alive -= len(world.fleet.lingering)
        assert len(world.standbys) <= len(world.fleet.groups)
        assert alive <= wanted.workers + wanted.spare_workers + 1

    def teardown(self):
        if hasattr(self, "world"):
            self.world.advance(59)
            assert not self.world.open


TestScheduler = Machine.TestCase
# `make soak` tries many new histories. Hypothesis prints the steps and the seed of one that fails.
EXAMPLES = int(os.environ.get("RANDOM_HISTORIES", 0))
TestScheduler.settings = settings(
    max_examples=EXAMPLES or 200, stateful_step_count=60, derandomize=not EXAMPLES, print_blob=True
)
