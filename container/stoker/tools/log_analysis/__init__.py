"""Reading a server's log afterwards: its events, and what they add up to."""
