"""Which of a model folder's files may go into an image or an upload."""

import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePosixPath
from posixpath import normpath

from stoker_handler._layout import MANIFEST, find_endpoint_handler, find_script
from stoker_handler._text import encoding_of

IGNORE_FILE = ".dockerignore"
MOST_SECRET_BYTES = 2**16  # A larger file is not searched.

_CLUTTER = frozenset((".git", ".venv", "__pycache__", ".ipynb_checkpoints", ".DS_Store"))
_SECRET_NAME = re.compile(
    r"""(^|/)(
        [^/]*\.env | \.env[.-](?!example$|sample$|template$)[^/]* | \.envrc
        | \.(aws|azure|docker|gnupg|kaggle|kube|ssh) | \.config/(gcloud|gh)
        | [._]netrc | \.(boto|git-credentials|npmrc|pgpass|pypirc|s3cfg) | pip\.(conf|ini)
        | id_(rsa|dsa|ecdsa|ed25519) | [^/]*\.(p12|pfx|tfstate) | [^/]*accessKeys\.csv
        | \.?huggingface/(token|stored_tokens)
    )(/|$)
    | (^|/)(credentials(\.json)? | secrets\.(json|toml|ya?ml) | kaggle\.json)$""",
    re.VERBOSE,
)
_SECRET_TEXT = re.compile(
    rb"-----BEGIN [A-Z ]*PRIVATE KEY-----"
    rb"|(?i:aws_secret_access_key)\W{1,5}[\w/+]{40}"
    rb"|\b(hf_[A-Za-z]{34}|gh[opsu]_\w{36}|github_pat_\w{82})\b"
)
# In a list of requirements. A variable, as in ${TOKEN}, is no password.
_PASSWORD_IN_URL = re.compile(
    rb"(?m)^[ \t]*(-|[^\s@#]+ ?@|git\+|http)[^#\n]*://[^/\s:@]*:[^/\s@$][^/\s@]*@"
)
_WEIGHTS_SUFFIXES = (".bin", ".ckpt", ".mar", ".onnx", ".pt", ".pt2", ".pth", ".safetensors")
_WILDCARDS = {"**/": "(.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
_MOST_NAMES_SHOWN = 10


class CannotPack(Exception):
    """The text names the file and the remedy."""


def is_secret(name: str, data: bytes = b"") -> bool:
    """Code is never one by its text, since a library may well spell out a key's first line."""
    path = PurePosixPath(name)
    if (encoding := encoding_of(data)) != "utf-8":  # PowerShell writes UTF-16. Or it is no text.
        data += b"\n" + data.decode(encoding, "ignore").encode()
    if path.suffix in (".txt", ".in", ".pip") and _PASSWORD_IN_URL.search(data):
        return True
    return bool(_SECRET_NAME.search(name) or (path.suffix != ".py" and _SECRET_TEXT.search(data)))


class Selection:
    """By the folder's .dockerignore, read as Docker does. A secret needs a `!` line of its own."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._secrets: dict[str, None] = {}
        self._ignored: dict[str, None] = {}
        data = (folder / IGNORE_FILE).read_bytes() if (folder / IGNORE_FILE).is_file() else b""
        lines = data.decode(encoding_of(data), "surrogateescape").splitlines()
        self._rules = [
            (line.startswith("!"), normpath(line.removeprefix("!").strip()).lstrip("/"))
            for line in map(str.strip, lines)
            if line and not line.startswith("#")
        ]

    def takes(self, path: Path) -> bool:
        """Of a file, or of a folder that may hold one that is taken."""
        name = path.relative_to(self._folder).as_posix()
        if not _CLUTTER.isdisjoint(name.split("/")):
            return False
        if name == IGNORE_FILE:  # So that a copy of the folder gives the same selection.
            return True
        is_excepted, rule = next(
            (each for each in reversed(self._rules) if _matches(each[1], name)), (True, "")
        )
        if (is_folder := path.is_dir()) and any(is_exception for is_exception, _ in self._rules):
            return True
        if not is_excepted:
            self._ignored[name] = None
            return False
        name += "/" * is_folder
        is_small = path.is_file() and path.stat().st_size <= MOST_SECRET_BYTES
        if rule != name and is_secret(name, path.read_bytes() if is_small else b""):
            self._secrets[name] = None
            return False
        return True

    def files(self) -> list[Path]:
        """The whole model. Links are followed, since a Hugging Face cache is made of them."""
        files, folder = list(self._walk(self._folder, ())), self._folder
        needed = [find_script(folder), find_endpoint_handler(folder), folder / MANIFEST]
        needed += [folder / "requirements.txt", folder / "code" / "requirements.txt"]
        if not any(file.suffix in _WEIGHTS_SUFFIXES for file in files):
            for path in (folder / name for name in self._ignored):
                below = path.rglob("*") if path.is_dir() else [path]
                needed += [each for each in below if each.suffix in _WEIGHTS_SUFFIXES]
        self.require(path for path in needed if path and path.is_relative_to(folder))
        return files

    def require(self, paths: Iterable[Path]) -> None:
        for path in paths:
            if path.is_file() and not self.takes(path):
                name = path.relative_to(self._folder).as_posix()
                why = "holds a secret" if name in self._secrets else f"is in {IGNORE_FILE}"
                raise CannotPack(
                    f"The model needs {name}, but it {why}. To take it, add the line !{name} to "
                    f"the model's {IGNORE_FILE}."
                )

    def report(self, say: Callable[[str], None]) -> None:
        if self._ignored:
            say(f"Left out, as {IGNORE_FILE} says: {_listed(self._ignored)}")
        if self._secrets:
            say(
                f"Left out, as secrets: {_listed(self._secrets)}. To take one, add the line "
                f"!PATH to the model's {IGNORE_FILE}."
            )

    def _walk(self, folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
        if folder.resolve() in above:
            raise CannotPack(f"{folder} is a link to a folder that holds it.")
        for path in filter(self.takes, sorted(folder.iterdir())):
            if path.is_dir():
                yield from self._walk(path, (*above, folder.resolve()))
            elif path.is_file():
                yield path
            elif not path.exists():
                raise CannotPack(f"{path} is a link to nothing.")


def _matches(rule: str, name: str) -> bool:
    """The path from the folder's top, or any folder above it."""

    def translate(part: re.Match[str]) -> str:
        text = part[0]
        return _WILDCARDS.get(text) or (text if len(text) > 2 else re.escape(text[-1]))

    pattern = re.sub(r"\*\*/?|\[[^]]+\]|\\?.", translate, rule)
    try:
        return bool(re.match(f"{pattern}(/|$)", name))
    except re.error:
        raise CannotPack(f"{rule!r}, in {IGNORE_FILE}, is not a pattern.") from None


def _listed(names: Iterable[str]) -> str:
    names = list(names)
    more = len(names) - _MOST_NAMES_SHOWN
    return ", ".join(names[:_MOST_NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")
