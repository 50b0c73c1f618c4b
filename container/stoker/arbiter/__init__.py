"""The first process, and all use of gunicorn's internals."""
