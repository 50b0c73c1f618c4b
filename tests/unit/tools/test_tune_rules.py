"""What `stoker tune` tries and recommends, for models whose speed is a formula."""

from stoker.tools.tune import Choice, Machine, Search, Trial


def search_with(per_s, start=(1, 1, 8), most_p99_ms=None, free_mb=10_000, gpus=0, **figures):
    def trial(choice):
        rate = per_s(choice)
        return Trial(
            choice,
            per_s=rate or 0,
            p99_ms=2000 * choice.places / (rate or 1),
            mean_batch_size=choice.max_batch_size,
            host_mb=1000 + 500 * choice.workers,
            worker_mb=500,
            problem=None if rate else "It ran out of memory.",
            **figures,
        )

    search = Search(Machine(8, free_mb, gpus), most_p99_ms, [trial(Choice(*start))])
    for choice in search.choices():
        search.trials.append(trial(choice))
    assert len({each.choice for each in search.trials}) == len(search.trials) < 20
    return search


def batching(choice):
    return 1000 * choice.max_batch_size / (20 + choice.max_batch_size)


def test_it_adds_workers_while_they_pay():
    assert search_with(lambda choice: 50 * min(choice.workers, 3)).best.choice.workers == 3


def test_a_gain_within_the_noise_leaves_the_defaults():
    assert search_with(lambda choice: 100 + (choice.threads != 8) * 3).best.choice == (1, 1, 8, 1)


def test_a_latency_limit_and_a_failure_bound_the_batch():
    assert search_with(batching).best.choice.max_batch_size >= 256
    assert search_with(batching, most_p99_ms=100).best.choice.max_batch_size == 16
    assert search_with(batching, (1, 64, 8), most_p99_ms=50).best.choice.max_batch_size == 4
    assert search_with(batching, most_p99_ms=1).best is None
    assert search_with(lambda c: c.max_batch_size < 10 and batching(c)).best.choice == (1, 4, 8, 1)


def test_workers_that_would_not_fit_are_not_tried():
    search = search_with(lambda choice: choice.workers, free_mb=3000)
    assert max(each.choice.workers for each in search.trials) == 2 and search.skipped
    search = search_with(lambda choice: choice.workers, gpus=1, gpu_mb=9000, gpu_free_mb=7000)
    assert search.best.choice.workers == 1 and "GPU" in search.skipped[0][1]


def test_workers_are_not_bounded_by_the_cores():
    search = search_with(lambda choice: min(choice.workers, 25), free_mb=100_000)
    assert search.best.choice.workers == 28 and not search.needs_thread_safety


def test_a_handler_that_waits_gets_concurrency_and_no_more_workers():
    search = search_with(lambda choice: min(choice.workers * choice.max_concurrency, 50))
    assert search.best.choice == (1, 1, 8, 64) and search.needs_thread_safety
    search = search_with(lambda choice: 100, (1, 1, 8, 32), most_p99_ms=200)
    assert search.best.choice == (1, 1, 8, 8) and not search.needs_thread_safety
