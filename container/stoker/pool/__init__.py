"""One model's workers: a pure scheduler, and the supervisor that does its I/O."""

from stoker.pool._pool import Pool, Sharing
from stoker.pool.io import Invocation, RootTemplate
from stoker.pool.policy import DRAINING, Health, HealthState, Placement, SessionCall, place_workers
