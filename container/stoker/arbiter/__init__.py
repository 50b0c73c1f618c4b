"""The first process, and all use of gunicorn's internals."""

from stoker.arbiter._arbiter import bind, open_port, run_arbiter, url_of
from stoker.arbiter._startup_responder import startup_responder
