"""Finding a model in a store, and never anything outside it."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

from stoker.common import Failure
from stoker.model._unpack import ARCHIVE_SUFFIXES, MODEL_SUFFIXES, without_suffix
from stoker_handler._for_server import MANIFEST, find_script, is_clutter

_SIGNS_OF_A_MODEL = ("code", MANIFEST, "config.json", "model_index.json", "handler.py", "model.pt")


def models_in(folder: Path) -> list[str]:
    """Their names, unless the folder could be served as one model."""

    def is_a_model(path: Path) -> bool:
        return bool(find_script(path)) or any((path / name).exists() for name in _SIGNS_OF_A_MODEL)

    try:
        paths = sorted(path for path in folder.iterdir() if not is_clutter(path.name))
        loose = [path for path in paths if path.suffix in (".mar", *MODEL_SUFFIXES)]
        if is_a_model(folder) or len(loose) == 1 or any(path.suffix == ".py" for path in paths):
            return []
        suffixes = (*ARCHIVE_SUFFIXES, *MODEL_SUFFIXES)
        return [path.name for path in paths if path.name.endswith(suffixes) or is_a_model(path)]
    except OSError:
        return []


def path_in_store(store: Path, url: str) -> Path:
    """`store` must be resolved. Raises a Failure if `url` is outside it, or is not there."""
    try:
        path = Path(os.path.realpath(store / url.removeprefix("file://")))
    except ValueError:  # A null byte.
        path = store
    if "://" in url.removeprefix("file://") or store not in path.parents:
        raise Failure("bad_input", f"{url[:200]!r} is not inside the store, {store}.")
    if not os.path.exists(path):  # noqa: PTH110  # Unlike pathlib's, it takes any name.
        raise Failure("not_found", f"There is no model {url[:200]!r} in {store}.")
    return path


def find_in_store(store: Path, name: str) -> Path:
    """For a caller's name, which need not have the suffix that the model has here."""
    stem = without_suffix(name)
    for url in (name, stem, *(stem + suffix for suffix in (*ARCHIVE_SUFFIXES, *MODEL_SUFFIXES))):
        try:
            return path_in_store(store, url.lstrip("/"))
        except Failure as failure:
            if failure.code != "not_found":
                raise
    raise Failure("not_found", f"There is no model {name[:200]!r} in {store}.")


def is_allowed(url: str, patterns: Sequence[str]) -> bool:
    """As TorchServe reads allowed_urls. `..` could lead out of a folder that a pattern names."""
    matches = (re.fullmatch(pattern, url, re.IGNORECASE) for pattern in patterns)
    return ".." not in unquote(url) and any(matches)


def refuse_outside_links(store: Path, model: Path, allowed_urls: Sequence[str] = ()) -> None:
    unseen, seen = [model], {model}
    while unseen:
        for parent, folders, files in os.walk(unseen.pop()):
            for link in filter(Path.is_symlink, (Path(parent, name) for name in folders + files)):
                target = Path(os.path.realpath(link))
                if not (store in target.parents or is_allowed(f"file://{target}", allowed_urls)):
                    raise Failure("bad_input", f"{link} is a link that leads outside the store.")
                if target not in seen:
                    seen.add(target)
                    unseen.append(target)
