"""An address as a log or an error may show it."""

import re

# A password may hold a raw / or ?, so anything after a colon counts, unless it is a port.
_LOGIN = re.compile(r"(?<=://)(?:[^/?]*|[^/:@[?]*:(?!\d+(?:[/?]|$))[^@]*)@")


def shown_url(url: str) -> str:
    """Without its query, which may be a signature, or any user and password."""
    return _LOGIN.sub("", url, count=1).partition("?")[0]


def has_login(url: str) -> bool:
    return bool(_LOGIN.match(url, url.find("://") + 3))
