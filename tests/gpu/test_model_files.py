"""Models with no script, on one GPU, simulated or real."""

import io
import json

import pytest
import torch

from tests.local_handler import JSON, torchscript, write_files


class Tagger(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.bags = torch.nn.Embedding(50, 8), torch.nn.EmbeddingBag(20, 8)
        self.mix, self.head = torch.nn.Conv1d(3, 1, 1), torch.nn.Linear(8, 2)

    def forward(self, ids):
        return self.head(self.mix(self.words(ids[:, :3]))[:, 0] + self.bags(ids[:, 3:]))


def exported(module):
    stream = io.BytesIO()
    torch.export.save(torch.export.export(module, (torch.ones(1, 5, dtype=torch.int64),)), stream)
    return stream.getvalue()


@pytest.mark.parametrize(("name", "save"), [("model.pt", torchscript), ("model.pt2", exported)])
def test_a_model_file_answers_as_on_the_cpu_and_refuses_a_bad_id(
    serve, one_gpu, tmp_path, name, save
):
    torch.manual_seed(0)
    model, ids = Tagger().eval(), [[1, 49, 7, 19, 0]]
    server = serve(write_files(tmp_path, {name: save(model)}), environ=one_gpu)
    assert server.event("preloaded")["stage"] == "model"
    (worker,) = server.workers()
    for bad in ([[1, 50, 7, 19, 0]], [[-1, 2, 7, 19, 0]], [[1, 2, 7, 20, 0]], [[0.5] * 5]):
        assert server.post(json.dumps(bad), JSON).error["code"] == "bad_input", bad
    answer = torch.tensor(server.post(json.dumps(ids), JSON).json)
    torch.testing.assert_close(answer, model(torch.tensor(ids)), atol=5e-3, rtol=0)  # TF32.
    (after,) = server.wait_ready().workers()
    assert (after["pid"], after["device"]) == (worker["pid"], "cuda")
    assert after["memory"]["cuda_live_mb"] > 0
