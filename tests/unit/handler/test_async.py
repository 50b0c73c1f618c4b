"""`async def` in each dialect, and what a batch may not do with a session."""

import pytest

from tests.local_handler import request, torchserve_files

SCRIPT = """
    import asyncio, functools

    def logged(function):
        return functools.wraps(function)(lambda *arguments: function(*arguments))

    def model_fn(model_dir):
        return None

    async def words():
        for word in "ab":
            await asyncio.sleep(0)
            yield word
"""
ENDPOINT = """
    class EndpointHandler:
        def __init__(self, path): ...

        async def __call__(self, data):
            return ["a", "b"]
"""
TORCHSERVE = """
    async def handle(data, context):
        return data and ["ab"]
"""


def script(*lines):
    return SCRIPT + "".join(f"\n    {line}" for line in lines)


@pytest.mark.parametrize(
    ("files", "body"),
    [
        (script("@logged", "async def predict_fn(data, model): return 'a'"), b'"a"'),
        (script("async def transform_fn(model, body, kind, accept): return words(), kind"), b"ab"),
        (
            script(
                "async def predict_fn(data, model): return words()",
                "def output_fn(prediction, accept): return '-'.join(prediction)",
            ),
            b"a-b",
        ),
        (
            script(
                "def predict_fn(data, model): return words()",
                "async def output_fn(prediction, accept):",
                "    async for word in prediction: yield word.upper()",
            ),
            b"AB",
        ),
        (script("async def batch_predict_fn(items, model): return [7 for _ in items]"), b"7"),
        ({"handler.py": ENDPOINT}, b'["a","b"]'),
        (torchserve_files(TORCHSERVE), b"ab"),
    ],
)
def test_it_is_awaited(load, files, body):
    model = load(files)
    reply = model.post({"inputs": 1} if "handler.py" in files else [1]).body
    assert (reply if isinstance(reply, bytes) else b"".join(reply)).replace(b" ", b"") == body
    assert model.handler.is_async


def test_a_batch_has_no_session_even_with_one_request(load):
    model = load(script("def batch_predict_fn(items, model, context): return [context.session]"))
    with pytest.raises(RuntimeError, match="A batch has no one session"):
        model.batch(request([1]))
