import pytest

from docs.generate import refreshed
from stoker.common._errors import StartError
from stoker.common._settings import resolve, warnings_about
from tests.harness import ROOT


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
    environ = {"STOKER_SERVICE_HOST": "a", "SAGEMAKER_MODEL_SERVER_TIMEOUT": "60"}
    unknown, too_long = warnings_about(resolve({}, environ), environ)
    assert "STOKER_SERVICE_HOST is not a setting" in unknown
    assert "gives up after 60 s" in too_long


@pytest.mark.parametrize("name", ["configuration.md", "operating.md"])
def test_the_generated_tables_are_current(name):
    page = ROOT / "docs" / name
    assert "`make docs` writes" in page.read_text()
    assert refreshed(page) == page.read_text(), "run `make docs`"
