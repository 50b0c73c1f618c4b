import time

from ts.handler_utils.micro_batching import MicroBatching
from ts.torch_handler.base_handler import BaseHandler


class Handler(BaseHandler):
    def initialize(self, context):
        self.batching = MicroBatching(self, 1)

    def handle(self, data, context):
        return self.batching(data, context)

    def preprocess(self, data):
        return [row["body"] for row in data]

    def inference(self, bodies):
        time.sleep(bodies[0].get("sleep_s", 0))
        return [{"n": body["n"]} for body in bodies]

    def postprocess(self, results):
        return results
