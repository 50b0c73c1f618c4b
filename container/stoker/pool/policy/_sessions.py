"""Which sessions are open, where each one is, and when it is saved, dropped or lost. No I/O.

A call runs only on the worker that has its session in memory, or on any once it is saved. Whatever
leaves that in doubt loses the session, so that no call ever runs with a stale one.
"""

import re
from collections import deque
from collections.abc import Callable
from itertools import count
from math import ceil, inf
from typing import NamedTuple

from stoker.common import Failure, LogEvent, ModelSettings, SessionsStatus, to_mb
from stoker.ipc import wire
from stoker.pool.policy import _actions as act
from stoker.pool.policy._state import Request, Session, SessionCall, Worker, WorkerState
from stoker_handler._for_server import UNKNOWN_SESSION

# A session is saved once it has been idle for a moment, or for longer if saving it is slow.
_MOMENT_S, _IDLE_PER_SAVE = 0.25, 10
_RETRY_S = 1.0
_MOST_REMEMBERED = 10_000
_OUR_ID = re.compile(r"(ts-seq-)?(s[0-9a-f]{8}-)[0-9a-f]{32}")
_FROM_ELSEWHERE = "the model has been loaded again since, or this is another model or instance"
_UNANSWERED = "one of its calls began and was not answered, so it may be half changed"


class SessionTerms(NamedTuple):
    prefix: str = "s00000000-"  # Of every id that this pool makes, and of no other pool's.
    most_bytes: float = inf


class Sessions:
    def __init__(
        self,
        settings: ModelSettings,
        terms: SessionTerms,
        clock: Callable[[], float],
        actions: list[act.Action],
    ) -> None:
        self._settings, self._terms, self._clock, self._actions = settings, terms, clock, actions
        self.queue: deque[Request] = deque()  # The pool's, since an end fails the calls in it.
        self.open: dict[str, Session] = {}  # Longest idle first.
        self.unsaved: dict[Session, None] = {}  # Those that are to be saved.
        self._by_key: dict[str, Session] = {}
        self._ended: dict[str, Failure] = {}  # What a call of one is told.
        self._without_room: set[Session] = set()
        self._keys = count()
        self._has_had_any = False
        self._lost = 0
        self._sizes_bytes: dict[Session, int] = {}  # Its room stays its own while it changes.
        self.no_room = ""  # Why none can be opened.
        self._review_room()

    def status(self) -> SessionsStatus:
        sessions = self.open.values()
        saved = [self._sizes_bytes[each] for each in sessions if each.is_saved]
        in_memory = sum(each.worker is not None for each in sessions)
        return SessionsStatus(len(sessions), in_memory, len(saved), self._lost, to_mb(sum(saved)))

    # Calls.

    def admit(self, request: Request, call: SessionCall) -> Failure | None:
        if session := self.open.get(call.id):
            if session.is_sequence != call.is_sequence:
                return _not_found()
            request.session = session
            return None
        ours = _OUR_ID.fullmatch(call.id)
        if call.id in self._ended and not call.opens:
            return self._ended[call.id]
        if call.opens or (call.opens_if_unknown and not ours):
            if self.no_room:
                return Failure("too_many_sessions", self.no_room)
            request.session = self._add(call.id, f"sequence-{next(self._keys)}", is_sequence=True)
            request.session_call = call._replace(opens=True)
            return None
        if ours and ours[2] != self._terms.prefix:
            return _loss(_FROM_ELSEWHERE)
        # The handler may keep sessions of its own. If it asks for ours, its worker refuses.
        return _not_found() if call.is_sequence or ours or self._has_had_any else None

    def may_go_to(self, session: Session, worker: Worker) -> bool:
        if session.is_in_use:
            return False
        if not (holder := session.worker) or holder is worker:
            return True
        has_room = holder.state is WorkerState.IDLE or (
            holder.state is WorkerState.BUSY
            and len(holder.requests) < (holder.concurrency or 0)
            and not (holder.fault or holder.needs_rest)
        )
        return session.is_saved and not has_room

    def sent(self, request: Request, session: Session, worker: Worker) -> None:
        session.call = request
        is_restart = session.has_begun and request.session_call and request.session_call.opens
        if is_restart:
            session.has_begun = session.has_data = session.is_saved = False
            self._actions.append(act.RemoveSessionFile(session.key))
            del self._by_key[session.key]
            self._drop(session)
            session.key, session.is_saving = f"sequence-{next(self._keys)}", False
            self._by_key[session.key] = session
        elif session.worker is not worker:
            self._drop(session)

    def taken_back(self, request: Request) -> None:
        if not request.is_awaited:
            self.unanswered(request, has_begun=False)
        elif not self._sessions_of(request):
            self._admit_again(request)

    def used(self, worker: Worker, request: Request, news: wire.SessionsUsed) -> Failure | None:
        """A failure is for the request, which has opened a session that there is no room for."""
        if news.has_read and (named := request.session):
            named.has_data, named.is_saved = True, False
        if (new := news.opened) and not request.opened_session:
            if self.no_room or not request.is_awaited:
                self._actions.append(act.Tell(worker, wire.DropSession(new.key)))
                return Failure("too_many_sessions", self.no_room)
            session = request.opened_session = self._add(new.id, new.key, is_sequence=False)
            session.call, session.has_data = request, True
            self._hold(session, worker)
        for session in filter(None, map(self._by_key.get, news.closed_keys)):
            session.is_closing = True
        return None

    def left(self, worker: Worker, request: Request, status: int | None) -> None:
        """The worker is done with the request. `status` is what its caller gets, if it has one."""
        if status:
            self._answered(worker, request, status)
        else:
            self.unanswered(request, has_begun=request.started_at is not None)
        for session in request.session, request.opened_session:
            if session and session.key not in self._by_key:  # The call may have brought it back.
                self._actions.append(act.Tell(worker, wire.DropSession(session.key)))

    def _answered(self, worker: Worker, request: Request, status: int) -> None:
        call = request.session_call
        for session in self._sessions_of(request):
            is_opening = session is request.opened_session or bool(call and call.opens)
            if session.is_closing or (call and call.closes) or (is_opening and status >= 400):
                self._end(session, None)
                continue
            session.has_begun, session.call, session.save_error = True, None, None
            session.used_at = self._clock()
            self.open[session.id] = self.open.pop(session.id)
            if session.worker or not session.is_saved:
                self._hold(session, worker)
            if session.has_data and not session.is_saved:
                session.save_at = session.used_at + max(_MOMENT_S, _IDLE_PER_SAVE * session.save_s)
                self.unsaved[session] = None

    def unanswered(self, request: Request, *, has_begun: bool) -> None:
        sessions, call = self._sessions_of(request), request.session_call
        if has_begun:
            self._lose(sessions, _UNANSWERED)
        elif call and call.opens:  # The calls behind it would find nothing, or what it replaces.
            for session in sessions:
                self._end(session, None)

    def close(self, session_id: str, loss: str | None) -> None:
        if not (session := self.open.get(session_id)):
            return
        if loss:
            self._lose([session], loss)
        elif session.is_in_use:
            session.is_closing = True
        else:
            self._end(session, None)

    def lose_all(self) -> None:
        self._lose(list(self.open.values()), "its model was stopped")

    # Saving.

    @property
    def next_expiry_at(self) -> float:
        return (
            next((each.used_at for each in self.open.values()), inf) + self._settings.session_idle_s
        )

    def keep_time(self, now: float) -> None:
        for session in list(self.unsaved):
            if now >= session.save_at:
                session.save_error = None
                self._save(session)
        expired = []
        for session in self.open.values():
            if now < session.used_at + self._settings.session_idle_s:
                break
            expired.append(session)
        awaited = {each.session for each in self.queue} if expired else set()
        for session in expired:
            if not (session.is_in_use or session in awaited):
                self._end(session, _not_found())

    def saved(self, worker: Worker, news: wire.SessionSaved) -> None:
        if not (session := self._by_key.get(news.key)):
            self._actions.append(act.RemoveSessionFile(news.key))
            return
        was_leaving, session.is_leaving_memory = session.is_leaving_memory, False
        session.is_saving, session.save_s, session.save_error = False, news.save_s, news.error
        if news.is_too_soon and worker.state is not WorkerState.EXITING:
            session.save_at, self.unsaved[session] = self._clock() + _RETRY_S, None
        elif news.error:
            fields = {"worker": worker.id, "message": news.error}
            self._actions.append(act.Note(LogEvent.SESSION_NOT_SAVED, fields))
            if worker.state is WorkerState.EXITING:
                self._lose_with_worker([session])
            elif news.is_disk_full:
                self._without_room.add(session)
        else:
            self._sizes_bytes[session] = news.size_bytes
            self._without_room.discard(session)
            session.is_saved = True
            if was_leaving or worker.state is WorkerState.EXITING:
                self._release(session)
        self._review_room()

    def free_memory(self, worker: Worker) -> bool:
        """Take out the half that has been idle longest. False if none can go."""
        sessions = [s for s in worker.sessions if s.can_be_saved and not s.is_leaving_memory]
        for session in sessions[: ceil(len(sessions) / 2)]:
            if session.is_saved:
                self._drop(session)
            elif not session.is_saving:
                session.is_leaving_memory = True
                self._save(session)
        return bool(sessions)

    def save_all(self, worker: Worker) -> None:
        for session in list(worker.sessions):
            session.save_error = None  # It may work this time.
            self._save(session)

    def worker_leaves(self, worker: Worker, *, has_gone: bool) -> None:
        for session in [each for each in worker.sessions if each.is_saved]:
            self._release(session)
        self._lose_with_worker([s for s in worker.sessions if has_gone or not s.is_saving])

    def _save(self, session: Session) -> None:
        if session.worker and session.can_be_saved and not (session.is_saved or session.is_saving):
            session.is_saving = True
            self.unsaved.pop(session, None)
            others_bytes = sum(self._sizes_bytes.values()) - self._sizes_bytes.get(session, 0)
            room_bytes = min(self._terms.most_bytes - others_bytes, 2**62)
            order = wire.SaveSession(session.key, int(room_bytes), session.is_leaving_memory)
            self._actions.append(act.Tell(session.worker, order))
        elif session.is_saved:
            self.unsaved.pop(session, None)

    # The table.

    def _sessions_of(self, request: Request) -> list[Session]:
        both = request.session, request.opened_session
        return [each for each in both if each and each.key in self._by_key]

    def _add(self, session_id: str, key: str, *, is_sequence: bool) -> Session:
        session = Session(session_id, key, is_sequence, self._clock())
        self.open[session_id] = self._by_key[key] = session
        self._ended.pop(session_id, None)
        self._has_had_any = True
        self._review_room()
        return session

    def _hold(self, session: Session, worker: Worker) -> None:
        self._release(session)
        session.worker, worker.sessions[session] = worker, None

    def _release(self, session: Session) -> None:
        if session.worker:
            del session.worker.sessions[session]
        session.worker = None

    def _drop(self, session: Session) -> None:
        if session.worker and session.worker.state is not WorkerState.EXITING:
            self._actions.append(act.Tell(session.worker, wire.DropSession(session.key)))
        self._release(session)

    def _lose_with_worker(self, sessions: list[Session]) -> None:
        by_cause: dict[str, list[Session]] = {}
        for session in sessions:
            cause = "its worker ended before its last changes were saved"
            if session.save_error:
                cause = f"its worker ended, and it could not be saved. {session.save_error}"
            elif not session.has_data:
                cause = "its worker ended, and the handler did not keep it in context.session"
            by_cause.setdefault(cause.removesuffix("."), []).append(session)
        for cause, lost in by_cause.items():
            self._lose(lost, cause)

    def _lose(self, sessions: list[Session], cause: str) -> None:
        if sessions:
            self._lost += len(sessions)
            fields = {"count": len(sessions), "message": f"A session is lost: {cause}."}
            self._actions.append(act.Note(LogEvent.SESSIONS_LOST, fields))
        for session in sessions:
            self._end(session, _loss(cause))

    def _end(self, session: Session, failure: Failure | None) -> None:
        """Later calls get the failure. With none, the caller may use a sequence's id again."""
        self._drop(session)
        self._sizes_bytes.pop(session, None)
        self._without_room.discard(session)
        del self.open[session.id], self._by_key[session.key]
        self.unsaved.pop(session, None)
        self._actions.append(act.RemoveSessionFile(session.key))
        if failure and (failure.code == "session_lost" or session.is_sequence):
            self._ended[session.id] = failure
            if len(self._ended) > _MOST_REMEMBERED:
                del self._ended[next(iter(self._ended))]
        self._review_room()
        for request in [each for each in self.queue if each.session is session]:
            self._admit_again(request)

    def _admit_again(self, request: Request) -> None:
        """For a call in the queue whose session has ended. It may be one that opens it anew."""
        assert request.session_call
        request.session = None
        if failure := self.admit(request, request.session_call):
            self.queue.remove(request)
            request.is_awaited = False
            self._actions.append(act.Fail(request, failure))

    def _review_room(self) -> None:
        """One that has yet to be saved is given as much room as the largest has needed."""
        most, sizes = self._settings.max_sessions, self._sizes_bytes.values()
        wanted_bytes = sum(sizes) + (len(self.open) - len(sizes) + 1) * max(sizes, default=0)
        self.no_room = ""
        if len(self.open) >= most:
            self.no_room = f"{most} sessions are open, which is max_sessions. Close one, or wait."
        elif self._without_room:
            self.no_room = (
                "An open session does not fit on the disk. Raise max_sessions_mb, or wait."
            )
        elif wanted_bytes > self._terms.most_bytes:
            self.no_room = (
                "The disk has no room for another session. Raise max_sessions_mb, or wait."
            )


def _not_found() -> Failure:
    return Failure("session_not_found", UNKNOWN_SESSION)


def _loss(cause: str) -> Failure:
    return Failure("session_lost", f"The session is lost: {cause}. Open a new one.")
