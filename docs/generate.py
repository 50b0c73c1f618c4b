"""Writes the tables that come from declarations in the code. Run it with `make docs`."""

import re
from pathlib import Path

from stoker.common._log_events import LogEvent
from stoker.common._settings import DECLARATIONS, ModelSettings, ServerSettings, describe_default


def code(names):
    return ", ".join(f"`{name}`" for name in names)


def settings(kind):
    yield "Setting", "Default", "Values", "Meaning", "Also read"
    for name in kind.__annotations__:
        each = DECLARATIONS[name]
        default = describe_default(name)
        yield code([name]), default, each.kind.description, each.help, code(each.inherits)


def log_events():
    yield "Event", "Level", "Meaning", "Fields"
    for event in LogEvent:
        yield code([event]), ", ".join(event.levels), event.meaning, code(event.fields)


TABLES = {
    "model settings": lambda: settings(ModelSettings),
    "server settings": lambda: settings(ServerSettings),
    "log events": log_events,
}


def refreshed(page):
    """The page's text, with each table that follows a mark written afresh."""

    def table(match):
        heads, *rows = TABLES[match[2]]()
        lines = (f"| {' | '.join(row)} |\n" for row in (heads, ["---"] * len(heads), *rows))
        return match[1] + "".join(lines)

    return re.sub(r"(<!-- `make docs` writes the (.*)\. -->\n\n)(\|.*\n)*", table, page.read_text())


if __name__ == "__main__":
    for path in Path(__file__).parent.glob("*.md"):
        path.write_text(refreshed(path))
