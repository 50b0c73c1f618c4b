"""Writes the parts of the reference that come from the code. Run it with `make docs`."""

import re
from pathlib import Path

import click

from stoker.cli._main import main
from stoker.cli._torchserve import parser
from stoker.common._log_events import LogEvent
from stoker.common._settings import DECLARATIONS, ModelSettings, ServerSettings, describe_default
from stoker.metrics import _tally
from stoker.metrics._prometheus import name_of

_SHARED_OPTIONS = {"region", "profile"}  # The page names them once.
_ONLY_FOR_PROMETHEUS = (
    _tally.ACTIVE_REQUESTS,
    _tally.MODEL_LATENCY,
    _tally.WORKER_MEMORY,
    _tally.WORKER_GPU_MEMORY,
)


def code(names):
    return ", ".join(f"`{name}`" for name in names)


def table(heads, rows):
    return [f"| {' | '.join(row)} |" for row in (heads, ["---"] * len(heads), *rows)]


def settings(kind):
    def row(name):
        each = DECLARATIONS[name]
        also = f" Also read from {code(each.inherits)}." if each.inherits else ""
        return code([name]), describe_default(name), each.kind.description, each.help + also

    return table(("Setting", "Default", "Values", "Meaning"), map(row, kind.__annotations__))


def log_events():
    rows = ((code([e]), ", ".join(e.levels), e.meaning, code(e.fields)) for e in LogEvent)
    return table(("Event", "Level", "Meaning", "Fields"), rows)


def metrics():
    def row(metric):
        label = f"{{{metric.label}}}" if metric.label else ""
        in_cloudwatch = [] if metric in _ONLY_FOR_PROMETHEUS else [metric.name]
        return code([name_of(metric) + label]), code(in_cloudwatch), metric.help

    every = (each for each in vars(_tally).values() if isinstance(each, _tally.Metric))
    return table(("Prometheus", "CloudWatch", "Meaning"), map(row, every))


def describe(option):
    meaning = re.sub(r"\[default: ([^]]*)\]$", r"The default is \1.", option.help or "")
    if option.show_default and not callable(option.default):
        meaning += f" The default is {option.default}."
    choices = "|".join(getattr(option.type, "choices", ()))
    value = "" if option.is_flag else choices or option.metavar or ""
    return f"- `{', '.join(option.opts)} {value}".strip() + f"`: {meaning.strip()}"


def commands():
    context, seen = click.Context(main), set()
    for name in main.list_commands(context):
        command = main.get_command(context, name)
        usage = command.collect_usage_pieces(context)[1:] * (name != "torchserve")
        summary = command.get_short_help_str(limit=200)
        yield from (f"## stoker {name}", "", f"`{' '.join([name, *usage])}`: {summary}", "")
        options = [each for each in command.params if isinstance(each, click.Option)]
        flags = [each.opts[-1] for each in options if each.name in DECLARATIONS]
        options = [each for each in options if each.name not in {*DECLARATIONS, *_SHARED_OPTIONS}]
        own = [describe(each) for each in options if describe(each) not in seen]
        shared = [each.opts[-1] for each in options if describe(each) in seen]
        seen.update(own)
        if name == "torchserve":
            flags = sorted(set(re.findall(r"--[\w-]+", parser().format_help())))
            yield from (f"It takes TorchServe's flags: {code(flags)}.", "")
        elif len(flags) > 5:
            own.append("- The [settings](settings.md), as flags.")
        elif flags:
            own.append(f"- {code(flags)}: See the [settings](settings.md).")
        own += [f"- {code(shared)}: As above."] if shared else []
        yield from [*own, ""] if own else []


PARTS = {
    "model settings": lambda: settings(ModelSettings),
    "server settings": lambda: settings(ServerSettings),
    "log events": log_events,
    "metrics": metrics,
    "commands": commands,
}
PAGES = sorted(Path(__file__).with_name("reference").glob("*.md"))


def refreshed(page):
    """The page's text, with what stands between each pair of marks written afresh."""

    def part(match):
        return match[1] + "\n".join(PARTS[match[2]]()).strip() + "\n\n<!-- end -->"

    marks = r"(<!-- `make docs` writes the ([\w ]+)\. -->\n\n).*?<!-- end -->"
    return re.sub(marks, part, page.read_text(), flags=re.DOTALL)


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(refreshed(path))
