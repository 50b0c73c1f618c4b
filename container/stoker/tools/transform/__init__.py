"""Batch transform on this machine: what the host does to a container during a job."""
