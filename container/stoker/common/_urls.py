"""An address as a log or an error may show it."""

import re

_LOGIN = re.compile(r"(?<=://)[^/]*@")


def shown_url(url: str) -> str:
    """Without its query, which may be a signature, or any user and password."""
    return _LOGIN.sub("", url.partition("?")[0], count=1)


def has_login(url: str) -> bool:
    return bool(_LOGIN.search(url.partition("?")[0]))
