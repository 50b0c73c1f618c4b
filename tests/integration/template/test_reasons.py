"""What keeps a load from being forked, and what the reason then tells its author."""

from tests.local_handler import write_files

TOKENIZES = """
    import os
    from tokenizers import Tokenizer, models
    def model_fn(model_dir):
        words = Tokenizer(models.WordLevel({"?": 0, "yes": 1}, unk_token="?"))
        return words, words.encode_batch(["yes"])[0].ids
    def transform_fn(model, body, content_type, accept):
        same = [each.ids == model[1] for each in model[0].encode_batch(["yes", "no"] * 50)]
        return [sum(same), os.environ.get("TOKENIZERS_PARALLELISM")]
"""


def test_a_load_that_tokenizes_is_forked_and_its_workers_keep_the_users_choice(serve, tmp_path):
    write_files(tmp_path, {"inference.py": TOKENIZES})
    server = serve(tmp_path, environ={"TOKENIZERS_PARALLELISM": "true"})
    assert server.event("preloaded")["stage"] == "model"
    assert server.post(b"").json == [50, "true"]
