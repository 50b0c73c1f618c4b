"""Plays a kubelet and a Service's proxy. A pod is a real server on a port of its own."""

import json
import random
import subprocess
import threading
import time
from contextlib import closing, suppress
from http.client import HTTPException

from urllib3.connection import HTTPConnection
from urllib3.exceptions import HTTPError

from tests.harness import PATIENCE_S, clean_environ
from tests.kubernetes.cluster import free_port

# How long a proxy takes to hear that a pod is going.
ROUTING_LAG_S = 2
CALL_ERRORS = (OSError, HTTPException, HTTPError)


class Pod:
    def __init__(self, spec, entrypoint, path, folder):
        self.spec, (self.container,) = spec, spec["containers"]
        self.port, self.folder = free_port(), folder
        self.is_ready = self.is_going = self.is_routed = False
        self.faults = []
        folder.mkdir()
        given = {each["name"]: each["value"] for each in self.container["env"]}
        own = {"STOKER_HOST": "127.0.0.1", "STOKER_PORT": str(self.port), "TMPDIR": str(folder)}
        with (folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                [entrypoint, *self.container["args"]],
                env=clean_environ(**given | own, PATH=path, CUDA_VISIBLE_DEVICES=""),
                cwd=folder,
                stdout=log,
                stderr=log,
            )
        self._watch("startupProbe", self._on_startup)

    def stop(self):
        self.is_going = True
        kill_at = time.monotonic() + self.spec["terminationGracePeriodSeconds"]
        threading.Timer(ROUTING_LAG_S, setattr, (self, "is_routed", False)).start()
        subprocess.run(self.container["lifecycle"]["preStop"]["exec"]["command"], check=True)
        self.process.terminate()
        try:
            if status := self.process.wait(kill_at - time.monotonic()):
                self.faults.append(f"exit status {status}")
        except subprocess.TimeoutExpired:
            self.faults.append("outlived its grace period")
            self.process.kill()

    def _on_startup(self, has_passed):
        if not has_passed:
            self.faults.append("failed its startup probe")
            return True
        self._watch("readinessProbe", self._on_readiness)
        self._watch("livenessProbe", self._on_liveness)
        return True

    def _on_readiness(self, has_passed):
        self.is_ready = self.is_routed = has_passed

    def _on_liveness(self, has_passed):
        if not has_passed:
            self.faults.append("failed its liveness probe")

    def _watch(self, name, on_result):
        """Until `on_result` returns True, or the pod is going."""
        probe = self.container[name]

        def watch():
            failures = 0
            while self.process.poll() is None:
                failures = 0 if self._passes(probe) else failures + 1
                is_decided = not 0 < failures < probe["failureThreshold"]
                if self.is_going or (is_decided and on_result(not failures)):
                    return
                time.sleep(probe["periodSeconds"])

        threading.Thread(target=watch, daemon=True).start()

    def _passes(self, probe):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=probe["timeoutSeconds"])
        with suppress(*CALL_ERRORS), closing(connection):
            connection.request("GET", probe["httpGet"]["path"])
            return 200 <= connection.getresponse().status < 400
        return False


class Node:
    """Runs a namespace's pods. It acts only within `step`."""

    def __init__(self, cluster, namespace, entrypoint, path, folder):
        self._cluster, self._scope = cluster, f"--namespace={namespace}"
        self._start = lambda name, spec: Pod(spec, entrypoint, path, folder / name)
        self.pods, self._stops = {}, {}

    def step(self):
        kubectl = self._cluster.kubectl
        listed = self._cluster.get(self._scope, "pods")["items"]
        for each in listed:
            name = each["metadata"]["name"]
            if not (pod := self.pods.get(name)):
                binding = {"metadata": {"name": name}, "target": {"name": "test"}}
                self._cluster.create({"apiVersion": "v1", "kind": "Binding"} | binding, self._scope)
                self.pods[name] = self._start(name, each["spec"])
            elif "deletionTimestamp" not in each["metadata"]:
                assert pod.process.poll() is None, (pod.folder / "log").read_text()
                ready = {"type": "Ready", "status": str(pod.is_ready)}
                if not any(ready.items() <= c.items() for c in each["status"]["conditions"]):
                    patch = json.dumps({"status": {"phase": "Running", "conditions": [ready]}})
                    kubectl(self._scope, "patch", "pod", name, "--subresource=status", "-p", patch)
            elif name not in self._stops:
                self._stops[name] = threading.Thread(target=pod.stop)
                self._stops[name].start()
            elif not self._stops[name].is_alive():
                kubectl(self._scope, "delete", "pod", name, "--grace-period=0", "--force")
        time.sleep(0.3)
        return [self.pods[each["metadata"]["name"]] for each in listed]

    def connect(self):
        """As kube-proxy does, this picks a pod once for each connection."""
        pod = random.choice([each for each in list(self.pods.values()) if each.is_routed])
        return HTTPConnection("127.0.0.1", pod.port, timeout=PATIENCE_S)

    def close(self):
        for pod in self.pods.values():
            pod.is_going = True
            pod.process.send_signal(2)
        for pod in self.pods.values():
            pod.process.wait(PATIENCE_S)
