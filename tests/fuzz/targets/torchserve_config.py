"""Any config.properties gives ports and models to serve, or an error that stops the start."""

import tempfile
from contextlib import suppress
from pathlib import Path

from stoker.common import Settings, StartError
from stoker.torchserve import make_plan, read_properties

SEEDS = [
    b"inference_address=http://127.0.0.1:8085\nmanagement_address = unix:/a\nload_models=a=b.mar,c",
    b"number_of_gpu:0\r\nallowed_urls=https://a/.*,\\\n  file://(b)\n#\\u00e9\nkeystore=$$HOME$$",
    b'models={"a": {"1.0": {"marName": "a.mar", "minWorkers": 1, "batchSize": 4}}}',
    b'model_snapshot={"models": {"a": {"1.0": {"marName": "a.mar", "maxWorkers": 2, '
    b'"defaultVersion": true, "responseTimeout": 120}}}}',
]
_STORE = tempfile.TemporaryDirectory()


def check(data):
    (path := Path(_STORE.name, "config.properties")).write_bytes(data)
    with suppress(StartError):
        properties, _ = read_properties(str(path), {"model_store": _STORE.name}, {})
        plan = make_plan(properties, Settings(), {}, path.parent)
        assert "inference" in plan.ports[0].roles
        assert all(0 <= (port.number or 0) < 2**16 for port in plan.ports)
