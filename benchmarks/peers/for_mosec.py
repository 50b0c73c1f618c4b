import os

import mosec

BATCH_SIZE = int(os.environ["BENCH_BATCH_SIZE"])


class Worker(mosec.Worker):
    def __init__(self):
        import workloads  # Here, so that only the worker imports torch.

        self.work = workloads.load()

    def deserialize(self, data):
        return self.work.decode(data)

    def forward(self, data):
        return self.work.predict(data) if BATCH_SIZE > 1 else self.work.predict([data])[0]

    def serialize(self, data):
        return self.work.encode(data)


class Decoder(Worker):
    """The first of two stages, where a workload's decoding is worth a process of its own."""

    def forward(self, data):
        return data


if __name__ == "__main__":
    server = mosec.Server()
    wait_ms = int(os.environ["BENCH_BATCH_DELAY_MS"])
    if os.environ["BENCH_WORKLOAD"] == "twosteps":
        server.append_worker(Decoder, num=2, route="/invocations")
    server.append_worker(
        Worker, max_batch_size=BATCH_SIZE, max_wait_time=wait_ms, route="/invocations"
    )
    server.run()
