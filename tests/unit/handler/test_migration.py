"""Handlers and checkpoints as they were left by other servers and older libraries."""

import io
import pickle
import sys

import pytest
import torch
from PIL import Image

from stoker_handler._errors import LoadError
from tests.harness import PHOTO
from tests.local_handler import JSON, NPY, request, torchserve_files
from tests.unit.handler.test_scripts import DESCRIBE, DOUBLE, NO_MODEL, TRANSFORMERS_CONFIG

ENDPOINT = """
    import math
    from helper import NAME
    class EndpointHandler:
        def __init__(self, path=""):
            self.files = len(path) > 0
        def __call__(self, data):
            return {NAME: repr(data.pop("inputs"))[:16], "nan": math.nan, **data}
"""
TUPLE = DESCRIBE + "def input_fn(a, b): pass\ndef output_fn(result, accept): return '1', accept"


@pytest.fixture
def stand_in(monkeypatch):
    """A model's own `transformers`, which is quicker to import than the real one."""
    monkeypatch.delitem(sys.modules, "transformers", raising=False)
    return {"code/transformers.py": "__version__ = '5.1.0'"}


@pytest.mark.parametrize(
    ("program", "files"),
    [
        ("pack.entry", {"code/pack/__init__.py": "", "code/pack/entry.py": "from .real import *"}),
        ("pack.real.py", {}),
    ],
)
def test_the_script_may_be_a_packages_module(load, monkeypatch, program, files):
    monkeypatch.setenv("SAGEMAKER_PROGRAM", program)
    files = {"code/pack/__init__.py": "", "code/pack/real.py": DESCRIBE} | files
    assert load(files).post({}).json == ["dict", []]


def test_the_script_may_be_installed(load, monkeypatch, tmp_path):
    monkeypatch.setenv("SAGEMAKER_PROGRAM", "installed_handler")
    (tmp_path / "installed_handler.py").write_text(DESCRIBE)
    monkeypatch.syspath_prepend(tmp_path)
    assert load({"weights": ""}).post({}).json == ["dict", []]
    del sys.modules["installed_handler"]


def test_a_child_python_can_import_the_handlers_modules(load):
    source = NO_MODEL + (
        "import subprocess, sys\n"
        "def predict_fn(data, model):\n"
        "    return subprocess.check_output([sys.executable, '-Pc', 'import tool'], cwd='/')"
    )
    assert load({"code/inference.py": source, "code/tool.py": "print(7)"}).post({}).body == b"7\n"


# Guessing the toolkit.


def test_an_import_alone_does_not_change_how_a_body_is_read(load, stand_in, caplog):
    model = load({"code/inference.py": "import transformers\n" + DESCRIBE} | stand_in)
    assert model.post({"a": 1}).json == ["dict", []]
    assert (
        model.post("hi", "text/plain").json
        == model.post("inputs\nhi", "text/csv").json
        == ["dict", []]
    )
    assert not caplog.messages
    assert model.post([[1, 2]]).json == model.post([[1, 2]]).json == ["Tensor", [1, 2]]
    (warning,) = caplog.messages
    assert "STOKER_DIALECT" in warning


def test_a_script_that_looks_for_inputs_gets_them(load, stand_in):
    source = f"import transformers\n{NO_MODEL}def predict_fn(data, model): return data['inputs']"
    assert load({"code/inference.py": source} | stand_in).post("hi", "text/plain").json == "hi"


@pytest.mark.parametrize(
    ("files", "dialect", "warnings"),
    [
        ({"config.json": TRANSFORMERS_CONFIG}, "auto", 1),
        ({"config.json": TRANSFORMERS_CONFIG}, "pytorch", 0),
        ({}, "auto", 0),
    ],
)
def test_a_tuple_draws_a_warning_only_where_the_toolkit_is_in_doubt(
    load, stand_in, caplog, files, dialect, warnings
):
    model = load({"code/inference.py": TUPLE} | files, dialect=dialect)
    assert model.post("1").json == model.post("1").json == 1
    assert len(caplog.messages) == warnings


# Inference Endpoints.


def test_an_endpoint_handler_answers_in_place_of_the_default_pipeline(load, monkeypatch):
    monkeypatch.setenv("HF_TASK", "text-classification")
    files = {
        "handler.py": ENDPOINT,
        "helper.py": "NAME = 'got'",
        "config.json": TRANSFORMERS_CONFIG,
    }
    model = load(files)
    assert model.handler.dialect == "endpoints"
    assert model.post({"inputs": "a", "k": 1}).json == {"got": "'a'", "nan": None, "k": 1}
    assert model.post(PHOTO.read_bytes(), "image/jpeg").json["got"] == "<PIL.Image.Image"
    assert model.post({"text": "a"}).status == 400
    with_query = request({"inputs": 1})
    with_query.query = "top_k=2&sample=true&name=x"
    assert model.batch(with_query)[0].json["parameters"] == {
        "top_k": 2,
        "sample": True,
        "name": "x",
    }


@pytest.mark.parametrize(
    ("files", "dialect", "named"),
    [
        ({"code/inference.py": DESCRIBE, "handler.py": ENDPOINT}, "auto", "handler.py"),
        ({"code/inference.py": DESCRIBE, "inference.py": DESCRIBE}, "auto", "inference.py"),
        ({"code/inference.py": DESCRIBE, "old.mar": ""}, "auto", "old.mar"),
        ({"model.pt": DOUBLE, "handler.py": ENDPOINT}, "pytorch", "handler.py"),
        ({"model.pt": DOUBLE, "1/model.py": "class TritonPythonModel: ..."}, "auto", "model.py"),
        (
            torchserve_files("def handle(d, c): ...") | {"code/inference.py": DESCRIBE},
            "auto",
            "inference.py",
        ),
        ({"code/inference.py": "from real import *", "code/real.py": DESCRIBE}, "auto", None),
    ],
)
def test_no_handler_is_passed_over_in_silence(load, caplog, files, dialect, named):
    load(files, dialect=dialect)
    passed_over = [
        text.split()[0].rpartition("/")[2] for text in caplog.messages if "looks" in text
    ]
    assert passed_over == ([named] if named else [])


# Old checkpoints and libraries.

NET = "class Net:\n    answer = 7\n"
UNPICKLE = """
import pickle
def model_fn(folder): return pickle.load(open(folder + "/model.pkl", "rb"))
def predict_fn(data, model): return model.answer
"""
PICKLED_IN_MAIN = {
    "model.pkl": b"c__main__\nNet\n" + pickle.EMPTY_TUPLE + pickle.REDUCE + pickle.STOP
}


@pytest.mark.parametrize("first_lines", [NET, "import network"])
def test_a_class_that_was_pickled_from_main_is_found_among_the_handlers(load, first_lines):
    files = {"code/inference.py": first_lines + UNPICKLE, "code/network.py": NET}
    assert load(files | PICKLED_IN_MAIN).post({}).json == 7


def test_the_script_that_pickled_a_class_can_be_named(load, monkeypatch):
    files = {"code/inference.py": UNPICKLE, "code/train.py": NET} | PICKLED_IN_MAIN
    with pytest.raises(LoadError, match="STOKER_MAIN_MODULE"):
        load(files)
    monkeypatch.setenv("STOKER_MAIN_MODULE", "train")
    assert load(files).post({}).json == 7


def test_a_whole_pickled_model_loads_with_the_variable_that_its_error_names(load, monkeypatch):
    torch.save(torch.nn.Identity(), saved := io.BytesIO())
    source = "import torch\ndef model_fn(folder): return torch.load(folder + '/m.pth')"
    files = {"code/inference.py": source, "m.pth": saved.getvalue()}
    with pytest.raises(LoadError, match="set TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1"):
        load(files)
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    with pytest.warns(UserWarning):
        assert load(files).post([1]).json == [1]


@pytest.mark.parametrize(
    ("source", "remedy"),
    [
        ("from transformers import AdamW", r"transformers==4\.49\.0"),
        ("import transformers.deepspeed", r"transformers==4\.49\.0"),
        ("raise ModuleNotFoundError('no', name='peft')", "--huggingface"),
    ],
)
def test_a_handler_for_the_hugging_face_image_is_told_what_it_needs(load, stand_in, source, remedy):
    with pytest.raises(LoadError, match=remedy):
        load({"code/inference.py": source} | stand_in)


# Bodies.


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("where", ["input_fn", "predict_fn"])
def test_a_truncated_image_is_the_callers_fault_wherever_it_is_decoded(load, format, where):
    Image.open(PHOTO).save(saved := io.BytesIO(), format)
    model = load(f"""
        import io
        from PIL import Image
        def model_fn(folder): pass
        def input_fn(body, kind):
            image = Image.open(io.BytesIO(body))
            return image.convert("RGB") if {where == "input_fn"} else image
        def predict_fn(image, model): return image.resize((2, 2)).size
    """)
    assert model.post(saved.getvalue()[:5000], "image/x-image").status == 400


def test_the_sdks_default_accept_with_a_dict_names_the_deserializer(load):
    model = load(NO_MODEL + "def predict_fn(data, model): return data")
    answer = model.post({"a": 1}, JSON, NPY)
    assert answer.status == 406
    assert "JSONDeserializer" in answer.message
