"""TorchServe's tokens, and key_file.json, from which their users read them."""

import json
import os
import secrets
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path

from stoker.torchserve._plan import Plan

KEY_FILE = Path("key_file.json")
_EXPIRY = "expiration time"
_LONGEST_LIFE_MIN = 1e9  # Any more would pass the year 9999.


class Tokens:
    """One each for `management` and `inference`, and one for the `API` that renews those."""

    def __init__(self, plan: Plan) -> None:
        self._life_s = 60 * min(plan.properties.number("token_expiration_min"), _LONGEST_LIFE_MIN)
        self._copy = plan.folder / KEY_FILE  # For the next front, should the user move theirs.
        if self._copy.exists():
            self._tokens: dict[str, dict[str, str]] = json.loads(self._copy.read_bytes())
        else:
            self._tokens = {"API": {"key": _new_key()}}
            self.renew("inference")
            self.renew("management")

    def valid(self, kind: str) -> list[str]:
        token = self._tokens[kind]
        if _EXPIRY in token and datetime.fromisoformat(token[_EXPIRY]).timestamp() <= time.time():
            return []
        return [token["key"]]

    def renew(self, kind: str) -> None:
        expiry = datetime.fromtimestamp(time.time() + self._life_s, UTC)
        token = {"key": _new_key(), _EXPIRY: expiry.isoformat().replace("+00:00", "Z")}
        tokens = self._tokens | {kind: token}
        for path in (KEY_FILE, self._copy):
            fd, draft = tempfile.mkstemp(dir=path.parent)  # Which only its owner can read.
            with os.fdopen(fd, "w") as file:
                json.dump(tokens, file, indent=2)
            Path(draft).replace(path)
        self._tokens = tokens


def _new_key() -> str:
    return secrets.token_hex(16)
