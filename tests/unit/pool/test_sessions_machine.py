"""Under any order of events, a session's call finds what the call before it left, or never runs."""

from collections import defaultdict, deque

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from stoker.ipc import wire
from stoker.pool.policy import SessionCall, act, events
from tests.simulation import Simulation, memory
from tests.unit.pool.test_scheduler_machine import EXAMPLES, INDEX, pick, when


class World(Simulation):
    """Each session's data is the list of the requests that have changed it."""

    def __init__(self, **options):
        self.in_memory, self.files = defaultdict(dict), {}
        self.orders = defaultdict(deque)  # Each with the requests that were sent before it.
        self.histories = {}  # What each session must hold, by its key.
        self.keys = {}  # As each request was sent.
        self.is_disk_full = False
        super().__init__(is_prompt=False, **options)

    def _check(self, action):
        match action:
            case act.Tell(worker, order):
                self.orders[worker].append((order, set(self.inboxes.get(worker, ()))))
            case act.RemoveSessionFile(key):
                self.files.pop(key, None)
            case act.Send(worker, requests):
                for each in (each for each in requests if each.session):
                    self.keys[each] = each.session.key, not each.session.has_data
        super()._check(action)

    def obey(self, worker):
        """Those of its orders that no request is ahead of."""
        while (orders := self.orders[worker]) and not orders[0][1] & set(
            self.inboxes.get(worker, ())
        ):
            order, held = orders.popleft()[0], self.in_memory[worker]
            if isinstance(order, wire.DropSession):
                held.pop(order.key, None)
                continue
            news = wire.SessionSaved(order.key, 0, 0, "full", True)
            if not self.is_disk_full:
                news, self.files[order.key] = wire.SessionSaved(order.key, 1, 0), held[order.key][:]
                held.pop(order.key) if order.drops else None
            self.tell(events.WorkerSaid(worker, news))

    def begin_one(self, worker):
        self.obey(worker)
        if not self.inboxes.get(worker) or len(self.batches.get(worker, ())) >= self.width:
            return
        if (request := self.inboxes[worker].pop(0)) not in self.open:
            self.tell(events.Skipped(worker, request))
            return
        self.began[request] = self.now
        self.batches.setdefault(worker, []).append(request)
        if request in self.keys:
            (key, is_empty), held = self.keys[request], self.in_memory[worker]
            if is_empty or key not in held:
                held[key] = [] if is_empty else self.files[key]
            self.files.pop(key, None)
            history = self.histories.setdefault(key, [])
            assert held[key] == history
            assert all(self.ends.get(each) == "reply" for each in history)
            assert all(int(each.id) < int(request.id) for each in history)
            held[key].append(request)
            history.append(request)

    def answer(self, worker, index, opens, **how):
        request, opened = self.batches[worker][index], None
        if opens:
            opened = wire.NamedSession(f"id-{request.id}", f"key-{request.id}")
            self.in_memory[worker][opened.key], self.histories[opened.key] = [request], [request]
        news = wire.SessionsUsed(0, request in self.keys, [], opened)
        self.tell(events.SessionsUsed(worker, request, news))
        self.reply(worker, index, **how)


class Machine(RuleBasedStateMachine):
    @initialize(
        workers=st.integers(1, 3),
        batch_size=st.sampled_from([1, 1, 3]),
        concurrency=st.sampled_from([None, None, 3]),
        max_requests=st.sampled_from([None, 3]),
    )
    def begin(self, **options):
        self.world = World(max_growth_mb=100, max_sessions=3, session_idle_s=20, **options).start()
        self.ids = []

    @rule(index=INDEX, calls=st.integers(1, 3), deadline_s=st.sampled_from([0.2, 58, 58]))
    def call(self, index, calls, deadline_s):
        call = pick([None, *map(SessionCall, self.ids[-3:])], index)
        for _ in range(calls):
            self.world.submit(deadline_s, call)

    @rule(name=st.sampled_from("ab"), flag=st.sampled_from(["opens", "opens_if_unknown", "closes"]))
    def call_in_a_sequence(self, name, flag):
        self.world.submit(None, SessionCall(name, True, **{flag: True}))

    @when(lambda world: world.loaded)
    @rule(index=INDEX)
    def begin_a_request(self, index):
        if (worker := pick(self.world.loaded, index)) not in self.world.checking:
            self.world.begin_one(worker)

    @when(lambda world: world.batches)
    @rule(
        index=INDEX,
        opens=st.booleans(),
        status=st.sampled_from([200, 200, 200, 400]),
        pauses=st.booleans(),
    )
    def answer(self, index, opens, **how):
        world = self.world
        worker = pick(world.batches, index)
        request = world.batches[worker][member := index % len(world.batches[worker])]
        world.answer(worker, member, opens and not request.session, **how)
        self.ids += [f"id-{request.id}"] * opens

    @when(lambda world: world.checking)
    @rule(index=INDEX, host_mb=st.sampled_from([100, 100, 190, 300]))
    def report(self, index, host_mb):
        self.world.obey(worker := pick(self.world.checking, index))
        self.world.done(worker, memory(host_mb))

    @when(lambda world: world.loaded or world.leaving)
    @rule(index=INDEX, is_disk_full=st.sampled_from([False, False, False, True]))
    def obey(self, index, is_disk_full):
        self.world.is_disk_full = is_disk_full
        self.world.obey(pick(self.world.loaded + self.world.leaving, index))

    @when(lambda world: world.open)
    @rule(index=INDEX)
    def abandon(self, index):
        self.world.abandon(pick(self.world.open, index))

    @when(lambda world: world.loaded)
    @rule(index=INDEX)
    def die(self, index):
        self.world.orders.pop(worker := pick(self.world.loaded, index), None)
        self.world.die(worker)
        self.world.reap(worker)

    @when(lambda world: world.leaving or world.loading)
    @rule()
    def replace_workers(self):
        for worker in self.world.leaving[:]:
            self.world.reap(worker)
        self.world.start()

    @rule(seconds=st.sampled_from([0.01, 0.3, 0.3, 0.6, 12]))
    def advance(self, seconds):
        self.world.advance(seconds)

    @invariant()
    def the_table_is_within_its_limit_and_true(self):
        world = self.world
        sessions = world.scheduler.sessions.open.values()
        assert len(sessions) <= 3
        for each in sessions:
            assert not each.is_saved or each.is_in_use or each.key in world.files
            assert each.worker in (None, *world.loaded, *world.leaving)

    def teardown(self):
        """With sound workers no call is left waiting, and at last nothing is left of a session."""
        if not hasattr(self, "world"):
            return
        world = self.world
        patient = [each for each in world.open if each.deadline_at > world.now + 20]
        for _ in range(len(world.open) * 3 + 3):
            self.work()
        if world.exit_status is None and world.state != "dead":
            assert not world.open.keys() & patient
            for _ in range(6):
                world.advance(5)
                self.work()
            assert not world.scheduler.sessions.open and not world.files
            assert not any(world.in_memory[worker] for worker in world.loaded)

    def work(self):
        world = self.world
        world.is_disk_full = False
        for worker in world.loaded + world.leaving:
            world.obey(worker)
            if worker in world.checking:
                world.done(worker)
            if worker in world.loaded and worker not in world.checking:
                world.begin_one(worker)
            while worker in world.batches:
                world.answer(worker, 0, False, pauses=False)
        self.replace_workers()
        world.advance(0.05)


TestSessions = Machine.TestCase
TestSessions.settings = settings(
    max_examples=EXAMPLES or 200, stateful_step_count=80, derandomize=not EXAMPLES, print_blob=True
)
