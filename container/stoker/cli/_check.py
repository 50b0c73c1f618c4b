"""`stoker check`."""

import json
import os
import sys
import time
from collections import Counter
from dataclasses import asdict
from typing import BinaryIO

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text

from stoker._logs import Event, printable
from stoker.cli._local_server import local_server
from stoker.cli._options import EXAMPLE_NAMES, model_source
from stoker.common import StartError, variable_of
from stoker.tools.check import (
    Drill,
    Finding,
    Record,
    Sample,
    Terms,
    Verdict,
    clears_the_handler,
    compare_loads,
    find_growth,
    is_evidence,
    judge,
    may_be_the_forks_fault,
    recommended_settings,
    trace_leak,
)
from stoker_aws import LIMITS, REALTIME
from stoker_handler._media_types import type_of_file
from stoker_handler._protocol import CUSTOM_ATTRIBUTES

_DRILL_FLAGS = ("--workers=1", "--cleanup-peak-mb=0")
_STYLES = {
    Verdict.OK: "green",
    Verdict.SKIPPED: "dim",
    Verdict.WARNING: "yellow",
    Verdict.PROBLEM: "bold red",
}


def _header_value(context: click.Context, option: click.Parameter, text: str | None) -> str | None:
    if text and not (text.isascii() and text.isprintable()):
        raise click.BadParameter("a header takes printable ASCII only")
    return text


@click.command()
@click.argument("model", required=False)
@click.option("--example", type=EXAMPLE_NAMES, help="Check a bundled example.")
@click.option(
    "--sample",
    "file",
    type=click.File("rb"),
    required=True,
    help="A request's body, as large as the largest that you expect.",
)
@click.option("--content-type", callback=_header_value, help="By default, from the suffix.")
@click.option("--accept", callback=_header_value, help="The type of reply to ask for.")
@click.option("--custom-attributes", callback=_header_value, help="Passed to the handler.")
@click.option(
    "--mode",
    type=click.Choice(list(LIMITS)),
    default=REALTIME,
    show_default=True,
    help="The kind of endpoint whose limits apply.",
)
@click.option(
    "--budget-s",
    type=click.IntRange(1),
    default=60,
    show_default=True,
    help="Roughly how long to spend on calls. More finds a slower leak.",
)
@click.option("--strict", is_flag=True, help="Fail on a warning too.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
def check(
    model: str | None,
    example: str | None,
    file: BinaryIO,
    content_type: str | None,
    accept: str | None,
    custom_attributes: str | None,
    mode: str,
    budget_s: int,
    strict: bool,
    as_json: bool,
) -> None:
    """Drill MODEL on a real server before you deploy it. Exits with 1 on a problem.

    The sample is sent up to about 220 times. STOKER_* variables reach the server.
    """
    source = model_source(model, example)
    try:
        terms = Terms.of(mode, os.environ)
    except StartError as error:
        raise click.UsageError(str(error)) from None
    headers = {
        "Content-Type": content_type or type_of_file(str(file.name)),
        "Accept": accept or "*/*",
        **({CUSTOM_ATTRIBUTES: custom_attributes} if custom_attributes else {}),
    }
    findings = judge(_measure(source, Sample(file.read(), headers), terms, budget_s), terms)

    counts = Counter(finding.verdict for _, finding in findings)
    has_passed = not (counts[Verdict.PROBLEM] or (strict and counts[Verdict.WARNING]))
    settings = {variable_of(name): str(v) for name, v in recommended_settings(findings).items()}
    if as_json:
        rows = [{"topic": topic, **asdict(finding)} for topic, finding in findings]
        report = {"passed": has_passed, "mode": mode, "findings": rows, "settings": settings}
        click.echo(json.dumps(report, indent=2))
    else:
        tally = f"Problems: {counts[Verdict.PROBLEM]}. Warnings: {counts[Verdict.WARNING]}."
        _show(findings, f"{'Passed' if has_passed else 'Failed'}. {tally}", settings)
    sys.exit(0 if has_passed else 1)


def _measure(source: str, sample: Sample, terms: Terms, budget_s: float) -> Record:
    _announce("Starting the server")
    record = _drill(source, sample, terms, budget_s)
    if may_be_the_forks_fault(record):
        _announce("The first call failed. Starting again with preload=off")
        unforked = _drill(source, sample, terms, budget_s, "--preload=off")
        if clears_the_handler(unforked, terms):
            unforked.call_in_a_fork, record = record.calls[0], unforked
    if record.was_deferred and record.calls and not record.calls[0].error:
        _announce("Comparing its deferred load with an ordinary one")
        compare_loads(source, sample, terms.settings, record)
    if (growth := find_growth(record)) and growth.is_leak:
        _announce("Looking for what holds the leak")
        trace_leak(source, sample, terms.settings, budget_s, record)
    return record


def _drill(source: str, sample: Sample, terms: Terms, budget_s: float, *flags: str) -> Record:
    record = Record()

    def keep(event: Event) -> None:
        if is_evidence(event):
            record.events.append(event)

    started_at = time.monotonic()
    try:
        with local_server([*_DRILL_FLAGS, *flags, "--", source], terms.environ, keep) as server:
            record.load_s = time.monotonic() - started_at
            Drill(server.url, sample, terms.settings, budget_s, record).run(_announce)
    except click.ClickException as error:
        record.start_failure = error.message
    return record


def _announce(step: str) -> None:
    click.echo(f"{step}...", err=True)


def _show(findings: list[tuple[str, Finding]], outcome: str, settings: dict[str, str]) -> None:
    table = Table(box=None, pad_edge=False)
    table.add_column("Topic", no_wrap=True)
    table.add_column("Verdict", no_wrap=True)
    table.add_column("Finding", overflow="fold")
    for topic, finding in findings:
        text = Text(printable(finding.summary))
        if finding.remedy:
            text.append(f"\nRemedy: {finding.remedy}", "cyan")
        table.add_row(topic, Text(finding.verdict, _STYLES[finding.verdict]), text)
    console = Console(highlight=False, width=None if sys.stdout.isatty() else 100)
    console.print(table)
    console.print(f"\n[bold]{outcome}")
    console.print("Recommended settings:" + ("" if settings else " no change."))
    for variable, value in settings.items():
        console.print(f"  {variable}={value}")
