import json

import pytest

from stoker._logs import Log
from stoker.common import Failure, Settings, StartError, resolve, warnings_about
from stoker.model import prepare_model
from stoker.torchserve import Tokens, locate, make_plan, read_properties
from tests.torchserve_harness import write_mar

ON_KSERVE = {"TS_SERVICE_ENVELOPE": "kserve", "PROTOCOL_VERSION": "v1"}


@pytest.fixture
def plan(tmp_path, monkeypatch):
    def plan(text="", flags=None, encoding="utf-8", **environ):
        (tmp_path / "config.properties").write_text(text, encoding)
        properties, _ = read_properties(None, {"model_store": ".", **(flags or {})}, environ)
        return make_plan(properties, Settings(), environ, tmp_path / "scratch")

    (tmp_path / "scratch").mkdir()
    monkeypatch.chdir(tmp_path)
    return plan


def ports_of(plan):
    return [(port.host, port.number, *sorted(port.roles)) for port in plan.ports]


def test_the_defaults_are_safe(plan):
    usual = plan()
    assert ports_of(usual) == [
        ("127.0.0.1", 8080, "inference"),
        ("127.0.0.1", 8081, "management"),
        ("127.0.0.1", 8082, "metrics"),
    ]
    assert (usual.has_tokens, usual.allowed_urls) == (True, [])
    assert not usual.properties.is_on("enable_model_api")


@pytest.mark.parametrize("number", [8081, 8082])
def test_a_default_address_never_joins_the_inference_port(plan, number):
    ports = plan(f"inference_address=http://127.0.0.1:{number}").ports
    assert [port.roles for port in ports] == [{"inference"}, {"management"}, {"metrics"}]


def test_kserves_sample_keeps_management_off_kserves_port(plan):
    text = "inference_address=http://0.0.0.0:8085\nmanagement_address=http://0.0.0.0:8085\n"
    text += "enable_metrics_api=false\ndisable_token_authorization=true"
    assert ports_of(plan(text, **ON_KSERVE)) == [
        ("0.0.0.0", 8080, "inference"),
        ("0.0.0.0", 8085, "inference", "management"),
    ]


def test_variables_count_only_where_the_file_allows(plan):
    environ = {"TS_DISABLE_TOKEN_AUTHORIZATION": "true", "TS_ALLOWED_URLS": ".*"}
    assert plan(**environ).has_tokens
    allowed = plan("enable_envvars_config=true", **environ)
    assert (allowed.has_tokens, allowed.allowed_urls) == (False, [])
    both = "enable_envvars_config=true\nuse_env_allowed_urls=true"
    assert plan(both, **environ).allowed_urls == [".*"]
    assert plan("job_queue_size=$$N$$", N="7").settings["max_queue"][0] == "7"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_snapshot_on_several_lines_beats_the_flag(plan, encoding):
    keys = {"marName": "a.mar", "defaultVersion": True, "minWorkers": 0, "batchSize": 4}
    lines = json.dumps({"models": {"shop": {"1.0": keys}}}, indent=2).replace("\n", "\\\r\n")
    (order,) = plan(f"model_snapshot={lines}", {"load_models": "b.mar"}, encoding).orders
    assert (order.name, order.url, order.workers, order.is_default) == ("shop", "a.mar", 0, True)
    assert order.settings["max_batch_size"][0] == "4"


def test_a_snapshot_that_torchserve_saved_is_read(plan):
    saved = r'{\n  "models"\: {\n\t"caf\u00e9"\: {"1.0"\: {"marName"\: "a.mar"}}}\n}'
    (order,) = plan(f"#Saving snapshot in C:\\\nmodel_snapshot={saved}").orders
    assert (order.name, order.url) == ("caf\u00e9", "a.mar")


def test_stoker_serve_reads_kserves_layout(tmp_path):
    write_mar(tmp_path / "models/model-store/a.mar", "inner")
    snapshot = json.dumps({"models": {"mnist": {"1.0": {"marName": "a.mar", "minWorkers": 3}}}})
    (tmp_path / "models/config").mkdir()
    (tmp_path / "models/config/config.properties").write_text(f"model_snapshot={snapshot}")
    model = prepare_model(str(tmp_path / "models"), tmp_path, Log("json"))
    assert (model.name, resolve({}, {}, model.settings).workers) == ("mnist", 3)


def test_listed_models_may_have_names(plan):
    orders = plan("load_models=a=a.mar, https://host/b.mar?x=1").orders
    assert [(o.name, o.url) for o in orders] == [("a", "a.mar"), (None, "https://host/b.mar?x=1")]


@pytest.mark.parametrize(
    ("text", "environ", "words"),
    [
        ("inference_address=https://0.0.0.0:8443", {}, "no TLS.*inference_address"),
        ("keystore=a.p12", {}, "no TLS.*keystore"),
        ("enable_grpc_ssl=true", {}, "no TLS"),
        ("enable_envvars_config=true", {"TS_METRICS_ADDRESS": "https://a:1"}, "no TLS"),
        ("metrics_address=http://a:b", {}, "metrics_address is"),
        ("allowed_urls=*", {}, "allowed_urls"),
        ("model_snapshot={\n}", {}, "backslash"),
        ("job_queue_size=$$N$$", {}, "not set"),
        ("cors_allowed_origin=https://\u4f8b.example", {}, "cors_allowed_origin"),
        ("", {"TS_CONFIG_FILE": "none"}, "No such file"),
        ("", ON_KSERVE, "--disable-token-auth"),
    ],
)
def test_what_cannot_be_done_stops_the_start(plan, text, environ, words):
    with pytest.raises(StartError, match=words):
        plan(text, **environ)


def test_the_settings_of_what_is_left_out_do_not(plan):
    assert plan("workflow_store=/none\ngrpc_management_port=7071\nasync_logging=true").ports


@pytest.mark.parametrize("url", ["https://host/a.mar", "s3://b/a.mar", "/etc", "file:///etc", "."])
def test_nothing_outside_the_store_is_allowed_unasked(tmp_path, url):
    with pytest.raises(Failure, match="allowed_urls"):
        locate(url, tmp_path, [])
    assert locate(url, tmp_path, [".*"])


def test_a_password_in_an_address_is_refused_and_never_shown(tmp_path):
    with pytest.raises(Failure, match=r"fetch https://127\.0\.0\.1/a\.mar\. Give"):
        locate("https://me:secret@127.0.0.1/a.mar?signature", tmp_path, [".*"])


@pytest.mark.parametrize("url", ["a.mar", "store/a.mar", "./store/a.mar"])
def test_a_path_may_start_in_the_store_or_in_the_working_folder(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    archive = write_mar(tmp_path / "store/a.mar", "a")
    write_mar(tmp_path / "a.mar", "another")
    assert locate(url, archive.parent, []) == str(archive)
    with pytest.raises(Failure, match="allowed_urls"):
        locate(write_mar(tmp_path / "b.mar", "b").name, archive.parent, [])


def test_a_token_expires(plan):
    tokens = Tokens(plan("token_expiration_min=0"))
    assert (tokens.valid("inference"), len(tokens.valid("API"))) == ([], 1)


def test_kubernetes_service_links_are_no_settings():
    links = {}
    for service in ("STOKER", "STOKER_GRPC"):
        links |= {f"{service}_PORT": "tcp://10.0.0.1:80", f"{service}_PORT_80_TCP_PORT": "80"}
        links |= {f"{service}_SERVICE_HOST": "10.0.0.1", f"{service}_SERVICE_PORT_HTTP": "80"}
    assert (resolve({}, links), warnings_about(Settings(), links)) == (Settings(), [])
    assert resolve({}, links | {"STOKER_PORT": "9"}).port == 9
