"""The pre-flight drill of `stoker check`: measuring a model on a real server, and judging it."""
