"""Programs that drive a server from outside. Nothing in the server imports them."""

from stoker.tools._client import CallFailed, Client, describe_error, raise_for_status
