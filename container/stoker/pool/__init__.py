"""One model's workers: a pure scheduler, and the supervisor that does its I/O."""

from stoker.pool._pool import Pool
from stoker.pool.io import Invocation, Part
from stoker.pool.policy import Request
