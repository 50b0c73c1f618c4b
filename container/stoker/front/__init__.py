"""The front process, which answers callers. It imports neither torch nor user code."""

from stoker.front._front import STOP_SIGNALS, Front, Service
