"""Handlers and checkpoints as they were left by other servers and older libraries."""

import io
import pickle
import sys

import pytest
import torch
from PIL import Image

from stoker_handler._errors import LoadError
from stoker_handler._media_types import BINARY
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


# Telling the toolkit.


def test_an_import_alone_does_not_change_how_a_body_is_read(load, stand_in):
    model = load({"code/inference.py": "import transformers\n" + DESCRIBE} | stand_in)
    assert model.post({"a": 1}).json == ["dict", []]
    assert (
        model.post("hi", "text/plain").json
        == model.post("inputs\nhi", "text/csv").json
        == ["dict", []]
    )


@pytest.mark.parametrize(
    "source",
    [
        "import transformers\n" + DESCRIBE,
        DESCRIBE + "def model_fn(folder): import transformers",
        DESCRIBE + "def model_fn(folder): __import__('transformers')",
    ],
)
def test_a_body_that_the_toolkits_read_differently_needs_the_dialect(load, stand_in, source):
    files = {"code/inference.py": source} | stand_in
    model = load(files)
    for answer in (model.post([[1, 2]]), model.post(PHOTO.read_bytes(), "image/jpeg")):
        assert (answer.status, "STOKER_DIALECT" in answer.message) == (500, True)
    assert load(files, dialect="pytorch").post([[1, 2]]).json == ["Tensor", [1, 2]]
    assert load(files, dialect="huggingface").post([[1, 2]]).json == ["list", []]


@pytest.mark.parametrize(
    ("line", "dialect"),
    [
        ("def text_of(data): return data['inputs']", "huggingface"),
        ("def text_of(data): return data.pop('inputs', data)", "huggingface"),
        ("# It used to read data['inputs'].", "pytorch"),
        ("NOTE = \"data['inputs']\"", "pytorch"),
    ],
)
def test_code_tells_the_toolkit_and_comments_do_not(load, stand_in, line, dialect):
    files = {"code/inference.py": f"import transformers\n{DESCRIBE}{line}"} | stand_in
    assert load(files).handler.dialect == dialect


@pytest.mark.parametrize(
    ("more", "dialect", "expected"),
    [
        ("", "pytorch", 1),
        ("", "huggingface", ["1", JSON]),
        ("from stoker_handler import BadInput", "auto", 1),
        ("def model_warmup_fn(folder, model): pass", "auto", 1),
        ("def output_fn(result, accept): return b'1', accept", "auto", 1),
        ("def output_fn(result, accept): return '1', 'text/plain'", "auto", 1),
        ("def output_fn(result, accept): return [1], [2]", "auto", [[1], [2]]),
        ("", "auto", None),
    ],
)
def test_a_tuple_is_refused_only_where_the_toolkit_is_in_doubt(load, more, dialect, expected):
    files = {"code/inference.py": f"{TUPLE}\n{more}", "config.json": TRANSFORMERS_CONFIG}
    answer = load(files, dialect=dialect).post("1")
    assert answer.json == expected if expected else "STOKER_DIALECT" in answer.message


def test_variables_that_the_java_servers_hid_stay_hidden(load, monkeypatch):
    for name in ("DB_SECRET", "DB_SECRET_NAME"):
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("TS_BLACKLIST_ENV_VARS", ".*SECRET|.*PASS")
    source = "import os\nSEEN = [name for name in os.environ if name.startswith('DB_SECRET')]\n"
    model = load(f"{source}{NO_MODEL}def predict_fn(data, model): return SEEN")
    assert model.post({}).json == ["DB_SECRET_NAME"]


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


ECHOING = "class EndpointHandler(str):\n    def __call__(self, data): return repr(data)\n"
SOUND = {"inputs": "UklGRg==", "parameters": {}}


@pytest.mark.parametrize(
    ("environ", "sent", "expected"),
    [
        ({"HF_TASK": "audio-classification"}, [SOUND], "{'inputs': b'RIFF', 'parameters': {}}"),
        ({"HF_TASK": "audio-classification"}, [{"inputs": "UklGRg=="}], "{'inputs': 'UklGRg=='}"),
        ({"HF_TASK": "custom"}, [SOUND], repr(SOUND)),
        ({"HF_TASK": "image-to-text"}, [PHOTO.read_bytes(), BINARY], "{'inputs': <PIL.Image."),
        ({"HF_TASK": "custom"}, [b"RIFF", BINARY], "{'inputs': b'RIFF'}"),
        ({"DEFAULT_CONTENT_TYPE": JSON}, [{"inputs": 1}, None], "{'inputs': 1}"),
    ],
    ids=["sound", "no parameters", "no sound", "image", "bytes", "no type"],
)
def test_an_endpoint_handler_gets_what_its_toolkit_gave(load, monkeypatch, environ, sent, expected):
    for name, value in environ.items():
        monkeypatch.setenv(name, value)
    assert load({"handler.py": ECHOING}).post(*sent).json.startswith(expected)


def test_an_endpoints_other_variables_are_read(load, monkeypatch):
    monkeypatch.setenv("HF_DEFAULT_PIPELINE_NAME", "speech.py")
    monkeypatch.setenv("HF_TASK", "automatic-speech-recognition")
    monkeypatch.setenv("DEFAULT_ACCEPT", BINARY)
    model = load({"speech.py": ECHOING})
    assert model.post({"inputs": 1}).body == b"{'inputs': 1}"
    assert "in base64" in model.post(SOUND | {"inputs": "a path.wav"}).message


# Which code answers.

WRAPPER = "import handler\n" + DESCRIBE


@pytest.mark.parametrize(
    ("files", "dialect"),
    [
        ({"inference.py": "def label_of(score): pass  # def model_fn("}, "endpoints"),
        ({"code/inference.py": "from numpy import *"}, "endpoints"),
        ({"handler.py": "from real import *", "real.py": ECHOING}, "endpoints"),
        ({"handler.py": "from real import EndpointHandler", "real.py": ECHOING}, "endpoints"),
        ({"handler.py": b"\xef\xbb\xbf" + ECHOING.replace("\n", "\r\n").encode()}, "endpoints"),
        ({"code/inference.py": WRAPPER}, "pytorch"),
        ({"code/inference.py": DESCRIBE, "handler.py": "# No EndpointHandler."}, "pytorch"),
    ],
)
def test_the_file_that_defines_a_handler_answers(load, files, dialect):
    model = load({"model.pt": DOUBLE, "handler.py": ECHOING} | files)
    expected = "{'inputs': [1]}" if dialect == "endpoints" else ["dict", []]
    assert (model.handler.dialect, model.post({"inputs": [1]}).json) == (dialect, expected)


def test_between_two_handlers_only_the_dialect_chooses(load):
    files = {"code/inference.py": DESCRIBE, "handler.py": ECHOING}
    with pytest.raises(LoadError, match=r"inference\.py and .*handler\.py.*STOKER_DIALECT"):
        load(files)
    assert load(files, dialect="endpoints").post({"inputs": 1}).json == "{'inputs': 1}"
    assert load(files, dialect="pytorch").post({"inputs": 1}).json == ["dict", []]


@pytest.mark.parametrize(
    "files",
    [
        {"1/model.py": "class TritonPythonModel: ..."},
        {"predict.py": "import cog\nclass Predictor(cog.BasePredictor): ..."},
        {"src/endpoint.py": ECHOING},
        {"train.py": "def build():\n    def model_fn(features): ..."},
        {"handler.py": "class EndPointHandler: ..."},
        {"code/serve.py": "def model_fn(folder:"},
        {"code/inference.py": "", "code/serve.py": DESCRIBE},
        {"code/inference.py": "class Service:\n    def predict_fn(self, data, model): ..."},
        {"code/inference.py": "if __name__ == '__main__':\n    def predict_fn(data, model): ..."},
    ],
)
def test_bare_weights_answer_beside_a_handler_only_if_asked_to(load, files):
    with pytest.raises(LoadError, match=r"a handler, but Stoker would not call it.*STOKER_DIALECT"):
        load({"model.pt": DOUBLE} | files)
    assert load({"model.pt": DOUBLE} | files, dialect="pytorch").post([1]).json == [2]


def test_a_handler_that_is_not_valid_python_fails_with_its_own_error(load):
    with pytest.raises(SyntaxError):
        load({"model.pt": DOUBLE, "handler.py": ECHOING + "  oops("})


def test_a_handler_that_is_only_talked_about_stops_nothing(load):
    notes = '"""\ndef model_fn(folder): ...\nclass EndpointHandler: ...\n"""'
    assert load({"model.pt": DOUBLE, "train.py": notes}).post([1]).json == [2]


@pytest.mark.parametrize(
    ("files", "dialect", "named"),
    [
        ({"code/inference.py": DESCRIBE, "handler.py": ENDPOINT}, "pytorch", "handler.py"),
        ({"code/inference.py": DESCRIBE, "inference.py": DESCRIBE}, "auto", "inference.py"),
        ({"code/inference.py": DESCRIBE, "old.mar": ""}, "auto", "old.mar"),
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
