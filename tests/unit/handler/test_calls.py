"""A context belongs to one request, whichever thread holds it and for however long."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context

import pytest

from stoker_handler import Context
from stoker_handler._calls import Call, hand_calls_to_threads
from stoker_handler._protocol import CUSTOM_ATTRIBUTES
from tests.local_handler import request


@pytest.fixture
def at_load(monkeypatch):
    """The context that model_fn gets, in a process that is patched as a worker is."""
    for owner, name in ((threading.Thread, "start"), (ThreadPoolExecutor, "submit")):
        monkeypatch.setattr(owner, name, getattr(owner, name))
    hand_calls_to_threads()
    return Context()


@contextmanager
def serving(at_load, name):
    sent = request("1", headers={CUSTOM_ATTRIBUTES: name})
    with Call([sent]) as call:
        yield at_load._for(call), sent
    sent.is_over = True


def in_a_thread(function):
    """Starts now, and runs when what this returns is called."""
    may_run, results = threading.Event(), []

    def run():
        may_run.wait()
        try:
            results.append(function())
        except IndexError as error:
            results.append(str(error))

    (thread := threading.Thread(target=run, daemon=True)).start()
    return lambda: (may_run.set(), thread.join(), results[0])[-1]


def test_a_thread_that_outlives_its_request_keeps_to_its_own(at_load):
    with serving(at_load, "alice") as (context, _):
        read = in_a_thread(lambda: context.custom_attributes)
        write = in_a_thread(lambda: setattr(context, "custom_attributes", "for alice"))
    with serving(at_load, "bob") as (_, bobs):
        assert (read(), write(), bobs.reply_headers) == ("alice", None, {})


def test_a_context_that_was_stored_follows_the_request_in_progress(at_load):
    with serving(at_load, "alice") as (stored, _), ThreadPoolExecutor(1) as pool:
        pool.submit(bool).result()
        with serving(at_load, "bob"):
            for context in (at_load, stored):
                assert context.custom_attributes == "bob"
            assert pool.submit(lambda: at_load.custom_attributes).result() == "bob"
            assert in_a_thread(lambda: at_load.custom_attributes)() == "bob"


def test_a_thread_that_could_be_working_for_anybody_gets_an_error_and_no_guess(at_load):
    with serving(at_load, "alice"):
        read = in_a_thread(lambda: at_load.custom_attributes)
    with serving(at_load, "bob"):
        assert "belongs to no request" in read()


def test_what_a_handler_sets_on_its_context_stays_as_under_torchserve(at_load):
    with serving(at_load, "alice") as (context, _):
        context.cache = {"kept": True}
    with serving(at_load, "bob") as (context, _):
        assert context.cache == at_load.cache == {"kept": True}


def test_a_thread_is_not_cancelled_for_good_by_the_request_that_started_it(at_load):
    at_load._runtime.is_cancelled = lambda request: True
    with serving(at_load, "alice"):
        ask = in_a_thread(lambda: at_load.cancelled)
    with serving(at_load, "bob"):
        assert ask() is False


def test_a_task_that_outlives_its_request_reads_the_context_that_it_is_handed(at_load):
    with serving(at_load, "alice"):
        task = copy_context()  # As asyncio does.
    with serving(at_load, "bob") as (context, _):
        assert task.run(lambda: context.custom_attributes) == "bob"
        with pytest.raises(IndexError, match="belongs to no request"):
            task.run(lambda: at_load.custom_attributes)
