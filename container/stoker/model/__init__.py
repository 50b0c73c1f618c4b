"""Turning the MODEL argument into a folder that a template can load."""

from stoker.model._built import HOSTS_MODEL_DIR, files_needed_by
from stoker.model._model import Model
from stoker.model._prefetch import weights_bytes
from stoker.model._prepare import (
    Contents,
    DownloadError,
    default_source,
    open_store,
    prepare_model,
    read_contents,
)
from stoker.model._store import (
    find_in_store,
    is_allowed,
    models_in,
    path_in_store,
    refuse_outside_links,
)
from stoker.model._torchserve_config import (
    MODEL_PROPERTIES,
    Registration,
    parse_properties,
    settings_from_model_keys,
    settings_from_properties,
    snapshot_in,
)
from stoker.model._unpack import ARCHIVE_SUFFIXES
