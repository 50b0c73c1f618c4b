"""The two ways in which a transform job fails, and their wording."""


class JobFailed(Exception):
    """No file can go on."""


class FileFailed(Exception):
    """One file gets no output. The others go on."""

    def __init__(self, reason: str, records: range = range(0)) -> None:
        super().__init__(reason)
        self.records = records  # Counted from 1. With --split-type Line, these are lines.

    def describe(self, name: str) -> str:
        if len(self.records) > 1:
            return f"{name}, records {self.records[0]} to {self.records[-1]}: {self}"
        return f"{name}, record {self.records[0]}: {self}" if self.records else f"{name}: {self}"


def record_failed(number: int, reason: str) -> FileFailed:
    return FileFailed(reason, range(number, number + 1))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
