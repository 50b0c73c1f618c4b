import shutil
import uuid

import pytest

from tests.harness import wait_for
from tests.kubernetes.cluster import control_plane


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    if not shutil.which("kube-apiserver"):
        pytest.exit("Run these with `make test-kubernetes`, which installs their programs.", 1)
    with control_plane(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture
def namespace(cluster):
    """One that admits only pods that meet the `restricted` standard."""
    name = f"test-{uuid.uuid4().hex[:8]}"
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    metadata = {"name": name, "labels": labels}
    cluster.create({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
    wait_for(lambda: cluster.succeeds("get", "-n", name, "serviceaccount", "default"), "an account")
    return name
