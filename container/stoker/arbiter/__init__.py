"""The first process, and all use of gunicorn's internals."""

from stoker.arbiter._arbiter import open_port, run_arbiter
from stoker.arbiter._startup_responder import startup_responder
