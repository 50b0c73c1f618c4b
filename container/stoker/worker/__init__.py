"""A worker process, which runs the handler."""
