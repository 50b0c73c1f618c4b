"""Orders to register a model, and where a model may come from."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from msgspec import Struct

from stoker.common import Failure, StartError, has_login, shown_url
from stoker.model import ARCHIVE_SUFFIXES, is_allowed, settings_from_model_keys, snapshot_in
from stoker_handler._for_server import is_clutter


class Order(Struct, kw_only=True):
    url: str
    name: str | None = None  # Or else the manifest's.
    handler: str | None = None
    settings: dict[str, tuple[str, str]] = {}  # Over the archive's own.
    workers: int | None = None  # Or else as many as are configured.
    max_workers: int | None = None  # It is only shown, as in TorchServe.
    is_default: bool = False
    is_at_startup: bool = False
    is_optional: bool = False  # It was only found in the store, and may be no model.


@dataclass(eq=False)
class Refusal(Failure):
    """A failure that TorchServe's clients know by the name of a Java class."""

    kind: str = ""


def startup_orders(properties: Mapping[str, str], store: Path) -> list[Order]:
    if "model_snapshot" in properties:
        return [_from_snapshot(name, keys) for name, keys in snapshot_in(properties)]
    listed = properties.get("load_models", "")
    if listed.lower() == "all":
        return [
            Order(url=path.name, is_at_startup=True, is_optional=path.is_dir())
            for path in sorted(store.iterdir())
            if not is_clutter(path.name)
            if path.is_dir() or path.name.endswith(ARCHIVE_SUFFIXES)
        ]
    orders = []
    for entry in map(str.strip, listed.split(",")):
        if entry not in ("", "standalone"):  # TorchServe's word for none.
            named = re.fullmatch(r"([^/:=]+)=(.*)", entry)
            name, url = (named[1].strip(), named[2].strip()) if named else (None, entry)
            orders.append(Order(url=url, name=name, is_at_startup=True))
    return orders


def _from_snapshot(name: str, keys: dict[str, object]) -> Order:
    least, most = (keys.get(key) for key in ("minWorkers", "maxWorkers"))
    if not all(str(count).isdecimal() for count in (least, most) if count is not None):
        raise StartError(f"In model_snapshot, {name}'s numbers of workers must be whole numbers.")
    return Order(
        url=str(keys["marName"]),
        name=name,
        settings=settings_from_model_keys(keys, "model_snapshot"),
        workers=None if least is None else int(str(least)),
        max_workers=None if most is None else int(str(most)),
        is_default=str(keys.get("defaultVersion")).lower() == "true",
        is_at_startup=True,
    )


def locate(url: str, store: Path, allowed_urls: Sequence[str]) -> str:
    """A path or an address to fetch. What lies outside the store must match `allowed_urls`."""

    def refusal(message: str) -> Refusal:
        return Refusal("not_found", message, kind="ModelNotFoundException")

    shown = shown_url(url)[:500]
    if not url.isprintable():
        raise refusal(f"{shown!r} has a control character, or is not UTF-8.")
    if has_login(url):
        raise refusal(f"Stoker cannot log in to fetch {shown}. Give it a signed address.")
    if ".." in unquote(url):
        raise refusal(f"Relative path is not allowed in url: {shown}")
    is_file = url.lower().startswith("file://")
    if is_file or "://" not in url:
        # A command line often has STORE/FILE, from the working folder.
        places = [unquote(url[7:])] if is_file else [str(store / url), url]
        path = Path(os.path.realpath(next(filter(os.path.exists, places), places[0])))
        if store in path.parents or is_allowed(f"file://{path}", allowed_urls):
            if not os.path.exists(path):  # noqa: PTH110  # Unlike pathlib's, it takes any name.
                raise refusal(f"Model not found at: {shown}")
            return str(path)
    elif is_allowed(url, allowed_urls):
        return url
    raise refusal(
        f"Given URL {shown} does not match any allowed URL(s). It leads outside the model store, "
        "so allowed_urls must name it."
    )
