"""Calling a running server."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import click
import urllib3
from urllib3.exceptions import HTTPError, NewConnectionError, ReadTimeoutError

from stoker._logs import printable
from stoker.common import DECLARATIONS, StartError, variable_of
from stoker_handler._for_server import shortened

MOST_CONNECTIONS = 1000
NO_REPLY = 0  # The status that SageMaker reports for a timeout or a broken connection.
_CONTROL_TIMEOUT_S = 10
_MOST_ERROR_BYTES, _MOST_SHOWN_CHARS = 2**20, 4096


class CallFailed(click.ClickException):
    def __init__(self, status: int, reason: str, *, is_unreachable: bool = False) -> None:
        super().__init__(reason)
        self.status = status
        self.is_unreachable = is_unreachable


class Client:
    """Safe to call from several threads. The key is by default the one that a server would read."""

    def __init__(self, url: str, api_key: str | None = None) -> None:
        api_key = (api_key or os.environ.get(variable_of("api_key"), "")).strip() or "off"
        try:
            api_key = DECLARATIONS["api_key"].kind.parse(api_key)
        except StartError as error:
            raise click.ClickException(str(error)) from None
        self.headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self.url = (
            (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/invocations")
        )
        self._http = urllib3.PoolManager(maxsize=MOST_CONNECTIONS, retries=False)

    @contextmanager
    def call(
        self, path: str, body: Any, headers: Mapping[str, str], timeout_s: float | None
    ) -> Iterator[Any]:
        """POST, or GET if there is no body. The reply may have any status, and is not yet read."""
        # Sending the body counts as connecting.
        timeout = urllib3.Timeout(connect=timeout_s and max(timeout_s, 1), read=timeout_s)
        headers = {**self.headers, **headers}
        options: dict[str, Any] = {"body": body, "headers": headers, "timeout": timeout}
        method, reply = "GET" if body is None else "POST", None
        try:
            with self._http.request(
                method, self.url + path, preload_content=False, **options
            ) as reply:
                yield reply
        except NewConnectionError:
            reason = (
                f"No server is listening at {self.url}. Start one with `stoker serve`, or "
                "check the address."
            )
            raise CallFailed(NO_REPLY, reason, is_unreachable=True) from None
        except ReadTimeoutError:
            raise CallFailed(NO_REPLY, f"No reply came in {timeout_s} s.") from None
        except (HTTPError, ValueError) as error:
            broke_off = "The reply broke off. The server's log says why."
            reason = broke_off if reply else f"The call to {self.url} failed: {error}"
            raise CallFailed(NO_REPLY, reason) from None

    def get(self, path: str) -> tuple[int, bytes]:
        with self.call(path, None, {}, _CONTROL_TIMEOUT_S) as reply:
            return reply.status, reply.data

    def status(self) -> Any:
        with self.call("/status", None, {}, _CONTROL_TIMEOUT_S) as reply, suppress(ValueError):
            raise_for_status(reply)
            if isinstance(report := json.loads(reply.data), dict) and "workers" in report:
                return report
        raise CallFailed(
            NO_REPLY, f"The server at {self.url} is not Stoker. Check the address and the port."
        )


def raise_for_status(reply: Any, least_bad_status: int = 400) -> None:
    if reply.status >= least_bad_status:
        raise CallFailed(reply.status, describe_error(reply.status, reply.read(_MOST_ERROR_BYTES)))


def describe_error(status: int, body: bytes) -> str:
    text = f"{status}: {body.decode(errors='replace')}"
    with suppress(ValueError, LookupError, TypeError):
        error = json.loads(body)["error"]
        text = f"{status} {error['code']}: {error['message']} (request {error['request_id']})"
    # Indented, so that no line of it can pass for one of the command's own.
    return "\n  ".join(map(printable, shortened(text, _MOST_SHOWN_CHARS).strip().split("\n")))
