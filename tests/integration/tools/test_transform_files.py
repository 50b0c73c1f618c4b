"""Files as people save them, through the built-in readers, in requests of every size."""

import pytest

from stoker.tools.transform import Container, Runner, make_plan
from stoker_aws import Job
from tests.local_handler import write_files

LINES = {"split_type": "Line", "assemble_with": "Line"}
CSV = LINES | {"content_type": "text/csv", "accept": "text/csv"}
JOIN = CSV | {"input_filter": "$[1:]", "join_source": "Input", "output_filter": "$[0,-1]"}
TEXT = LINES | {"content_type": "text/plain"}
SUMS = "def predict_fn(rows, model): return rows.sum(-1)"
WORDS = """
def predict_fn(data, model):
    texts = data["inputs"]
    return len(texts.split()) if isinstance(texts, str) else [len(t.split()) for t in texts]
"""


@pytest.fixture(scope="module")
def start(serve_for_module, tmp_path_factory):
    def start(source, dialect):
        script = {"code/inference.py": f"def model_fn(model_dir): pass\n{source}"}
        return serve_for_module(write_files(tmp_path_factory.mktemp("m"), script), dialect=dialect)

    return start


@pytest.fixture(scope="module")
def sums(start):
    return start(SUMS, "pytorch")


@pytest.fixture(scope="module")
def words(start):
    return start(WORDS, "huggingface")


@pytest.fixture(params=[(False, 0), (False, 36), (True, 0)], ids=["whole", "cut", "single"])
def transform(request, tmp_path):
    def transform(server, data, options):
        """The output, or the failure."""
        (tmp_path / "f").write_bytes(data.encode() if isinstance(data, str) else data)
        job = Job(str(tmp_path / "f"), str(tmp_path / "out"), **options)
        runner = Runner(job, make_plan(job, False), Container(server.url, job))
        is_single, limit_bytes = request.param
        runner.parameters = runner.parameters._replace(
            is_single=is_single, max_payload_bytes=limit_bytes
        )
        ((_, _, failure),) = runner.run(lambda done_bytes: None)
        return failure.describe("f") if failure else (tmp_path / "out/f.out").read_text()

    return transform


ROWS = "1,2.5,3\n4,5,6\n7,8,9\n" * 3
SCORES = "6.5\n15.0\n24.0\n" * 3


@pytest.mark.parametrize(
    ("data", "output"),
    [
        (ROWS + "\n,,\n\n", SCORES),
        (ROWS.replace("\n", ",\r\n"), SCORES),
        (ROWS.replace("\n", "\r"), SCORES),
        (ROWS.replace(",", "\t").encode("utf-16"), SCORES),
        (f"\ufeff{ROWS}\ufeff{ROWS}", SCORES * 2),
        ("sep=;\n" + ROWS.replace(",", ";").replace(".", ","), SCORES),
        (f"{ROWS}\n,,\n{ROWS}", f"{SCORES}\n\n{SCORES}"),
        (f"a,größe,c\n{ROWS}".encode("cp1252"), f"output\n{SCORES}"),
        (f"\na,b,c\n{ROWS}", f"\noutput\n{SCORES}"),
        ("0.5;1\n1.250;1\n", "1.5\n2.25\n"),
    ],
)
def test_numbers_get_their_scores(transform, sums, data, output):
    assert transform(sums, data, CSV) == output


@pytest.mark.parametrize(
    ("data", "output"),
    [
        ("id,a,b\n" + "7,1,2\n\n" * 9, "id,output\n" + "7,3.0\n" * 9),
        ("id;a\r" + "7;1,5\r" * 9, "id;output\n" + "7;1,5\n" * 9),
        ("é\t1\t2\t\r\n".encode("utf-16"), "é\t3.0\n"),
        ('"Lee\nAl",1,2\n' * 4, '"Lee\nAl",3.0\n' * 4),
    ],
)
def test_ids_are_joined_to_their_scores(transform, sums, data, output):
    assert transform(sums, data, JOIN) == output


@pytest.mark.parametrize(
    ("data", "options", "output"),
    [
        ("inputs\n" + 'good\n"not,\ngood"\n' * 4, CSV, "output\n" + "1\n2\n" * 4),
        ("id;inputs\n" + "7;well, no\n" * 4, JOIN, "id;output\n" + "7;2\n" * 4),
        ("good\r\n\r\nnot good\r\n" * 4, TEXT, "1\n\n2\n" * 4),
        ("good\rnot good\r".encode("utf-16"), TEXT, "1\n2\n"),
        ("not\ngood\n", {"content_type": "text/plain"}, "2"),
    ],
)
def test_sentences_get_their_scores(transform, words, data, options, output):
    assert transform(words, data, options) == output


@pytest.mark.parametrize(
    ("data", "options", "failure"),
    [
        (f"{ROWS}1,2,\n", CSV, "f, record 10: 400 bad_input: Line 10, column 3: the field is"),
        (f"1,2\n{ROWS}", CSV, "f, record 1: 400 bad_input: Line 1 has 2 fields"),
        (f"{ROWS}x,y,z\n{ROWS}", CSV, "f, record 10: 400 bad_input: Line 10, column 1: 'x'"),
        (f"a,b,c\n\n{ROWS}1,x,3\n", CSV, "f, record 12: 400 bad_input: Line 12, column 2: 'x'"),
        (f"a,b,c\nkg,m,s\n{ROWS}", CSV, "f, record 2: 400 bad_input: Line 2, column 1: 'kg'"),
        (f"a,b,c\n1,2\n{ROWS}", CSV, "f, record 2: 400 bad_input: Line 2 has 2 fields"),
        (f"0,1,2\n{ROWS}", CSV, "f, record 1: 400 bad_input: Line 1 may be data"),
        (f"{ROWS}7,,\n", JOIN, "f, record 10: 400 bad_input: Line 10, column 1: the field is"),
    ],
)
def test_a_bad_row_of_numbers_is_named(transform, sums, data, options, failure):
    assert transform(sums, data, options).startswith(failure)


@pytest.mark.parametrize(
    ("data", "options", "advice"),
    [
        (f"Sales,,\n\na,b,c\n{ROWS}", CSV, "The numbers begin at row 4."),
        (f"Sales,,\n\na,b,c\n{ROWS}", JOIN, "The numbers begin at row 4."),
        (f"Sales\na,b,c\n{ROWS}", JOIN, "The numbers begin at row 3."),
        (f"a,b,c\nkg,m,s\n{ROWS}", CSV, "The numbers begin at row 3."),
        (f"{ROWS}7,x,1\n", JOIN, "Columns are counted after --input-filter."),
    ],
)
def test_a_failure_says_what_only_the_whole_file_shows(transform, sums, data, options, advice):
    assert advice in transform(sums, data, options)


def test_a_bad_sentence_is_named_and_not_its_header(transform, words):
    said = transform(words, "inputs\n" + "fine\n" * 8 + "well, no\nfine\n", CSV)
    assert said.startswith("f, record 10: 400 bad_input: Line 10 has 2 fields, but line 1 has 1.")
