"""What goes into an image or an upload, and what stays behind."""

import tarfile

import pytest

from stoker_aws import AwsError, ModelData
from stoker_handler._packing import CannotPack, Selection
from tests.local_handler import write_files, zip_of

KEY = "-----BEGIN OPENSSH PRIVATE KEY-----\nmade up\n"


def taken(folder):
    return {path.relative_to(folder).as_posix() for path in Selection(folder).files()}


@pytest.mark.parametrize(
    ("rules", "left_out"),
    [
        ("*.md", {"a.md"}),
        ("**/*.md", {"a.md", "docs/b.md", "docs/old/c.md"}),
        ("# docs\n/docs/\n!docs/old", {"docs/b.md"}),
        ("\ufeff./docs/*\r\n", {"docs/b.md", "docs/old/c.md"}),
        ("*\n!docs\n*/old", {"a.md", "a.mdx", "docs/old/c.md"}),
        ("[a-b].md?", {"a.mdx"}),
        ("old", set()),
    ],
)
def test_dockerignore_is_read_as_docker_reads_it(tmp_path, rules, left_out):
    names = {"a.md", "a.mdx", "docs/b.md", "docs/old/c.md"}
    write_files(tmp_path, dict.fromkeys(names, "") | {".dockerignore": rules.encode()})
    assert taken(tmp_path) == names - left_out | {".dockerignore"}


def test_a_secret_is_left_out_and_named_unless_a_line_asks_for_just_it(tmp_path):
    secrets = dict.fromkeys([".env", "code/.env.local", ".aws/config", "code/prod.env"], "A=1")
    secrets |= {"deploy.key": KEY, "code/token.txt": "hf_" + "a" * 34}
    others = {".env.example": "", "credentials/a.py": "", "tls.py": KEY, "tokens.json": "{}"}
    write_files(tmp_path, secrets | others)
    assert taken(tmp_path) == set(others)
    (note,) = ModelData(str(tmp_path)).notes
    assert all(name.removesuffix("config") in note for name in secrets)
    (tmp_path / ".dockerignore").write_text("!code\n!*.key\n!.env")
    assert taken(tmp_path) == {*others, ".env", ".dockerignore"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "line",
    [
        "--index-url https://me:pass@example.com/simple",
        "  --extra-index-url=https://me:pass@example.com/simple",
        "tool@git+https://me:pass@example.com/tool",
        f"git+https://github_pat_{'a' * 82}@example.com/tool",
    ],
)
def test_a_password_in_requirements_is_found_however_they_were_saved(tmp_path, line, encoding):
    write_files(tmp_path, {"code/requirements.txt": f"{line}\r\nnumpy\r\n".encode(encoding)})
    with pytest.raises(CannotPack, match="it holds a secret"):
        taken(tmp_path)


def test_the_hubs_notes_on_a_download_are_no_secret(tmp_path):
    write_files(tmp_path, {".huggingface/download/a.metadata": "1", ".huggingface/token": "1"})
    assert taken(tmp_path) == {".huggingface/download/a.metadata"}


@pytest.mark.parametrize("rule", ["code", "weights"])
def test_a_model_is_never_packed_without_its_script_or_weights(tmp_path, rule):
    write_files(tmp_path, {"code/inference.py": "", "weights/a.pt": "", ".dockerignore": rule})
    with pytest.raises(CannotPack, match=f"The model needs {rule}/.* is in .dockerignore"):
        taken(tmp_path)


def test_an_archive_that_holds_a_secret_is_not_uploaded(tmp_path):
    write_files(tmp_path, {"m/.env": "A=1", "m.mar": zip_of({"key.pem": KEY})})
    with tarfile.open(tmp_path / "m.tar.gz", "w:gz") as tar:
        tar.add(tmp_path / "m", ".")
    for archive, name in (("m.tar.gz", ".env"), ("m.mar", "key.pem")):
        with pytest.raises(AwsError, match=f"{name}, in .* looks like a secret"):
            ModelData(str(tmp_path / archive))
