"""The front's end of each process that it starts. Unlike the rest of ipc, it needs gevent."""
