"""Clients that owe nothing to Stoker's own .proto files. `make compat` and a benchmark use them."""

import tempfile
import zipfile
from functools import cache
from importlib.resources import files
from pathlib import Path

import grpc
from google.protobuf import descriptor_pb2, message_factory
from grpc_tools import protoc

from tests.harness import PATIENCE_S

SERVICE = "/org.pytorch.serve.grpc.inference.InferenceAPIsService"
SERVING, NOT_SERVING, SERVICE_UNKNOWN = b"\x08\x01", b"\x08\x02", b"\x08\x03"


def compile_protos(folder, *options):
    with tempfile.NamedTemporaryFile() as output:
        assert protoc.main(["protoc", f"-I{folder}", f"-o{output.name}", *options]) == 0
        return descriptor_pb2.FileDescriptorSet.FromString(output.read())


@cache
def torchserve_message(name):
    """From the file that TorchServe ships in its jar."""
    sources = ["inference.proto", "google/rpc/status.proto"]
    (jar_path,) = Path(str(files("ts"))).glob("frontend/*.jar")
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(jar_path) as jar:
        jar.extractall(folder, sources)
        standard = Path(protoc.__file__).with_name("_proto")
        compiled = compile_protos(folder, f"-I{standard}", "--include_imports", sources[0])
    return message_factory.GetMessages(compiled.file)[f"org.pytorch.serve.grpc.inference.{name}"]


def prediction_request(model, inputs, **fields):
    return torchserve_message("PredictionsRequest")(model_name=model, input=inputs, **fields)


class Client:
    """Of TorchServe's service, and of the health service, whose verdicts it leaves as bytes."""

    def __init__(self, address):
        options = {"grpc.enable_http_proxy": 0, "grpc.max_receive_message_length": -1}
        options |= {"grpc.use_local_subchannel_pool": 1, "grpc.max_reconnect_backoff_ms": 100}
        self.channel = grpc.insecure_channel(address, list(options.items()))
        request, reply = map(torchserve_message, ("PredictionsRequest", "PredictionResponse"))
        codecs = request.SerializeToString, reply.FromString
        self.unary = self.channel.unary_unary(f"{SERVICE}/Predictions", *codecs)
        self.stream = self.channel.unary_stream(f"{SERVICE}/StreamPredictions", *codecs)
        self.sequence = self.channel.stream_stream(f"{SERVICE}/StreamPredictions2", *codecs)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.channel.close()

    def call(self, method, data=b"", timeout=PATIENCE_S, **options):
        return self.channel.unary_unary(method)(data, timeout, **options)

    def ping(self, **options):
        reply = self.call(f"{SERVICE}/Ping", **options)
        return torchserve_message("TorchServeHealthResponse").FromString(reply).health

    def predict(self, model, inputs, timeout=PATIENCE_S, metadata=None, **fields):
        request = prediction_request(model, inputs, **fields)
        return self.unary(request, timeout, metadata).prediction

    def check(self, service="", **options):
        return self.call("/grpc.health.v1.Health/Check", _question(service), **options)

    def watch(self, service=""):
        watch = self.channel.unary_stream("/grpc.health.v1.Health/Watch")
        return watch(_question(service), PATIENCE_S)


def _question(service):
    return b"\n%c%b" % (len(service), service.encode())
