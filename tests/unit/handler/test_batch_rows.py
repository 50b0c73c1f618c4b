"""The built-in readers in a batch transform, given a file's rows as SageMaker would send them."""

import pytest

from stoker_handler._tables import LAYOUT_HEADER
from tests.local_handler import CSV, JSON, JSON_LINES

TEXT = "text/plain"
NO_MODEL = "import json\ndef model_fn(model_dir): pass\ndef predict_fn(data, model): "
SUMS = NO_MODEL + "return data.sum(-1)"
LENGTHS = NO_MODEL + (
    "\n    texts = data['inputs']"
    "\n    return [{'n': len(t)} for t in ([texts] if isinstance(texts, str) else texts)]"
)


@pytest.fixture(autouse=True)
def in_batch(monkeypatch):
    monkeypatch.setenv("SAGEMAKER_BATCH", "true")


@pytest.mark.parametrize(
    ("body", "content_type", "accept", "reply"),
    [
        ("1,2\r\n3,4\r\n", CSV, None, "3.0\n7.0\n"),
        ("\n1,2\n,\n# note\n3,4\n\n", CSV, None, "\n3.0\n\n\n7.0\n\n"),
        ("sep=;\na;b\n1,5;2\n", CSV, None, "\noutput\n3.5\n"),
        ("a,b\n1,2", CSV, JSON_LINES, "\n3.0\n"),
        ("1,2,\n3,4,\n", CSV, None, "3.0\n7.0\n"),
        ("\n", CSV, None, "\n"),
        ("1,2\n3,4\n", f"{CSV}; header=present", None, "3.0\n7.0\n"),
        ("0,1\n3,4\n", f"{CSV}; header=present", None, "output\n7.0\n"),
        ("[1, 2]\n \n[3, 4]\n", JSON_LINES, None, "3.0\n\n7.0\n"),
        ("\n", JSON_LINES, None, "\n"),
    ],
)
def test_each_row_of_numbers_gets_a_line(load, body, content_type, accept, reply):
    assert load(SUMS).post(body, content_type, accept).body == reply.encode()


@pytest.mark.parametrize(
    ("body", "layout", "message"),
    [
        ("1,2,\n", None, "Line 1, column 3: the field is empty."),
        ("1,2,\n3,4,\n", "Line; columns=3", "Line 1, column 3: the field is empty."),
        ("1,2,\n3,4,5\n", None, "Line 1 has nothing in the last column, but line 2 has."),
        ("1,2\n", "Line; columns=3", "Line 1 has 2 fields, but most of the file's lines have 3."),
        ("a,b\n1,2\n", "Line; header=absent", "Line 1, column 1: 'a' is not a number."),
    ],
)
def test_a_row_that_may_lack_a_value_is_refused(load, body, layout, message):
    assert load(SUMS).post(body, CSV, headers={LAYOUT_HEADER: layout}).message == message


def test_a_result_with_too_few_or_too_many_lines_is_an_error(load):
    model = load(NO_MODEL + "return [{'a': 1}, {'a': 2}]")
    assert model.post("1\n2", CSV, CSV).body == b"1\n2\n"
    assert "makes 2 lines, but 3 came in" in model.post("1\n2\n3", CSV, CSV).message
    model = load(NO_MODEL + "return list(map(json.loads, data['inputs']))", dialect="huggingface")
    assert model.post('inputs\n"[1, 2]"\n', CSV).body == b"output_0,output_1\n1,2\n"
    assert "makes 4 lines, but 3" in model.post('inputs\n"""a\\nb"""\n2\n', CSV).message


def test_each_row_of_text_gets_a_line(load):
    model = load(LENGTHS, dialect="huggingface")
    assert model.post('inputs\nab\n\n"c\nd"\n', CSV).body == b"n\n2\n\n3\n"
    assert model.post("inputs\nab\n", CSV, JSON_LINES).body == b'\n{"n":2}\n'
    assert "first request alone" in model.post("ab\nc\n", CSV).message


def test_plain_text_is_split_as_the_job_says_and_never_by_a_guess(load, monkeypatch):
    model, text = load(LENGTHS, dialect="huggingface"), "a\r\n\nb\rc\n"
    assert "TRANSFORM_SPLIT_TYPE" in model.post(text, TEXT).message
    assert model.post("ab\n", TEXT).json == [{"n": 3}]
    monkeypatch.setenv("TRANSFORM_SPLIT_TYPE", "None")
    assert model.post(text, TEXT).json == [{"n": 8}]
    monkeypatch.setenv("TRANSFORM_SPLIT_TYPE", "Line")
    assert model.post(text, TEXT, JSON).body == b'[{"n":1}]\n\n[{"n":3}]\n'
    assert model.post(text, TEXT, CSV).body == b"1\n\n3\n"
