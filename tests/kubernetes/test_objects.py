"""What the API server makes of the chart and the ServingRuntime."""

import shlex

import pytest
import yaml

from stoker.common import Settings
from tests.harness import ROOT, wait_for
from tests.manual import commands

CHART = ROOT / "infra/helm/stoker"
EVERY_VALUE = """
image: example.invalid/model@sha256:%s
imagePullSecrets: [{name: registry}]
model: {claim: models, subPath: "2024", source: "/opt/ml/model/$(HOME) a: b"}
settings: {deadline_s: 120.5, standby: off, multi_model: true, max_requests: 1000000, port: 9000}
env: [{name: HF_TOKEN, valueFrom: {secretKeyRef: {name: hub, key: token}}}]
gpus: 2
autoscaling: {enabled: true, activeRequests: 1.5}
serviceAccountName: default
podAnnotations: {prometheus.io/scrape: "false"}
nodeSelector: {pool: gpu}
tolerations: [{key: nvidia.com/gpu, operator: Exists}]
""" % ("0" * 64)


def pods_of(cluster, namespace):
    return wait_for(lambda: cluster.get("-n", namespace, "pods")["items"], "a pod to be admitted")


def test_the_chart_with_every_value_makes_pods_that_are_admitted(cluster, namespace, tmp_path):
    (tmp_path / "values.yaml").write_text(EVERY_VALUE)
    cluster.helm("lint", "--strict", CHART, "-f", tmp_path / "values.yaml")
    cluster.helm("install", "-n", namespace, "stoker", CHART, "-f", tmp_path / "values.yaml")
    pod = pods_of(cluster, namespace)[0]
    (container,) = pod["spec"]["containers"]
    assert container["args"] == ["serve", "/opt/ml/model/$$(HOME) a: b"]
    assert container["resources"]["limits"]["nvidia.com/gpu"] == "2"
    environ = {each["name"]: each.get("value") for each in container["env"]}
    assert environ == {
        "STOKER_DEADLINE_S": "120.5",
        "STOKER_DRAIN_S": "120.5",
        "STOKER_MAX_CONNECTION_S": "5",
        "STOKER_MAX_REQUESTS": "1000000",
        "STOKER_MULTI_MODEL": "on",
        "STOKER_PORT": "9000",
        "STOKER_STANDBY": "off",
        "HF_TOKEN": None,
    }
    assert pod["spec"]["terminationGracePeriodSeconds"] == 141
    service, budget, scaler = cluster.get("-n", namespace, "service,pdb,hpa")["items"]
    for selector in service["spec"]["selector"], budget["spec"]["selector"]["matchLabels"]:
        assert selector.items() <= pod["metadata"]["labels"].items()
    assert scaler["spec"]["metrics"][0]["pods"]["target"]["averageValue"] == "1500m"


def test_the_charts_drain_is_stokers_own_deadline(cluster):
    documents = yaml.safe_load_all(cluster.helm("template", CHART, "--set=image=a"))
    (deployment,) = (each for each in documents if each["kind"] == "Deployment")
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    assert {"name": "STOKER_DRAIN_S", "value": f"{Settings().deadline_s:g}"} in container["env"]


@pytest.mark.parametrize(
    ("values", "text"),
    [
        ("image=", "Give the image's address"),
        ("replica=3", "'replica' not allowed"),
        ("settings.deadline-s=3", "does not match pattern"),
        ("env[0].name=STOKER_DRAIN_S", "as settings.drain_s"),
    ],
)
def test_a_bad_value_is_named(cluster, values, text):
    with pytest.raises(AssertionError, match=text):
        cluster.helm("template", CHART, "--set=image=a", f"--set={values}")


@pytest.fixture(scope="module")
def runtime_kind(cluster):
    """A stand-in for KServe's own definition, with the fields of it that we use."""
    anything = {"x-kubernetes-preserve-unknown-fields": True}
    names = ("annotations", "containers", "protocolVersions", "supportedModelFormats", "volumes")
    spec = {"type": "object", "properties": dict.fromkeys(names, anything)}
    schema = {"openAPIV3Schema": {"type": "object", "properties": {"spec": spec}}}
    name = "servingruntimes.serving.kserve.io"
    cluster.create(
        {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": name},
            "spec": {
                "group": "serving.kserve.io",
                "scope": "Namespaced",
                "names": {"kind": "ServingRuntime", "plural": "servingruntimes"},
                "versions": [
                    {"name": "v1alpha1", "served": True, "storage": True, "schema": schema}
                ],
            },
        }
    )
    wait_for(lambda: cluster.succeeds("get", name), "the new kind")


@pytest.mark.parametrize("mode", ["standard", "knative"])
def test_the_runtimes_pod_is_admitted(cluster, namespace, runtime_kind, mode):
    cluster.kubectl("apply", "-n", namespace, "-k", ROOT / "infra/kserve" / mode)
    runtime = cluster.get("-n", namespace, "servingruntime", "stoker")["spec"]
    (container,) = runtime["containers"]
    assert ("lifecycle" in container) == (mode == "standard")
    spec = {"containers": [container], "volumes": runtime["volumes"]}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "predictor"}, "spec": spec}
    cluster.create(pod, "-n", namespace)
    del container["securityContext"]["seccompProfile"]
    with pytest.raises(AssertionError, match="violates PodSecurity"):
        cluster.create(pod, "-n", namespace)


def test_the_manuals_commands(cluster, namespace):
    for command in commands("how-to/run-on-kubernetes.md")[1:]:
        words = shlex.split(command.replace("$image", "example.invalid/model"))
        assert words[0] == "helm"
        cluster.helm(
            *(CHART if ROOT / each == CHART else each for each in words[1:]), "-n", namespace
        )
    (service,), (scaler,) = (
        cluster.get("-n", namespace, kind)["items"] for kind in ("service", "hpa")
    )
    assert (service["metadata"]["name"], service["spec"]["ports"][0]["port"]) == ("my-model", 8080)
    assert scaler["spec"]["metrics"][0]["pods"]["target"]["averageValue"] == "4"
