"""TorchScript and torch.export files, served with no script."""

import io
import shutil
import warnings

import numpy as np
import pytest
import torch

from stoker_handler._dialects.model_files import moves_whole
from stoker_handler._errors import LoadError
from tests.local_handler import CSV, NPY, npy, request, torchscript

torch.manual_seed(0)
NETWORK = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2)).eval()
ROWS = [[1.0, 2.0, 3.0], [-4.0, 5.0, 0.5], [0.0, 0.0, 7.0]]
ANY_ROWS = ({0: torch.export.Dim("rows")},)


class TwoWays(torch.nn.Module):
    def forward(self, a, b):
        return {"sum": a + b, "product": a * b}


class Centred(torch.nn.Module):
    def forward(self, x):
        return x - x.mean()


def exported(module, *example, **options):
    stream = io.BytesIO()
    torch.export.save(torch.export.export(module, example, **options), stream)
    return stream.getvalue()


def assert_close(answer, expected):
    torch.testing.assert_close(torch.tensor(answer.json), expected)


@pytest.fixture(scope="module", params=["model.pt", "network.pth", "model.pt2"])
def saved(request):
    if request.param.endswith(".pt2"):
        return {request.param: exported(NETWORK, torch.ones(2, 3), dynamic_shapes=ANY_ROWS)}
    return {request.param: torchscript(NETWORK)}


def test_a_saved_model_agrees_with_a_direct_call(load, saved):
    model, expected = load(saved), NETWORK(torch.tensor(ROWS))
    assert model.handler.can_preload
    assert_close(model.post(ROWS), expected)
    assert_close(model.post({"inputs": ROWS}), expected)
    assert_close(model.post("1,2,3", CSV), expected[:1])


@pytest.mark.parametrize("body", [[[1, 2]], ["text"], {"a": ROWS, "b": ROWS}, {}, "null"])
def test_an_input_that_does_not_fit_is_the_callers_fault(load, saved, body):
    assert load(saved).post(body).status == 400


def test_batched_answers_equal_unbatched_ones_and_a_bad_one_fails_alone(load, saved):
    model = load(saved, batch_size=8)
    requests = [request(ROWS[:2]), request([[1, 2]]), request(ROWS[2:]), request("1,2,3", CSV)]
    first, bad, second, third = model.batch(*requests)
    expected = NETWORK(torch.tensor(ROWS))
    assert (model.batch_size, bad.status) == (8, 400)
    for answer, rows in ((first, expected[:2]), (second, expected[2:]), (third, expected[:1])):
        assert_close(answer, rows)


def test_a_batch_takes_one_call_of_the_model(load):
    model = load({"model.pt": torchscript(NETWORK)}, batch_size=8)
    model.batch(*map(request, ROWS))
    with torch.profiler.profile() as profile:
        answers = model.batch(*map(request, ROWS))
    assert [event.name for event in profile.events()].count("aten::linear") == 2
    for answer, row in zip(answers, ROWS, strict=True):
        assert_close(answer, NETWORK(torch.tensor(row)))


def test_a_model_that_mixes_its_rows_is_not_batched(load, caplog):
    model = load({"model.pt": torchscript(Centred())}, batch_size=8)
    model.batch(request([[0, 2]]), request([[0, 2]]))
    answers = model.batch(request([[1, 3]]), request([[10, 30]]))
    assert [answer.json for answer in answers] == [[[-1, 1]], [[-10, 10]]]
    assert "one by one" in caplog.text


def test_a_model_exported_for_one_row_is_not_batched(load):
    model = load({"model.pt2": exported(NETWORK, torch.ones(1, 3))}, batch_size=8)
    for answer, row in zip(model.batch(*(request([row]) for row in ROWS)), ROWS, strict=True):
        assert_close(answer, NETWORK(torch.tensor([row])))


def test_an_object_gives_the_models_arguments_by_name(load):
    answer = load({"model.pt": torchscript(TwoWays())}).post({"b": [3], "a": [2]})
    assert answer.json == {"sum": [5], "product": [6]}


def test_an_exported_program_gets_its_arguments_in_their_order_and_types(load):
    program = exported(TwoWays(), torch.ones(1, dtype=torch.int64), kwargs={"b": torch.ones(1)})
    assert load({"m.pt2": program}).post({"b": [0.5], "a": [4]}).json == {
        "sum": [4.5],
        "product": [2],
    }


@pytest.mark.skipif(not shutil.which("g++"), reason="AOTInductor needs a C++ compiler")
@pytest.mark.xfail(torch.__version__ < "2.8", reason="its errors do not say why", strict=True)
@pytest.mark.filterwarnings("ignore")
def test_an_aotinductor_package_takes_any_rows_and_refuses_a_misfit(load, tmp_path):
    program = torch.export.export(NETWORK, (torch.ones(2, 3),), dynamic_shapes=ANY_ROWS)
    from torch._inductor import aoti_compile_and_package, config

    # Searching for vector instructions takes longer than the compilation.
    options = {"cpp.vec_isa_ok": False}
    if hasattr(config.aot_inductor, "precompile_headers"):
        options["aot_inductor.precompile_headers"] = False
    aoti_compile_and_package(
        program, package_path=str(tmp_path / "m.pt2"), inductor_configs=options
    )
    model, expected = (
        load({"m.pt2": (tmp_path / "m.pt2").read_bytes()}),
        NETWORK(torch.tensor(ROWS)),
    )
    assert_close(model.post(ROWS), expected)
    assert_close(model.post(npy(np.float64(ROWS[:1])), NPY), expected[:1])
    assert model.post([[1, 2]]).status == 400


def test_token_ids_in_json_reach_an_embedding_as_integers(load):
    embedding = torch.nn.Embedding(5, 2)
    model = load({"model.pt": torchscript(embedding)})
    assert_close(model.post([[1, 4]]), embedding(torch.tensor([[1, 4]])))
    assert [model.post(ids).status for ids in ([[1.5]], [[99]])] == [400, 400]


class Lookup(torch.nn.Module):
    """Gives 1 for id 257 alone, which bfloat16 would round to 256."""

    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding.from_pretrained(torch.eye(300)[:, 257:258].bfloat16())

    def forward(self, ids):
        return self.table(ids.long())


def test_ids_are_not_rounded_to_the_type_of_16_bit_weights(load):
    program = exported(Lookup(), torch.ones(1, dtype=torch.int64))
    for files in ({"model.pt": torchscript(Lookup())}, {"model.pt2": program}):
        model = load(files)
        assert model.post([257]).json == [[1]]
        model.post([257.5])  # Nor does a misfit teach that.
        assert model.post([257]).json == [[1]]


@pytest.mark.parametrize(
    "layer",
    ["Linear(2, 2)", "Conv1d(1, 1, 1)", "LSTM(2, 2)", "BatchNorm1d(1)", "LayerNorm(2)"],
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_floats_take_the_type_of_the_weights(load, layer, dtype):
    model = load(f"import torch\ndef model_fn(_): return torch.nn.{layer}.to(torch.{dtype})")
    expected = model.post([[[1, 2]]]).json
    assert model.post(npy(np.float64([[[1, 2]]])), NPY).json == expected


def test_a_call_that_is_tried_again_starts_from_the_same_input(load):
    model = load("""
        import torch
        class Shifted(torch.nn.Linear):
            def forward(self, x): return super().forward(x.sub_(1))
        def model_fn(_): return Shifted(1, 1).double()
    """)
    assert model.post([5]).json == model.post([5]).json


def test_a_number_that_would_arrive_as_another_is_refused(load):
    model = load({"m.pt2": exported(torch.nn.ReLU(), torch.ones(1, dtype=torch.int64))})
    assert model.post([2**53 + 1]).json == [2**53 + 1]
    assert "does not fit int64" in model.post([1.5]).message
    assert "Send them as integers" in model.post(npy(np.float32([2**24])), NPY).message
    assert model.post(npy(np.int64([2**24 + 1])), NPY).json == [2**24 + 1]
    model = load({"model.pt": torchscript(torch.nn.Linear(1, 1).half())})
    assert "too large for the model's torch.float16" in model.post([1e5]).message


def test_whatever_input_fn_gives_is_moved_to_the_models_device(load):
    source = """
        import torch
        class Where(torch.nn.Module):
            def forward(self, packed): return packed.data.device.type
        def model_fn(_): return Where()
        def input_fn(body, kind): return torch.nn.utils.rnn.pack_sequence([torch.ones(2)])
    """
    assert load(source, device="meta").post("1").json == "meta"


def test_a_frozen_module_is_known_not_to_move_to_a_gpu_whole():
    with warnings.catch_warnings(action="ignore"):
        module = torch.jit.script(NETWORK)
        assert moves_whole(module)
        assert not moves_whole(torch.jit.freeze(module))


def state_dict():
    stream = io.BytesIO()
    torch.save(NETWORK.state_dict(), stream)
    return stream.getvalue()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"model.pth": state_dict()}, "needs the model's code"),
        ({"model.pt": torchscript(NETWORK)[:900]}, "cut short"),
        ({"model.pt": "version https://git-lfs.github.com/spec/v1"}, "Git LFS pointer"),
        ({"a.pt": b"", "b.pt": b""}, "Sought code/inference.py.*found a.pt, b.pt"),
        ({}, "found nothing"),
    ],
)
def test_a_folder_with_no_usable_model_says_what_it_holds(load, files, message):
    with pytest.raises(LoadError, match=message):
        load(files)
