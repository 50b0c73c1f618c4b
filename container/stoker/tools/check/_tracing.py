"""The measurements that need the model in a process of their own."""

from stoker.common import Settings, StartError
from stoker.ipc import PreforkStage
from stoker.tools.check._budget import Budget
from stoker.tools.check._comparison import differences_due_to_deferring, has_differences
from stoker.tools.check._record import Comparison, Holder, Record, Sample, Snapshot
from stoker.tools.check._side_process import side_processes

_LEAST_CALLS, _MOST_CALLS = 2, 5


def trace_leak(
    source: str, sample: Sample, settings: Settings, budget: Budget, record: Record
) -> None:
    """Fill in the record's `holders`, or else its `trace_failure`."""
    counts = range(_LEAST_CALLS, _MOST_CALLS + 1)
    # It makes two more, to let caches fill.
    calls = max((n for n in counts if budget.allows((n + 2) * record.usual_call_s)), default=0)
    if not calls:
        record.trace_failure = "--budget-s left no time for it"
        return
    try:
        with side_processes(source, settings, record) as side:
            record.holders = side.run("_tracer", sample, calls, PreforkStage.MODEL, list[Holder])
    except (StartError, OSError) as error:
        record.trace_failure = str(error)


def compare_loads(source: str, sample: Sample, settings: Settings, record: Record) -> None:
    """Fill in the record's `comparison`, of a deferred load with an ordinary one."""
    try:
        with side_processes(source, settings, record) as side:

            def load(stage: PreforkStage) -> Snapshot:
                snapshot: Snapshot = side.run("_snapshot", sample, 1, stage, Snapshot)
                return snapshot

            deferred, plain = load(PreforkStage.MODEL), load(PreforkStage.TORCH)
            if deferred.fallback:
                raise StartError(deferred.fallback)
            again = load(PreforkStage.TORCH) if has_differences(plain, deferred) else plain
        differences = differences_due_to_deferring(plain, again, deferred)
        record.comparison = Comparison(len(plain.tensors), differences)
    except (StartError, OSError) as error:
        record.comparison = Comparison(failure=str(error))
