"""Judging answers: whether they depend on earlier calls, and are the old server's. No I/O."""

from collections.abc import Iterator

from stoker.tools.check._findings import Finding, Terms, Verdict
from stoker.tools.check._record import Record

_CONVINCING_REPLAYS = 3
_SAMPLES_SHOWN = 3


def order(record: Record, terms: Terms) -> Iterator[Finding]:
    if not (found := record.order):
        return
    figures = {"samples": found.samples, "replays": found.replays}
    if found.change:
        summary = f"The answer to {found.sample} depends on the calls before it: {found.change}."
        remedy = (
            "Look for state that a call leaves behind: a cache, a history, a counter, a model in "
            "training mode, or a generator that is seeded only once."
        )
        is_certain = found.replays >= _CONVINCING_REPLAYS
        summary += "" if is_certain else " It may be random; raise --budget-s to be sure."
        yield Finding(
            Verdict.PROBLEM if is_certain else Verdict.WARNING, summary, remedy, {}, figures
        )
    elif not record.can_compare:
        summary = "No part of an answer repeats, so none was compared."
        yield Finding(Verdict.SKIPPED, summary, "Give a sample that fixes the seed.")
    elif found.samples > 1:
        summary = f"Each of {found.samples} samples gets the same answer in either order."
        yield Finding(Verdict.OK, summary, figures=figures)
    else:
        summary = "The second answer is as the first. More samples would show more."
        yield Finding(Verdict.OK, summary, figures=figures)


def against(record: Record) -> Iterator[Finding]:
    contrasts, url = record.contrasts, record.against
    changed = [f"{each.sample}: {each.change}" for each in contrasts if each.change]
    failed = [each.failure for each in contrasts if each.failure]
    same = [each for each in contrasts if not (each.change or each.failure or each.is_random)]
    figures = {"compared": len(contrasts), "same": len(same), "differences": changed}
    if changed:
        summary = (
            f"{len(changed)} of {len(contrasts)} answers differ from those of {url}. "
            f"{'; '.join(changed[:_SAMPLES_SHOWN])}."
        )
        remedy = (
            "Check the dialect and the packages' versions, and see the differences in "
            "docs/reference/compatibility.md. If it is only rounding, raise --tolerance."
        )
        yield Finding(Verdict.PROBLEM, summary, remedy, figures=figures)
    if failed:
        summary = f"{url} failed {failed[0].sample} with {failed[0].error}: {failed[0].message}"
        remedy = "Give the address that its callers use, and samples that it answers."
        yield Finding(Verdict.PROBLEM, summary, remedy, figures=figures)
    if random := [each.sample for each in contrasts if each.is_random and not each.change]:
        summary = f"{url} never repeats its answer to {random[0]}, so that was not compared."
        yield Finding(Verdict.WARNING, summary, "Give a sample that fixes the seed.", {}, figures)
    if same and not (changed or failed):
        yield Finding(Verdict.OK, f"Answers that agree with {url}: {len(same)}.", figures=figures)
