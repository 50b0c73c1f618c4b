"""A soak's figures, as Markdown. No I/O."""

from collections import Counter

from tests.soak import checker


def fault_counts(record):
    carried = [call for call in record.calls if call.kind != "plain"]
    return Counter(each.kind for each in (*carried, *record.faults))


def describe(record, violations):
    calls, faults = record.calls, fault_counts(record)
    batched = {tag for job in record.jobs if len(job.tags) > 1 for tag in job.tags}
    causes = Counter(cause or "nothing" for cause in checker.causes(record).values())
    seconds = max(call.ended_at for call in calls) - min(call.sent_at for call in calls)
    summary = (
        f"{seconds:,.0f} s: {len(calls):,} requests "
        f"({sum(call.outcome == 'ok' for call in calls):,} succeeded, "
        f"{sum(call.is_stream for call in calls):,} streams, {len(batched):,} in batches), "
        f"{faults.total():,} faults, {len(record.pings):,} pings "
        f"({sum(ping.status == 503 for ping in record.pings):,} were 503) and "
        f"{len({job.pid for job in record.jobs}):,} workers."
    )
    tables = [
        table(("Broken promise", "Times"), [(k, len(found)) for k, found in violations.items()]),
        table(("Why a request failed", "Requests"), causes.most_common()),
        table(("Fault", "Times"), sorted(faults.items())),
        table(("Longest-lived", "Seconds", "Descriptors", "MB"), _longest_lived(record)),
    ]
    return "\n\n".join([summary, *tables])


def _longest_lived(record):
    rows = {}
    for role, pid, seconds, fds, mb in sorted(checker.levels(record), key=lambda level: level[2]):
        name = role if pid else "all workers"
        changes = f"{fds[0]:g} to {fds[1]:g}", f"{mb[0]:.1f} to {mb[1]:.1f}"
        rows[name] = (name, f"{seconds:,.0f}", *changes)
    return sorted(rows.values())


def table(heads, rows):
    lines = [f"| {' | '.join(map(str, row))} |" for row in (heads, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(heads), *lines[1:]])
