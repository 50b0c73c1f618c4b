"""Keeping out callers that have no key."""

from collections.abc import Callable, Iterable
from hashlib import sha256
from hmac import compare_digest

from stoker.common import Failure
from stoker.front.http import Connection

# Gets a request's connection and path, before the body is read. It refuses by raising a Failure.
Guard = Callable[[Connection, str], None]


def api_key_guard(api_key: str | None) -> Guard | None:
    def guard(connection: Connection, path: str) -> None:
        if not has_key(connection, [str(api_key)]):
            message = "This server needs its key, in the header `Authorization: Bearer KEY`."
            raise Failure("unauthorized", message)

    return guard if api_key else None


def has_key(connection: Connection, keys: Iterable[str]) -> bool:
    """Whether the request bears one of `keys`. It loses its header, which no handler should see."""
    scheme, _, sent = connection.request.headers.pop("AUTHORIZATION", "").partition(" ")
    # Digests are all of one length, so the time does not tell a key's length either.
    digest = sha256(sent.strip().encode("latin-1")).digest()
    matches = [compare_digest(digest, sha256(key.encode()).digest()) for key in keys]
    return scheme.lower() == "bearer" and any(matches)
