import os
from pathlib import Path

import pytest

from stoker._logs import Log
from stoker.common._settings import Settings
from stoker.model._prepare import prepare_model


@pytest.fixture
def events():
    return []


@pytest.fixture
def prepare(tmp_path_factory, events):
    with Path(os.devnull).open("wb") as nowhere:
        log = Log("json", nowhere.fileno())
        log.observers.append(events.append)
        yield lambda source, **settings: prepare_model(
            str(source), tmp_path_factory.mktemp("scratch"), log, Settings(**settings)
        )
        log.flush()
