"""The upload itself. Only a real GPU copies while the host goes on, and so could show a race."""

from tests.local_handler import write_files

RANDOM_BYTES = """
    import os, torch
    SIZES = [1, 70 * 2**20 + 3, 4097, *[2**20 + 1] * 30, 100 * 2**20 - 5]  # Across every buffer.

    def pieces():
        generator = torch.Generator().manual_seed(5)
        for size in SIZES:
            yield torch.randint(256, [size], dtype=torch.uint8, generator=generator)

    def model_fn(model_dir):
        return [each.cuda() for each in pieces()]

    def transform_fn(model, body, content_type, accept):
        if body == "0":
            os._exit(1)
        pairs = zip(model, pieces(), strict=True)
        return sum(len(ours) for ours, plain in pairs if torch.equal(ours, plain.cuda())) >> 20
"""


def test_200_mb_of_random_bytes_arrive_in_every_worker(serve, one_gpu, tmp_path):
    server = serve(write_files(tmp_path, {"inference.py": RANDOM_BYTES}), environ=one_gpu)
    assert server.event("preloaded")["stage"] == "model"
    first, crash, second = (server.post(body, "application/json") for body in ("1", "0", "1"))
    assert (first.json, crash.status, second.json) == (200, 500, 200)
