"""Every decision of a pool. It takes events and a clock, gives actions, and does no I/O."""
