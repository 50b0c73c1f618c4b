"""The manual's commands that call AWS, as they are written, against moto."""

import io
import json
import shlex
import shutil
from datetime import UTC, datetime

import pytest
from botocore.response import StreamingBody

from stoker.tools.log_analysis._events import format_time
from stoker_aws._cloudwatch import now_ms
from tests.harness import ROOT, make_model
from tests.integration.aws.conftest import IMAGE, put_lines
from tests.manual import PAGES, commands, needs_aws

pytestmark = pytest.mark.filterwarnings("ignore:Tried to parse AWS")
# No image can be built here, moto knows of no newer GPU, and nobody is there to answer a question.
ADDED = {"deploy": f"--image={IMAGE} --instance-type=ml.g4dn.xlarge", "delete": "--yes"}
REQUEST_ID = "3f9c2a71d0be-0000002a"


@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(map(needs_aws, commands(page)))], ids=lambda p: p.stem
)
def test_the_commands_succeed(page, cloud, moto, push_image, tmp_path, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "samples", "samples")
    for model in ("my-model", "store/segment"):
        make_model(tmp_path / model, "puppet")
    moto.s3.create_bucket(Bucket="data")
    moto.s3.put_object(Bucket="data", Key="in/a.csv", Body=b"1,2\n")

    for command in filter(needs_aws, commands(page)):
        _, name, *arguments = shlex.split(command.replace("IMAGE", IMAGE))
        if "--summary" in arguments:
            event = {"time": format_time(datetime.now(UTC)), "level": "info", "event": "request"}
            event |= {"request_id": REQUEST_ID, "status": 200, "total_ms": 5, "queue_ms": 1}
            put_lines(moto, "/aws/sagemaker/Endpoints/seg", "a", [json.dumps(event)], now_ms())
        elif name == "invoke":  # moto fails on a photograph.
            reply = {"Body": StreamingBody(io.BytesIO(b"a"), 1), "ContentType": "image/png"}
            cloud.stub("sagemaker-runtime").add_response("invoke_endpoint", reply)
        elif name == "delete":
            moto.sagemaker.delete_endpoint(EndpointName=arguments[0])
        cloud.on_pause = interrupt if "--follow" in arguments else lambda: None
        cloud.actions.clear()
        cloud.run(name, *arguments, *ADDED.get(name, "").split())
        assert cloud.actions, command
        if name == "deploy":  # moto gives a stack's endpoint a name of its own, so we add ours.
            (config,) = moto.sagemaker.list_endpoint_configs()["EndpointConfigs"]
            moto.sagemaker.create_endpoint(
                EndpointName=arguments[arguments.index("--name") + 1],
                EndpointConfigName=config["EndpointConfigName"],
            )
