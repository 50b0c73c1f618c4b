"""The context, member by member beside those of TorchServe and Multi Model Server."""

import inspect
from importlib.resources import files

import mms.context
import pytest
import ts.context
from mms.metrics.metrics_store import MetricsStore
from ts.metrics.dimension import Dimension
from ts.metrics.metric_cache_yaml_impl import MetricsCacheYamlImpl
from ts.metrics.metric_type_enum import MetricTypes

from stoker_handler import Context
from stoker_handler._calls import Call
from stoker_handler._protocol import Runtime
from tests.local_handler import request


def pairs():
    ours, metrics = Context(), MetricsCacheYamlImpl(str(files("ts") / "configs" / "metrics.yaml"))
    with Call([request("1")]):
        (processor,) = ours.request_processor
    for server in (ts, mms):
        yield server.context.Context("m", ".", None, 1, None, "1"), ours
        yield server.context.RequestProcessor({}), processor
    yield metrics, ours.metrics
    yield MetricsStore({}, "m"), ours.metrics
    yield metrics.add_metric_to_cache("a", "ms"), ours.metrics.add_metric_to_cache("a", "ms")


@pytest.mark.parametrize(("theirs", "ours"), [*pairs()], ids=lambda each: type(each).__module__)
def test_every_public_member_is_there_and_takes_the_same_arguments(theirs, ours):
    for name in (name for name in dir(theirs) if not name.startswith("_")):
        member, own = getattr(theirs, name), getattr(ours, name)
        if not callable(member):
            continue
        parameters, signature = inspect.signature(member).parameters, inspect.signature(own)
        signature.bind(*(each for each in parameters.values() if each.default is each.empty))
        signature.bind(**parameters)
        if (type(theirs), name) != (MetricsStore, "add_metric"):  # Its order is tested below.
            assert list(signature.parameters)[: len(parameters)] == list(parameters)


@pytest.mark.parametrize("server", [ts, mms])
def test_the_same_calls_give_the_same_values(server):
    theirs, ours = server.context.Context("model", ".", None, 1, None, "1"), Context()
    assert theirs.system_properties.keys() <= ours.system_properties.keys()

    def use(context):
        context.set_response_content_type(0, "text/x")
        context.set_response_header(0, "X-A", "b")
        context.set_all_response_status(201, "Made")
        headers = context.get_response_headers(0), context.get_response_content_type(0)
        ids = context.request_ids, context.get_request_id(0), context.get_request_id(1)
        sent = [context.get_request_header(0, name) for name in ("Accept", "X-Absent")]
        context.request_ids = {0: "assigned"}
        return headers, ids, sent, context.get_response_status(0), context.get_request_id()

    for context in (theirs, ours):
        context.set_response_status(500)  # While loading, that does nothing.
    theirs.request_ids = {0: "id"}
    theirs.request_processor = [server.context.RequestProcessor({"Accept": "text/csv"})]
    with Call([request("1", accept="text/csv")]):
        assert use(ours) == use(theirs)
    with Call([request("2")]):
        assert ours.request_ids == {0: "id"}


def test_metrics_take_either_servers_arguments():
    class Recorder(Runtime):
        def record_metric(self, *metric):
            recorded.append(metric)

    recorded, context = [], Context()
    context._runtime, metrics = Recorder(), context.metrics
    metrics.add_metric("ts", 1, "ms", None, [Dimension("a", "b")], MetricTypes.GAUGE)
    metrics.add_metric("mms", 2, 0, "km")
    metrics.add_error("error", "what went wrong")
    metrics.add_time("unmeasured", None)
    metrics.get_metric("ts", MetricTypes.GAUGE).add_or_update(3, ["b"])
    assert recorded == [
        ("ts", 1, "ms", False),
        ("mms", 2, "km", True),
        ("error", 1, "", True),
        ("ts", 3, "ms", False),
    ]
    assert "gauge:ts" in metrics.cache_keys()


def test_a_session_works_with_no_server():
    context = Context()
    assert (context.session, context.session_id) == (None, None)
    context.open_session()["seen"] = 1
    assert context.session == {"seen": 1} and context.session_id
    context.close_session()
    assert context.session is None
