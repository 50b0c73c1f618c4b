"""Calling a running server from the command line."""

import json
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection, IncompleteRead
from urllib.parse import urlsplit

import click

from stoker._logs import printable


@contextmanager
def call(
    url: str,
    path: str,
    body: bytes | None = None,
    headers: Mapping[str, str] | None = None,
    timeout_s: float | None = None,
) -> Iterator[HTTPResponse]:
    """A reply with a good status. Anything else is raised as one clear line."""
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        kind = HTTPSConnection if parts.scheme == "https" else HTTPConnection
        with closing(kind(parts.netloc, timeout=timeout_s)) as connection:
            prefix = parts.path.rstrip("/").removesuffix("/invocations")
            connection.request(
                "GET" if body is None else "POST", prefix + path, body, headers or {}
            )
            reply = connection.getresponse()
            if reply.status >= 400:
                raise click.ClickException(describe_error(reply.status, reply.read(4096)))
            yield reply
    except ConnectionRefusedError:
        raise click.ClickException(f"No server is listening at {url}.") from None
    except IncompleteRead:
        raise click.ClickException("The reply broke off. The server's log says why.") from None
    except (OSError, HTTPException, ValueError) as error:
        raise click.ClickException(f"The call to {url} failed: {error}") from None


def describe_error(status: int, body: bytes) -> str:
    text = f"{status}: {body.decode(errors='replace')}"
    with suppress(ValueError, LookupError, TypeError):
        error = json.loads(body)["error"]
        text = f"{status} {error['code']}: {error['message']} (request {error['request_id']})"
    return printable(text)
