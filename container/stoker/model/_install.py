"""A step of `stoker build`: install a requirements.txt now, so that no start has to."""

import os
import sys
from pathlib import Path

from stoker._logs import Log
from stoker.common import BUILT_DIR_VARIABLE, StartError
from stoker.model._built import digest_of
from stoker.model._requirements import install_requirements
from stoker.model._steps import Steps

_LIMIT_S = 24 * 3600.0


def main() -> None:
    path, folder, log = Path(sys.argv[1]), Path(os.environ[BUILT_DIR_VARIABLE]), Log("text")
    model = folder / "requirements"
    digest = digest_of(path, model)  # First, since pip may write beside the file.
    try:
        steps = Steps(log, _LIMIT_S, {**os.environ, "PIP_NO_CACHE_DIR": "1"})
        install_requirements(path, model, folder / "environment", steps)
    except StartError as error:
        sys.exit(str(error))
    finally:
        log.flush()
    (folder / "digest").write_text(digest)


if __name__ == "__main__":
    main()
