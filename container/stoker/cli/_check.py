"""`stoker check`."""

import json
import os
import sys
import time
from collections import Counter
from dataclasses import asdict
from typing import Any

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text

from stoker._logs import Event, printable
from stoker.cli._local_server import local_server
from stoker.cli._options import EXAMPLE_NAMES, model_source
from stoker.cli._samples import read_samples, sample_options
from stoker.common import StartError, variable_of
from stoker.tools.check import (
    TOLERANCE,
    Budget,
    Drill,
    Finding,
    OtherServer,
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

_DRILL_FLAGS = ("--workers=1", "--cleanup-peak-mb=0", "--max-sessions=1000000")
_STYLES = {
    Verdict.OK: "green",
    Verdict.SKIPPED: "dim",
    Verdict.WARNING: "yellow",
    Verdict.PROBLEM: "bold red",
}


@click.command()
@click.argument("model", required=False)
@click.option("--example", type=EXAMPLE_NAMES, help="Check a bundled example.")
@sample_options
@click.option(
    "--session-sample",
    type=click.Path(exists=True, dir_okay=False),
    help="A call to make in a session that a sample opens.",
)
@click.option("--against", metavar="URL", help="Compare the answers with this server's.")
@click.option(
    "--tolerance",
    type=click.FloatRange(0),
    default=TOLERANCE,
    show_default=True,
    help="How far a float may be from that server's, relative to its size.",
)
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
    help="How long to spend, loads aside. More finds a slower leak.",
)
@click.option("--strict", is_flag=True, help="Fail on a warning too.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
def check(
    model: str | None,
    example: str | None,
    session_sample: str | None,
    against: str | None,
    tolerance: float,
    mode: str,
    budget_s: int,
    strict: bool,
    as_json: bool,
    **sample_flags: Any,
) -> None:
    """Drill MODEL on a real server before you deploy it. Exits with 1 on a problem.

    The samples are sent some hundreds of times. STOKER_* variables reach the server.
    """
    source = model_source(model, example)
    try:
        terms = Terms.of(mode, os.environ)
    except StartError as error:
        raise click.UsageError(str(error)) from None
    samples = read_samples(**sample_flags)
    other = OtherServer(against, terms.settings.deadline_s, tolerance) if against else None
    if other and not other.is_listening():
        raise click.UsageError(f"Nothing is listening at {against}. Start the old server there.")
    in_session = None
    if session_sample:
        (in_session,) = read_samples((session_sample,), None, sample_flags["accept"], None)
    record = _measure(source, samples, in_session, terms, Budget(budget_s), other)
    if in_session and record.calls and not (record.opens_sessions or record.calls[-1].error):
        raise click.UsageError(
            "--session-sample was given, but no sample opened a session. Add a --sample that "
            "opens one."
        )
    findings = judge(record, terms)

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


def _measure(
    source: str,
    samples: list[Sample],
    in_session: Sample | None,
    terms: Terms,
    budget: Budget,
    other: OtherServer | None,
) -> Record:
    def drill(*flags: str) -> Record:
        return _drill([*flags, "--", source], samples, in_session, terms, budget, other)

    _announce("Starting the server")
    record = drill()
    if may_be_the_forks_fault(record):
        _announce("The first call failed. Starting again with preload=off")
        unforked = drill("--preload=off")
        if clears_the_handler(unforked, terms):
            unforked.call_in_a_fork, record = record.calls[0], unforked
    if record.was_deferred and record.calls and not record.calls[0].error:
        _announce("Comparing its deferred load with an ordinary one")
        compare_loads(source, samples[0], terms.settings, record)
    if (growth := find_growth(record)) and growth.is_leak:
        _announce("Looking for what holds the leak")
        trace_leak(source, samples[0], terms.settings, budget, record)
    return record


def _drill(
    arguments: list[str],
    samples: list[Sample],
    in_session: Sample | None,
    terms: Terms,
    budget: Budget,
    other: OtherServer | None,
) -> Record:
    record = Record()

    def keep(event: Event) -> None:
        if is_evidence(event):
            record.events.append(event)

    started_at = time.monotonic()
    try:
        with local_server([*_DRILL_FLAGS, *arguments], terms.environ, keep) as server:
            record.load_s = time.monotonic() - started_at
            budget.restart()
            drill = Drill(server.url, samples, terms.settings, budget, record)
            drill.run(_announce, other, in_session)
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
    console.print("For speed, `stoker tune` finds the best workers, batch size and threads.")
