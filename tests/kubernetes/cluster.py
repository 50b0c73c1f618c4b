"""A real control plane on 127.0.0.1: etcd, the API server, and the controllers of Deployments."""

import json
import secrets
import socket
import subprocess
from contextlib import ExitStack, contextmanager

from tests.harness import clean_environ, wait_for
from tests.image.engine import run


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Cluster:
    def __init__(self, folder):
        # With this HOME, no tool can find the developer's own cluster.
        self.environ = {
            name: value
            for name, value in clean_environ(HOME=str(folder)).items()
            if not name.startswith(("HELM_", "KUBE"))
        } | {"KUBECONFIG": str(folder / "kubeconfig")}

    def helm(self, *arguments):
        return run("helm", *arguments, env=self.environ)

    def kubectl(self, *arguments, **options):
        return run("kubectl", *arguments, env=self.environ, **options)

    def get(self, *arguments):
        return json.loads(self.kubectl("get", "--output=json", *arguments))

    def create(self, document, *arguments):
        self.kubectl("create", "--filename=-", *arguments, input=json.dumps(document))

    def succeeds(self, *arguments):
        done = subprocess.run(["kubectl", *arguments], env=self.environ, capture_output=True)
        return done.returncode == 0


@contextmanager
def control_plane(folder):
    cluster, token, port = Cluster(folder), secrets.token_hex(), free_port()
    etcd, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    (folder / "tokens").write_text(f"{token},tester,1,system:masters\n")
    run("openssl", "genrsa", "-out", folder / "key")
    server = {
        "server": f"https://127.0.0.1:{port}",
        "certificate-authority": str(folder / "apiserver.crt"),
    }
    config = {
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "kubeconfig").write_text(json.dumps(config))

    with ExitStack() as stack:

        def start(program, *arguments):
            log = stack.enter_context((folder / f"{program}.log").open("w"))
            options = {"cwd": folder, "env": cluster.environ, "stdout": log, "stderr": log}
            process = stack.enter_context(subprocess.Popen([program, *arguments], **options))
            stack.callback(process.kill)

        start(
            *("etcd", f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}"),
            *(f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"),
            f"--initial-cluster=default={peer}",
        )
        start(
            *("kube-apiserver", f"--etcd-servers={etcd}", f"--secure-port={port}"),
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--cert-dir=."),
            *("--token-auth-file=tokens", "--authorization-mode=RBAC"),
            *("--service-account-key-file=key", "--service-account-signing-key-file=key"),
            *("--service-account-issuer=test", "--service-cluster-ip-range=10.0.0.0/24"),
            "--endpoint-reconciler-type=none",
        )
        wait_for(lambda: cluster.succeeds("get", "--raw=/readyz"), "the API server", 300)
        start(
            *("kube-controller-manager", "--kubeconfig=kubeconfig", "--secure-port=0"),
            *("--controllers=deployment,replicaset,serviceaccount", "--leader-elect=false"),
        )
        yield cluster
