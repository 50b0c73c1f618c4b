"""Kubernetes's own controller replaces every pod while callers keep calling."""

import json
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import yaml

from tests.harness import ROOT, make_model, wait_for
from tests.image.programs import make_store, path_with_programs
from tests.kubernetes.node import CALL_ERRORS, Node
from tests.kubernetes.test_objects import CHART

REPLICAS = 2
ROLLOUT_LIMIT_S = 600


def keep_calling(node, request, is_done, *, work_s=0.005, pause_s=0.05, keeps_alive=True):
    """Like urllib3's pool with retries off: it keeps a connection until the server closes it."""
    outcomes, connection = Counter(), node.connect()
    while not is_done.wait(pause_s):
        if not (keeps_alive and connection.is_connected):
            connection.close()
            connection = node.connect()
        path, order = request(work_s)
        try:
            connection.request(
                "POST", path, json.dumps(order), {"Content-Type": "application/json"}
            )
            reply = connection.getresponse()
            outcomes[reply.status if b"pid" in reply.data else reply.data[:120]] += 1
        except CALL_ERRORS as error:
            outcomes[repr(error)] += 1
            connection.close()
    connection.close()
    return outcomes


def replace_under_load(node, request, replace, long_call_s):
    """`long_call_s` is longer than the preStop wait, so that some call needs the drain."""

    def has_rolled_out(started):
        pods = node.step()
        is_settled = len(pods) == REPLICAS and all(p.is_ready and not p.is_going for p in pods)
        return is_settled and len(node.pods) == started

    habits = [{}] * 4 + [{"keeps_alive": False}] * 2 + [{"pause_s": 1}] * 2 + [{"pause_s": 20}] * 4
    habits += [{"work_s": long_call_s}]
    is_done = threading.Event()
    with closing(node), ThreadPoolExecutor(len(habits)) as threads:
        wait_for(lambda: has_rolled_out(REPLICAS), "the first pods", ROLLOUT_LIMIT_S)
        callers = [threads.submit(keep_calling, node, request, is_done, **each) for each in habits]
        try:
            replace()
            wait_for(lambda: has_rolled_out(2 * REPLICAS), "the new pods", ROLLOUT_LIMIT_S)
        finally:
            is_done.set()
        outcomes = sum((caller.result() for caller in callers), Counter())
    print(f"Calls: {dict(outcomes)}")
    assert outcomes.keys() == {200} and outcomes[200] > 100
    assert not [fault for pod in node.pods.values() for fault in pod.faults]


def test_the_charts_pods_are_replaced_with_no_failed_call(cluster, namespace, tmp_path):
    model = make_model(tmp_path / "model", "puppet")
    values = f"--set=image=stoker,gpus=0,settings.workers=2,model.source={model}"
    release = ("-n", namespace, "model", CHART, values)
    cluster.helm("install", *release)
    replace_under_load(
        Node(
            cluster, namespace, "stoker-entrypoint", path_with_programs(tmp_path / "bin"), tmp_path
        ),
        lambda seconds: ("/invocations", {"do": "sleep", "seconds": seconds}),
        lambda: cluster.helm("upgrade", *release, "--set=image=stoker:next"),
        long_call_s=25,
    )


def test_the_runtimes_pods_are_replaced_with_no_failed_call(cluster, namespace, tmp_path):
    """In a Deployment like the one that KServe makes in its standard mode."""
    models = tmp_path / "models"
    lines = [
        f"{name}_address=http://127.0.0.1:0" for name in ("inference", "management", "metrics")
    ]
    lines += ["grpc_inference_port=0", "grpc_management_port=0", "enable_envvars_config=true"]
    lines += [make_store(models / "model-store")]
    (models / "config").mkdir()
    (models / "config/config.properties").write_text("\n".join(lines))
    text = (ROOT / "infra/kserve/standard/runtime.yaml").read_text()
    runtime = yaml.safe_load(text.replace("/mnt/models", str(models)))["spec"]
    # Two as KServe sets them, and one because these pods share an address.
    added = {"TS_SERVICE_ENVELOPE": "kserve", "PROTOCOL_VERSION": "v1", "STOKER_GRPC_PORT": "0"}
    runtime["containers"][0]["env"] += [{"name": k, "value": v} for k, v in added.items()]
    labels = {"app": "predictor"}
    pod = {name: runtime[name] for name in ("containers", "volumes")}
    spec = {
        "replicas": REPLICAS,
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": pod},
    }
    head = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "predictor"}}
    cluster.create(head | {"spec": spec}, "-n", namespace)
    path = path_with_programs(tmp_path / "bin")
    replace_under_load(
        Node(cluster, namespace, "dockerd-entrypoint.sh", path, tmp_path),
        lambda seconds: ("/v1/models/sleeper:predict", {"instances": [{"seconds": seconds}]}),
        lambda: cluster.kubectl("rollout", "restart", "-n", namespace, "deployment/predictor"),
        long_call_s=15,
    )
