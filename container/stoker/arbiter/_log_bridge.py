"""Puts the records of gunicorn, Flask and Python's warnings into our log."""

import logging
import re

from stoker._logs import Log
from stoker.common import Level, LogEvent


class LogBridge(logging.Handler):
    def __init__(self, log: Log) -> None:
        super().__init__(logging.WARNING)
        self._log = log

    def install(self) -> None:
        logging.captureWarnings(True)
        for name in ("", "gunicorn.error"):
            logging.getLogger(name).handlers = [self]

    def emit(self, record: logging.LogRecord) -> None:
        message = self.format(record)
        if record.name == "gunicorn.error":  # What gunicorn calls a worker is our front.
            message = re.sub(r"(?i)^worker\b", "Front", message)
        level: Level = "error" if record.levelno >= logging.ERROR else "warning"
        self._log.emit(LogEvent.SERVER_LOG, level, message=message, logger=record.name)
