"""The front process, which answers callers. It imports neither torch nor user code."""
