"""Every decision of a pool. It takes events and a clock, gives actions, and does no I/O."""

from stoker.pool.policy import _actions as act
from stoker.pool.policy import _events as events
from stoker.pool.policy._health import DRAINING, Health, HealthState
from stoker.pool.policy._placement import Placement, place_workers
from stoker.pool.policy._scheduler import Scheduler
from stoker.pool.policy._sessions import SessionTerms
from stoker.pool.policy._state import FailedStarts, Inboxes, Request, SessionCall, Worker
