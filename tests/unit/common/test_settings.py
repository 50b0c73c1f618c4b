import re
import zipfile
from importlib.resources import files

import pytest

from docs.generate import refreshed
from stoker.common import ping_reply, resolve, warnings_about
from stoker.common._errors import StartError
from tests.manual import DOCS, whole_text


def test_each_source_beats_the_ones_after_it():
    flags, archive = {"deadline_s": "1"}, {"deadline_s": ("3", "model-config.yaml")}
    environ = {"STOKER_DEADLINE_S": "2", "SAGEMAKER_MODEL_SERVER_TIMEOUT": "4"}
    assert resolve(flags, environ, archive).deadline_s == 1
    assert resolve({}, environ, archive).deadline_s == 2
    del environ["STOKER_DEADLINE_S"]
    assert resolve({}, environ, archive).deadline_s == 3
    assert resolve({}, environ).deadline_s == 4
    assert resolve({}, {"STOKER_DEADLINE_S": ""}).deadline_s == 58


def test_a_batch_transform_has_its_own_defaults():
    settings = resolve({}, {"SAGEMAKER_BATCH": "True"})
    assert (settings.deadline_s, settings.max_payload_mb, settings.overload) == (590, 100, "queue")
    assert not warnings_about(settings, {"SAGEMAKER_BATCH": "True"})


def test_inherited_variables_keep_their_own_units():
    assert resolve({}, {"TS_MAX_REQUEST_SIZE": str(2**31)}).max_payload_mb == 2048
    assert resolve({}, {"SAGEMAKER_MAX_PAYLOAD_IN_MB": "0"}).max_payload_mb == 0


def test_words_stand_for_no_number():
    settings = resolve({"gpus_per_worker": "ALL", "max_requests": "off"}, {})
    assert (settings.gpus_per_worker, settings.max_requests) == (None, None)


@pytest.mark.parametrize(
    ("environ", "said"),
    [
        ({"STOKER_DEADLINE": "5"}, "Did you mean STOKER_DEADLINE_S"),
        ({"STOKER_WORKER": "5"}, "Did you mean STOKER_WORKERS"),
        (
            {"STOKER_ON_CANCEL": "interupt"},
            "STOKER_ON_CANCEL is 'interupt'.*Did you mean interrupt",
        ),
        ({"STOKER_DEADLINE_S": "nan"}, "must be a number above 0"),
        ({"STOKER_PORT": "70000"}, "0 to 65535"),
        ({"SAGEMAKER_MODEL_SERVER_WORKERS": "two"}, "SAGEMAKER_MODEL_SERVER_WORKERS is 'two'"),
    ],
)
def test_a_mistake_is_refused_with_the_nearest_right_thing(environ, said):
    with pytest.raises(StartError, match=said):
        resolve({}, environ)


def test_what_is_doubtful_draws_a_warning():
    environ = {"STOKER_BUILD_LABEL": "a", "SAGEMAKER_MODEL_SERVER_TIMEOUT": "60"}
    unknown, too_long = warnings_about(resolve({}, environ), environ)
    assert "STOKER_BUILD_LABEL is not a setting" in unknown
    assert "gives up after 60 s" in too_long


@pytest.mark.parametrize("name", ["commands", "settings", "log-events", "metrics"])
def test_the_generated_tables_are_current(name):
    page = DOCS / "reference" / f"{name}.md"
    assert "`make docs` writes" in page.read_text()
    assert refreshed(page) == page.read_text(), "run `make docs`"


@pytest.mark.parametrize(
    ("environ", "name", "value"),
    [
        ({"MMS_DEFAULT_RESPONSE_TIMEOUT": "2"}, "deadline_s", 120),
        (
            {"MMS_DEFAULT_RESPONSE_TIMEOUT": "2", "MMS_DEFAULT_RESPONSE_TIMEOUT_SECONDS": "9"},
            "deadline_s",
            9,
        ),
        (
            {"MMS_DEFAULT_RESPONSE_TIMEOUT": "2", "MMS_DEFAULT_RESPONSE_TIMEOUT_SECONDS": "-1"},
            "deadline_s",
            120,
        ),
        ({"MMS_MAX_REQUEST_SIZE": "104857600"}, "max_payload_mb", 100),
        ({"MMS_DEFAULT_WORKERS_PER_MODEL": "3"}, "workers", 3),
        ({"TS_DEFAULT_WORKERS_PER_MODEL": "0"}, "workers", None),
        ({"MMS_JOB_QUEUE_SIZE": "7"}, "max_queue", 7),
    ],
)
def test_other_servers_variables_are_read_in_their_own_units(environ, name, value):
    assert getattr(resolve({}, environ), name) == value


@pytest.mark.parametrize("package", ["ts", "mms"])
def test_each_variable_of_the_java_servers_is_read_or_draws_a_warning(package):
    with zipfile.ZipFile(files(package) / "frontend" / "model-server.jar") as jar:
        (name,) = (each for each in jar.namelist() if each.endswith("util/ConfigManager.class"))
        variables = {m.decode() for m in re.findall(rb"(?:TS|MMS)_[A-Z_]+", jar.read(name))}
    assert len(variables) > 25
    manual = whole_text()
    for variable in variables:
        environ = {variable: "7"}
        is_a_setting = resolve({}, environ) != resolve({}, {})
        warned = any(variable in each for each in warnings_about(resolve({}, {}), environ))
        assert is_a_setting != warned or f"`{variable}`" in manual, variable


def test_a_timeout_that_was_in_minutes_draws_a_warning():
    environ = {"SAGEMAKER_MODEL_SERVER_TIMEOUT": "15"}
    assert warnings_about(resolve({}, environ), environ) == []
    (warning,) = warnings_about(resolve({}, environ), environ | {"HF_TASK": "fill-mask"})
    assert "minutes" in warning
    assert warnings_about(resolve({}, environ), environ, suits_hugging_face=True) == [warning]
    settled = resolve({"dialect": "pytorch"}, environ)
    assert warnings_about(settled, environ, suits_hugging_face=True) == []


@pytest.mark.parametrize(
    ("ports", "is_doubtful"),
    [({}, False), ({"PORT": "9"}, True), ({"PORT": "9", "PORT_HEALTH": "9"}, False)],
)
def test_runpod_must_ping_the_port_that_is_listened_on(ports, is_doubtful):
    environ = {"RUNPOD_ENDPOINT_ID": "a"} | ports
    assert len(warnings_about(resolve({}, environ), environ)) == is_doubtful


@pytest.mark.parametrize(
    ("environ", "port", "while_starting"),
    [
        ({"PORT": "9"}, 8080, 503),
        ({"PORT": "9", "K_SERVICE": "a"}, 9, 503),
        ({"PORT": "9", "RUNPOD_POD_ID": "a"}, 9, 204),
        ({"RUNPOD_POD_ID": "a"}, 8080, 204),
        ({"RUNPOD_ENDPOINT_ID": "a"}, 80, 204),
        ({"PORT": "9", "K_SERVICE": "a", "STOKER_PORT": "7"}, 7, 503),
        ({"AIP_HTTP_PORT": "9"}, 9, 503),
    ],
)
def test_another_hosts_wishes_count_only_on_that_host(environ, port, while_starting):
    assert resolve({}, environ).port == port
    assert [ping_reply(state, "", environ)[0] for state in ("starting", "dead")] == [
        while_starting,
        503,
    ]
