"""Noticing the files and folders that the handler makes, through Python's audit events."""

import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from stoker.system import Journal

_UNIQUE = {"tempfile.mkstemp": "file", "tempfile.mkdtemp": "folder"}
# The other events that make a file or folder, and which of their arguments names it.
_CREATIONS = {"open": 0, "os.mkdir": 0, "os.link": 1, "os.symlink": 1, "os.rename": 1}


class FileWatch:
    """Made in the template, and inherited by its workers: an audit hook cannot be taken off."""

    def __init__(self, journal: str | None) -> None:
        self.journal = Journal(journal or os.devnull)
        # What the template's load has made. Neither holds only what is still there.
        self.unique: dict[str, str] = {}
        self.made: set[str] = set()
        self._is_loading = True
        self.on_creation: Callable[[str], None] = lambda path: None  # In a worker.
        events = {*_UNIQUE, *_CREATIONS}

        def hear(event: str, arguments: tuple[Any, ...]) -> None:
            if event in events:  # Even id() is audited, so this must be quick.
                self._note(event, arguments)

        sys.addaudithook(hear)

    def begin_worker(self, journal: str) -> None:
        self.journal, self._is_loading = Journal(journal), False

    def _note(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not arguments[2] & os.O_CREAT:
            return
        with suppress(TypeError, OSError):  # It is a descriptor, or there is no working directory.
            path = os.path.abspath(os.fsdecode(arguments[_CREATIONS.get(event, 0)]))  # noqa: PTH100
            if event in _UNIQUE:
                # One that was put elsewhere on purpose may be a result that is meant to stay.
                is_temporary = path.rpartition("/")[0] == tempfile.tempdir
                self.journal.add(path, is_disposable=is_temporary)
            if not self._is_loading:
                self.on_creation(path)
            elif event in _UNIQUE:
                self.unique[path] = _UNIQUE[event]
            elif not self.journal.path.is_relative_to(path):
                self.made.add(path)
