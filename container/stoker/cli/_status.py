"""`stoker status`."""

import json
import sys
from collections.abc import Sequence
from typing import Any

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text

from stoker._logs import printable
from stoker.cli._aws import account_options, connect
from stoker.cli._options import api_key_option, url_option
from stoker.common import MB
from stoker.tools import Client
from stoker_aws import WINDOW_MINUTES, report_on_endpoint

_COLOURS = {"serving": "green", "recovering": "yellow", "starting": "yellow"}
_EVENTS_SHOWN = 8
_STAGES = {
    "torch": "each new worker imports the handler and loads the model",
    "imports": "each new worker loads the model",
    "weights": "each new worker runs model_fn",
    "model": "a new worker starts with the model loaded",
}


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print /status as it is.")
@url_option
@api_key_option
@click.option("--endpoint", metavar="NAME", help="Show a SageMaker endpoint instead.")
@account_options
def status(
    as_json: bool,
    url: str,
    api_key: str | None,
    endpoint: str | None,
    region: str | None,
    profile: str | None,
) -> None:
    """Show a server's health, workers and GPUs. Exits with 1 if /ping would fail.

    For an endpoint: its state, instances, alarms and metrics. Exits with 1 unless it is in
    service and no alarm is on.
    """
    if endpoint:
        with connect(region, profile) as account:
            report = report_on_endpoint(account, endpoint)
        states = {each["state"] for each in [report, *report["components"]]}
        is_alarmed = any(each["state"] == "ALARM" for each in report["alarms"] or ())
        is_well = states <= {"InService", "Updating", "SystemUpdating"} and not is_alarmed
    else:
        report = Client(url, api_key).status()
        is_well = report["state"] in ("serving", "recovering")
    if as_json:
        click.echo(json.dumps(report, indent=2))
    else:
        show = _show_endpoint if endpoint else _show
        show(report, Console(highlight=False, width=None if sys.stdout.isatty() else 120))
    sys.exit(0 if is_well else 1)


def _show_endpoint(report: dict[str, Any], console: Console) -> None:
    style = f"bold {'green' if report['state'] == 'InService' else 'yellow'}"
    console.print(Text.assemble((report["state"], style), "  ", printable(report["reason"] or "")))
    _table(console, "Instances", report["variants"], ["name", "type", "instances", "wanted"])
    columns = ["name", "state", "copies", "wanted", "reason"]
    _table(console, "Components", report["components"], columns)
    _table(console, "Alarms", report["alarms"] or (), ["name", "state", "meaning"])
    metrics = [each | {"value": _with_unit(each)} for each in report["metrics"] or ()]
    _table(console, f"The last {WINDOW_MINUTES} minutes", metrics, ["name", "statistic", "value"])
    for part in ("alarms", "metrics"):
        if not report[part]:
            why = "may not be read" if report[part] is None else "were not found"
            console.print(f"\nIts {part} {why}.")


def _with_unit(metric: dict[str, Any]) -> str:
    name, value = metric["name"], metric["value"]
    if name.endswith("_time"):
        return f"{value:,.1f} ms"
    return f"{value / MB:,.1f} MB" if name.startswith(("growth", "gpu")) else f"{value:,.0f}"


def _show(report: dict[str, Any], console: Console) -> None:
    state, template, queue = report["state"], report["template"], report["queue"]
    style = f"bold {_COLOURS.get(state, 'red')}"
    console.print(Text.assemble((state, style), "  ", printable(report["reason"])))
    why = f" ({template['reason']})" if template["reason"] else ""
    stage = template["stage"]
    meaning = f"{stage}, so {_STAGES[stage]}" if stage in _STAGES else stage or "loading"
    console.print(Text(printable(f"Pre-fork stage: {meaning}{why}")))
    console.print(f"Queue: {queue['length']} of {queue['max_length']}, {queue['size_mb']} MB")
    if any((sessions := report.get("sessions", {})).values()):
        text = "Sessions: {open} open, {in_memory} in memory, {on_disk} on disk, {lost} lost"
        console.print(Text(printable(text.format_map(sessions))))

    workers = [worker | (worker["memory"] or {}) for worker in report["workers"]]
    columns = ["id", "pid", "state", "device", "requests", "host_mb", "host_growth_mb"]
    if (models := report.get("models")) is not None:
        columns.insert(0, "model")
        _table(console, "Models", models, ["name", "state", "dialect", "stage", "idle_s", "url"])
        if not models:
            console.print("No model is loaded.")
    if any(worker["gpus"] for worker in workers):
        columns += ["cuda_live_mb", "cuda_reserved_mb", "gpu_growth_mb"]
    _table(console, "Workers", workers, columns)
    standbys = [each | {"gpus": " ".join(each["gpus"])} for each in report.get("standbys", ())]
    _table(console, "Standbys", standbys, ["id", "pid", "state", "gpus"])
    columns = ["uuid", "name", "used_mb", "total_mb", "utilization_percent", "lost"]
    _table(console, "GPUs", report["gpus"], columns)
    events = [
        event | {"time": event["time"][11:19], "detail": event.get("message", event.get("stage"))}
        for event in report["events"][-_EVENTS_SHOWN:]
    ]
    _table(console, "Recent events (UTC)", events, ["time", "event", "worker", "detail"])


def _table(console: Console, title: str, rows: Sequence[dict[str, Any]], keys: list[str]) -> None:
    if not rows:
        return
    headings = (key.replace("_mb", " MB").replace("_percent", " %") for key in keys)
    table = Table(*(heading.replace("_", " ") for heading in headings), box=None)
    for row in rows:
        cells = (row.get(key) for key in keys)
        table.add_row(*(Text("" if cell is None else printable(str(cell))) for cell in cells))
    console.print(f"\n[bold]{title}")
    console.print(table)
